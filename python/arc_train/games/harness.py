"""What a player's interpreter holds before its first cell. Nothing here is trusted."""

from typing import Any


def act(action: str | int, x: int | None = None, y: int | None = None) -> None:
    """Takes an action, and updates `frame`, `frames` and `status`."""
    answer = globals()["_ask"]({"action": action, "x": x, "y": y})
    if "error" in answer:
        raise ValueError(answer["error"])
    _show(answer)


def _show(seen: dict[str, Any]) -> None:
    # The player's code shares these globals, and may have another use for any name in them.
    import numpy

    digits = numpy.frombuffer("".join(seen["frames"]).encode(), numpy.uint8).astype(int)
    frames = numpy.where(digits >= ord("a"), digits - ord("a") + 10, digits - ord("0"))
    frames = frames.reshape(-1, 64, 64)
    globals().update(frame=frames[-1], frames=frames, status=seen["status"])
