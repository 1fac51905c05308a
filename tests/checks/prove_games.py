"""Shows that a small model learns the generated games.

The script runs configs/games-cpu.toml through distill, sft and rl. Each player then gets one try at
each unseen level. The check fails unless RL's adapter completes more levels than the base model and
than a random player, with both paired 95% intervals above zero.
"""

import argparse
import json
import statistics
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from workloads import COMMAND

CONFIG = Path(__file__).parents[2] / "configs/games-cpu.toml"
PLAYERS = ["random", "explorer", "base", "sft", "rl"]


@dataclass(frozen=True)
class Interval:
    """A mean and its 95% confidence interval, by the normal approximation."""

    mean: float
    low: float
    high: float

    @classmethod
    def from_values(cls, values: list[float]) -> Self:
        mean = statistics.fmean(values)
        margin = 1.96 * statistics.stdev(values) / len(values) ** 0.5
        return cls(mean, mean - margin, mean + margin)

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def arc_train(command: str, run_dir: Path, *flags: str) -> str:
    line = [*COMMAND, command, str(CONFIG), f"--set=run.dir={run_dir}", *flags]
    return subprocess.check_output(line, text=True)


def first_boards(run_dir: Path, stage: str, flags: list[str]) -> dict[str, str]:
    """The opening board of each game that a stage generates, by the game's name."""
    generate = tomllib.loads(CONFIG.read_text())[stage]["tasks"]["generate"]
    task_flags = [
        f"--set=eval.tasks.generate.{key}={json.dumps(value)}" for key, value in generate.items()
    ]
    arc_train("play", run_dir, *flags, *task_flags, "--player=random", "--max-actions=1")

    lines = (run_dir / "play/random/episodes.jsonl").read_text().splitlines()
    games = [json.loads(line)["game"] for line in lines]
    return {game["game"]: str(game["replay"][0]["pixels"]) for game in games}


def unseen_games(run_dir: Path, flags: list[str]) -> set[str]:
    """The evaluation's games that training never showed.

    A small level can recur under another seed, so games are compared by board and not by name.
    """
    trained_boards: set[str] = set()
    for stage in ("distill", "rl"):
        trained_boards.update(first_boards(run_dir, stage, flags).values())

    evaluated = first_boards(run_dir, "eval", flags)
    unseen = {game for game, board in evaluated.items() if board not in trained_boards}
    print(f"{len(unseen)} of {len(evaluated)} levels are unseen")
    return unseen


def play(player: str, run_dir: Path, flags: list[str], unseen: set[str]) -> list[dict[str, Any]]:
    """Prints a player's totals, and returns the player's result on each unseen game."""
    printed = arc_train("play", run_dir, *flags, f"--player={player}", "--json")
    *games, _total = map(json.loads, printed.splitlines())
    games = [game for game in games if game["game"] in unseen]

    completed = Interval.from_values([game["levels_completed"] for game in games])
    score = statistics.fmean(game["score"] for game in games)
    print(f"{player}: {completed:.1%}, score {score:.3f}")
    return games


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("runs/prove-games"), help="the run folder")
    parser.add_argument("--seed", type=int, default=0)


def holds(options: argparse.Namespace) -> bool:
    flags = [f"--set=run.seed={options.seed}"]

    for stage in ("distill", "sft", "rl"):
        arc_train(stage, options.out, *flags)
    unseen = unseen_games(options.out / "boards", flags)
    results = {player: play(player, options.out, flags, unseen) for player in PLAYERS}

    gains = {}
    for baseline in ("random", "base", "sft"):
        differences = [
            rl_game["levels_completed"] - baseline_game["levels_completed"]
            for rl_game, baseline_game in zip(results["rl"], results[baseline], strict=True)
        ]
        gains[baseline] = Interval.from_values(differences)
        print(f"rl - {baseline}: {gains[baseline]:+.1%}")
    return gains["random"].low > 0 and gains["base"].low > 0
