"""Plays ARC-AGI-3's public games with the explorer, the explorer without its predictor, and at
random.

The explorer was developed on the first 12 games by name, so those are counted separately. The check
fails unless the explorer completes 30 levels, and ARC Prize's toolkit `arc-agi` gives the same
frames and scores for the explorer's actions.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from workloads import COMMAND

CONFIG = Path(__file__).parents[2] / "configs/games-cpu.toml"
PLAYERS = {
    "explorer": ["--player=explorer"],
    "no-predictor": ["--player=explorer", "--set=games.predictor=false"],
    "random": ["--player=random"],
}
DEVELOPMENT_GAMES = 12
MIN_LEVELS = 30
# A game's figures, in the order in which official_scorecard.py prints them.
SCORECARD_KEYS = ["score", "levels_completed", "actions", "resets"]


def play(player: str, games: Path, out: Path, seed: int) -> list[dict[str, Any]]:
    """Prints a player's totals, and returns the player's result on each game."""
    flags = [
        *PLAYERS[player],
        f"--games={games}",
        "--max-actions=4000",
        "--json",
        f"--set=run.dir={out / player}",
        f"--set=run.seed={seed}",
    ]
    started = time.monotonic()
    printed = subprocess.check_output([*COMMAND, "play", str(CONFIG), *flags])
    *results, total = map(json.loads, printed.splitlines())

    development = levels_completed(results[:DEVELOPMENT_GAMES])
    others = levels_completed(results[DEVELOPMENT_GAMES:])
    print(
        f"{player}: {development} + {others} = {total['levels_completed']} of {total['levels']} "
        f"levels, score {total['score']:.4f}, {time.monotonic() - started:.0f} s",
        flush=True,
    )
    return results


def levels_completed(results: list[dict[str, Any]]) -> int:
    return sum(result["levels_completed"] for result in results)


def toolkit_agrees(results: list[dict[str, Any]], games: Path, out: Path) -> bool:
    """Replays the explorer's episodes in `arc-agi`, and compares its frames and figures."""
    python = Path(sys.prefix, "games/bin/python")
    script = Path(__file__).with_name("official_scorecard.py")
    episodes = out / "explorer/play/explorer/episodes.jsonl"
    card = json.loads(subprocess.check_output([python, script, games, episodes]))

    agrees = bool(card["same_frames"])
    for result in results:
        for key, official in zip(SCORECARD_KEYS, card["games"][result["game"]], strict=True):
            if not math.isclose(result[key], official):
                agrees = False
    print(f"arc-agi: score {card['score']:.4f}, and it {'agrees' if agrees else 'DIFFERS'}")
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", type=Path, help="the folder that holds the public games")
    parser.add_argument("--out", type=Path, default=Path("runs/public-games"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    results = {player: play(player, options.games, options.out, options.seed) for player in PLAYERS}
    explorer = results["explorer"]
    agrees = toolkit_agrees(explorer, options.games, options.out)
    return 0 if agrees and levels_completed(explorer) >= MIN_LEVELS else 1


if __name__ == "__main__":
    sys.exit(main())
