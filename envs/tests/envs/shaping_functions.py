"""The shaping functions that `shaper.rs` loads."""

import itertools
import os
from typing import Any

CALLS = itertools.count(1)


def parse(episode: dict[str, Any]) -> float:
    return float(episode["number"])


def count_calls(episode: dict[str, Any]) -> int:
    if episode.get("raises"):
        raise ValueError("on purpose")
    return next(CALLS)


def exit_process(episode: dict[str, Any]) -> None:
    os._exit(7)
