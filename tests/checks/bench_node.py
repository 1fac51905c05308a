"""Models the RL of `configs/qwen14b.toml` on eight H100s, with one change after another.

Each row is a run of `arc-train plan --simulate`. Its hours are modelled, and no GPU is used.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from command import Runs, Settings
from null_runs import CONFIGS
from workloads import description_of

# Each sampler has room for eight episodes of the greatest length, and so plays no more.
RESERVED_ON_SERVERS: Settings = {
    "devices.sft": list(range(7)),
    "devices.rl": [0, 1],
    "devices.servers": [2, 3, 4, 5, 6],
    "devices.eval": [7],
    "servers.api": "vllm",
    "servers.episodes_each": 8,
    "servers.staleness": 2,
}
FP8_CACHE: Settings = {"sampler.cache_dtype": "fp8"}
FP8_WEIGHTS: Settings = {"model.quantization": "fp8"}
CASES: dict[str, Settings] = {
    "Five servers of 8 episodes, two trainers, one GPU spare; staleness 2": RESERVED_ON_SERVERS,
    "All GPUs in turn, 8 episodes each; staleness 2": {
        "sampler.max_episodes": 8,
        "sampler.staleness": 2,
    },
    "Admission by tokens; staleness 0": {"sampler.staleness": 0},
    "The same; staleness 1": {"sampler.staleness": 1},
    "**The preset**: staleness 3": {},
    "The preset on servers": {"servers.api": "vllm", "servers.staleness": 3},
    "Staleness 7": {"sampler.staleness": 7},
    "FP8 cache; staleness 3": FP8_CACHE,
    "FP8 cache; staleness 7": FP8_CACHE | {"sampler.staleness": 7},
    "FP8 cache and weights; staleness 3": FP8_CACHE | FP8_WEIGHTS,
    "FP8 cache and weights; staleness 7": FP8_CACHE | FP8_WEIGHTS | {"sampler.staleness": 7},
}
HEADER = [
    "Configuration",
    "Simulated hours",
    "`plan`",
    "GPUs busy",
    "Cache in use",
    "Episodes at once",
    "Groups trained",
]


@dataclass(frozen=True)
class Modelled:
    hours: float
    planned_hours: float
    busy_shares: list[float]
    cache_fill: float
    episodes_at_once: float
    trained_groups: float


def preset_runs(scratch: Path, model: Path) -> Runs:
    """The preset without its checks on held-out tasks, whose time `plan` shows apart."""
    settings = {"model.name": model, "rl.validation": 0}
    return Runs(scratch, settings, config=CONFIGS / "qwen14b.toml")


def model_rl(runs: Runs, *flags: str) -> Modelled:
    plan = runs.plan("--gpu=h100", "--simulate", *flags)
    simulated = plan["simulated_rl"]
    (planned,) = [stage for stage in plan["time"]["stages"] if stage["stage"] == "rl"]
    return Modelled(
        hours=simulated["hours"],
        planned_hours=planned["hours"] + (planned["held_out_hours"] or 0),
        busy_shares=simulated["busy_shares"],
        cache_fill=simulated["cache_fill"],
        episodes_at_once=simulated["episodes_at_once"],
        trained_groups=simulated["trained_groups_per_step"],
    )


def cells_of(modelled: Modelled) -> list[str]:
    shares = modelled.busy_shares
    return [
        f"{modelled.hours:.1f}",
        f"{modelled.planned_hours:.1f}",
        f"{sum(shares) / len(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})",
        f"{modelled.cache_fill:.0%}",
        f"{modelled.episodes_at_once:.0f}",
        f"{modelled.trained_groups:.1f}",
    ]


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench-node", description=__doc__)
    parser.add_argument(
        "--model",
        default="Qwen/Qwen3-14B",
        help="the hub id or folder that supplies the config and tokenizer",
    )
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--spread", type=float, default=1.0, help="as for `arc-train plan`")
    parser.add_argument("--only", default="", help="run the rows whose names contain this text")
    options = parser.parse_args()

    print_row(HEADER)
    print("|---" * len(HEADER) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        runs = preset_runs(Path(scratch), description_of(options.model))
        runs |= {"rl.steps": options.steps}
        flags = [f"--gpus={options.gpus}", f"--spread={options.spread}"]
        for name, settings in CASES.items():
            if options.only in name:
                print_row([name, *cells_of(model_rl(runs | settings, *flags))])
    return 0


if __name__ == "__main__":
    sys.exit(main())
