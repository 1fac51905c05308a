"""RL on maths with the sandboxed Python tool, and two reward functions with TRL's signature.

python examples/maths.py run.toml --out runs/maths
"""

import argparse
import json
import re
from pathlib import Path

import arc_train

TEMPLATE = r"{{prompt}} Put the result in \boxed{}."


def exact(completions: list[str], answer: list[int], **_: object) -> list[float]:
    """1 if the last box after the reasoning holds the task's `answer` column, and otherwise 0."""
    after_thinking = [text.rpartition("</think>")[2] for text in completions]
    boxes = [re.findall(r"\\boxed\{(-?\d+)\}", text) for text in after_thinking]
    return [float(boxed[-1:] == [str(right)]) for boxed, right in zip(boxes, answer, strict=True)]


def brief(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-len(ids) / 1000 for ids in completion_ids]


def write_tasks(path: Path, exponents: range) -> Path:
    question = "What is 7 to the power of {}, modulo 1009?"
    rows = [{"prompt": question.format(n), "answer": pow(7, n, 1009)} for n in exponents]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--out", type=Path, default=Path("runs/maths"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    rewards = [f"{__file__}:exact", f"{__file__}:brief"]
    run = arc_train.Run(
        options.config,
        run={"dir": options.out},
        env={"kind": "python", "rewards": rewards, "reward_weights": [1, 0.1], "pass_reward": 0.5},
        harness={"python": "stateful", "template": TEMPLATE},
        rl={"tasks": write_tasks(options.out / "rl.jsonl", range(100, 900))},
        eval={"tasks": write_tasks(options.out / "eval.jsonl", range(900, 950))},
    )
    run.rl(on_step=lambda metrics: print(metrics["step"], metrics["reward/exact"]))
    print(f"held-out pass@1 {run.eval('rl')[0]['pass_at_1']:.3f}")


if __name__ == "__main__":
    main()
