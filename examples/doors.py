"""RL on a small game with state. The class also works unchanged as TRL's `environment_factory`.

python examples/doors.py run.toml --out runs/doors
"""

import argparse
import json
from pathlib import Path
from typing import Literal

import arc_train

DOORS = ["left", "middle", "right"]


class Doors:
    # `reset` gets a task's columns. The model's tools are `listen` and `open`.
    def reset(self, prize: str, **row: object) -> None:
        self.prize = prize
        self.opened: list[str] = []

    def listen(self) -> str:
        """Listens at the doors."""
        return f"It ticks behind the {self.prize} door."

    def open(self, door: Literal["left", "middle", "right"]) -> str:
        """Opens a door. Only the first counts.

        Args:
            door: Which one.
        """
        self.opened.append(door)
        return "It is open."

    def get_reward(self) -> float:
        return float(self.opened[:1] == [self.prize])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--out", type=Path, default=Path("runs/doors"))
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    for stage, rooms in [("rl", range(100, 700)), ("eval", range(700, 1000))]:
        rows = [{"prompt": f"Find the clock in room {n}.", "prize": DOORS[n % 3]} for n in rooms]
        (options.out / f"{stage}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    env = {"kind": "python", "class": f"{__file__}:Doors"}
    stages = {stage: {"tasks": options.out / f"{stage}.jsonl"} for stage in ("rl", "eval")}
    run = arc_train.Run(options.config, run={"dir": options.out}, env=env, **stages)
    run.rl()
    print(f"held-out reward {run.eval('rl')[0]['reward']['mean']:.3f}")


if __name__ == "__main__":
    main()
