"""What a player's interpreter holds before its first cell. Nothing here is trusted."""

# `envs/src/games/tool.rs` runs this file among the player's own globals, where the sandbox also
# provides `_ask`. The player can read the docstrings, and sees every name that is defined here.

from typing import Any


def act(action: str | int, x: int | None = None, y: int | None = None) -> None:
    """Takes an action, and updates `frame`, `frames` and `status`."""
    answer = globals()["_ask"]({"action": action, "x": x, "y": y})
    if "error" in answer:
        raise ValueError(answer["error"])
    _show(answer)


def _show(observation: dict[str, Any]) -> None:
    # Imported here, because the player's code may use the global name `numpy` for something else.
    import numpy

    # Each frame arrives as text, with one hex digit for each cell.
    digits = numpy.frombuffer("".join(observation["frames"]).encode(), numpy.uint8).astype(int)
    colours = numpy.where(digits >= ord("a"), digits - ord("a") + 10, digits - ord("0"))
    frames = colours.reshape(-1, 64, 64)  # [frame, row, column]
    globals().update(frame=frames[-1], frames=frames, status=observation["status"])
