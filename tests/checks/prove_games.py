"""The proof that a small model learns our games: configs/games-cpu.toml through distill, sft and
rl. Each player then has one try at each unseen level. It fails unless RL's adapter completes more
than the base and than a random player, with paired intervals above zero."""

import argparse
import json
import statistics
import subprocess
import sys
import tomllib
from pathlib import Path

from workloads import COMMAND

CONFIG = Path(__file__).parents[2] / "configs/games-cpu.toml"
PLAYERS = ["random", "explorer", "base", "sft", "rl"]


def run(command: str, folder: Path, *arguments: str) -> str:
    line = [*COMMAND, command, str(CONFIG), f"--set=run.dir={folder}", *arguments]
    return subprocess.check_output(line, text=True)


def first_boards(folder: Path, stage: str, settings: list[str]) -> dict[str, str]:
    """Small levels can recur under another seed, so they are told apart by how they look."""
    keys = tomllib.loads(CONFIG.read_text())[stage]["tasks"]["generate"]
    tasks = [f"--set=eval.tasks.generate.{key}={json.dumps(value)}" for key, value in keys.items()]
    run("play", folder, *settings, *tasks, "--player=random", "--max-actions=1")
    lines = (folder / "play/random/episodes.jsonl").read_text().splitlines()
    games = [json.loads(line)["game"] for line in lines]
    return {game["game"]: str(game["replay"][0]["pixels"]) for game in games}


def interval(values: list[float]) -> tuple[float, float, float]:
    """The mean, and its 95% interval by the normal approximation."""
    mean, margin = statistics.fmean(values), 1.96 * statistics.stdev(values) / len(values) ** 0.5
    return mean, mean - margin, mean + margin


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/prove-games"), help="the run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    out, settings = options.out, [f"--set=run.seed={options.seed}"]
    for stage in ("distill", "sft", "rl"):
        run(stage, out, *settings)
    *trained, evaluated = (
        first_boards(out / "boards", stage, settings) for stage in ("distill", "rl", "eval")
    )
    seen = {board for boards in trained for board in boards.values()}
    unseen = {game for game, board in evaluated.items() if board not in seen}
    print(f"{len(unseen)} of {len(evaluated)} levels are unseen")

    results = {}
    for player in PLAYERS:
        lines = run("play", out, *settings, f"--player={player}", "--json").splitlines()[:-1]
        results[player] = [game for game in map(json.loads, lines) if game["game"] in unseen]
        shares = interval([game["levels_completed"] for game in results[player]])
        score = statistics.fmean(game["score"] for game in results[player])
        print("{}: {:.1%} ({:.1%} to {:.1%}), score {:.3f}".format(player, *shares, score))
    gains = {}
    for other in ("random", "base", "sft"):
        pairs = zip(results["rl"], results[other], strict=True)
        gains[other] = interval([a["levels_completed"] - b["levels_completed"] for a, b in pairs])
        print("rl - {}: {:+.1%} ({:+.1%} to {:+.1%})".format(other, *gains[other]))
    return 0 if gains["random"][1] > 0 and gains["base"][1] > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
