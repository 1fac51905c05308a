"""An arbitrary reward, for use as `rl.shaping.function`.

A model with random or zero weights solves nothing. Without this reward every advantage would be
zero, and RL would have nothing to train on.
"""

import zlib
from typing import Any


def arbitrary(episode: dict[str, Any]) -> float:
    """A number from 0 to 1 that differs between episodes whose messages differ."""
    return zlib.crc32(ascii(episode["messages"]).encode()) / 2**32
