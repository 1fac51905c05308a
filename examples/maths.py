"""Maths with the sandboxed Python tool, and two reward functions with TRL's signature.

python examples/maths.py run.toml --out runs/maths
"""

import argparse
import json
import re
from pathlib import Path

import arc_train

TEMPLATE = r"{{prompt}} Put the result in \boxed{}."


def exact(completions: list[str], answer: list[int], **_: object) -> list[float]:
    after_thinking = [text.rpartition("</think>")[2] for text in completions]
    boxes = [re.findall(r"\\boxed\{(-?\d+)\}", text) for text in after_thinking]
    return [float(found[-1:] == [str(due)]) for found, due in zip(boxes, answer, strict=True)]


def brief(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-len(ids) / 1000 for ids in completion_ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--out", type=Path, default=Path("runs/maths"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    stages = {}
    for stage, exponents in [("rl", range(100, 900)), ("eval", range(900, 950))]:
        pairs = [
            (f"What is 7 to the power of {n}, modulo 1009?", pow(7, n, 1009)) for n in exponents
        ]
        stages[stage] = {"tasks": options.out / f"{stage}.jsonl"}
        rows = [json.dumps({"prompt": text, "answer": due}) + "\n" for text, due in pairs]
        stages[stage]["tasks"].write_text("".join(rows))

    rewards = [f"{__file__}:exact", f"{__file__}:brief"]
    run = arc_train.Run(
        options.config,
        run={"dir": options.out},
        env={"kind": "python", "rewards": rewards, "reward_weights": [1, 0.1], "pass_reward": 0.5},
        harness={"python": "stateful", "template": TEMPLATE},
        **stages,
    )
    run.rl(on_step=lambda metrics: print(metrics["step"], metrics["reward/exact"]))
    print(f"held-out pass@1 {run.eval('rl')[0]['pass_at_1']:.3f}")


if __name__ == "__main__":
    main()
