"""Plays ARC-AGI-3's public games with the explorer, with its predictor off, and at random. The
first 12 by name, on which the explorer was developed, are counted apart. It fails unless the
explorer completes 30 levels, and `arc-agi` gives its actions the same frames and scores."""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path

from workloads import COMMAND

HERE = Path(__file__).parent
PLAYERS = {
    "explorer": ["--player=explorer"],
    "no-predictor": ["--player=explorer", "--set=games.predictor=false"],
    "random": ["--player=random"],
}
DEVELOPMENT_GAMES = 12


def play(name: str, games: Path, out: Path, seed: int) -> dict[str, list[float]]:
    """Prints its figures. Returns each game's score, levels, actions and resets."""
    line = [*COMMAND, "play", str(HERE.parents[1] / "configs/games-cpu.toml"), *PLAYERS[name]]
    line += [f"--games={games}", "--max-actions=4000", "--json"]
    line += [f"--set=run.dir={out / name}", f"--set=run.seed={seed}"]
    started = time.monotonic()
    *results, total = map(json.loads, subprocess.check_output(line).splitlines())
    parts = results[:DEVELOPMENT_GAMES], results[DEVELOPMENT_GAMES:]
    first, others = (sum(game["levels_completed"] for game in part) for part in parts)
    print(
        f"{name}: {first} + {others} = {total['levels_completed']} of {total['levels']} levels, "
        f"score {total['score']:.4f}, {time.monotonic() - started:.0f} s",
        flush=True,
    )
    keys = ["score", "levels_completed", "actions", "resets"]
    return {game["game"]: [game[key] for key in keys] for game in results}


def is_official(ours: dict[str, list[float]], games: Path, out: Path) -> bool:
    python, script = Path(sys.prefix, "games/bin/python"), HERE / "official_scorecard.py"
    episodes = out / "explorer/play/explorer/episodes.jsonl"
    card = json.loads(subprocess.check_output([python, script, games, episodes]))
    pairs = [pair for game in ours for pair in zip(ours[game], card["games"][game], strict=True)]
    agrees = bool(card["same_frames"]) and all(math.isclose(*pair) for pair in pairs)
    print(f"arc-agi: score {card['score']:.4f}, and it {'agrees' if agrees else 'DIFFERS'}")
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", type=Path, help="the folder that holds them")
    parser.add_argument("--out", type=Path, default=Path("runs/public-games"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    explorer, *_ = (play(name, options.games, options.out, options.seed) for name in PLAYERS)
    levels = sum(each[1] for each in explorer.values())
    return 0 if is_official(explorer, options.games, options.out) and levels >= 30 else 1


if __name__ == "__main__":
    sys.exit(main())
