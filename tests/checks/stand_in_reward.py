"""For `rl.shaping.function`. A model with random or zero weights solves nothing, so RL would find
no group to learn from."""

import zlib
from typing import Any


def arbitrary(episode: dict[str, Any]) -> float:
    """A number from 0 to 1 that differs between episodes whose messages differ."""
    return zlib.crc32(ascii(episode["messages"]).encode()) / 2**32
