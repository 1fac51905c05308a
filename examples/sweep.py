"""Runs SFT once, and then RL from that adapter at three learning rates, each in its own folder.

python examples/sweep.py run.toml --out runs/sweep
"""

import argparse
from pathlib import Path

import arc_train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"))
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-6, 1e-5, 3e-5])
    options = parser.parse_args()

    cold_start = options.out / "cold-start"
    arc_train.Run(options.config, run={"dir": cold_start}).sft()
    sft_adapter = cold_start / "sft/adapter"

    for rate in options.rates:
        run = arc_train.Run(
            options.config,
            run={"dir": options.out / f"rate-{rate:g}"},
            rl={"start_from": sft_adapter, "learning_rate": rate},
        )
        last_step = run.rl()
        (result,) = run.eval("rl")
        print(f"rate {rate:g}: reward {last_step['reward']:.2f}, pass@1 {result['pass_at_1']:.2f}")


if __name__ == "__main__":
    main()
