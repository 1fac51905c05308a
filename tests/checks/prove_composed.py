"""The proof that RL gains on the cold start's own distribution: 24 families whose rules have three
steps, where the model must read its tool's output and may repair a program. It fails unless each
seed gains 10 points on unseen puzzles, and a control with shuffled rewards does not."""

import sys
from pathlib import Path

from composed import HELD_OUT, TRAINED, Teacher, puzzles
from prove_learning import Proof, parser

CONFIG = Path(__file__).with_name("composed.toml")
SPLITS = {
    "cold-start": (TRAINED, 72),
    "rl": (TRAINED, 720),
    "unseen": (TRAINED, 216),
    "held-out-families": (HELD_OUT, 48),
}


def main() -> int:
    options = parser(__doc__, "runs/composed").parse_args()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name, (rules, count) in SPLITS.items():
        (out / f"{name}.jsonl").write_text(puzzles(rules, count, name))
    with Teacher() as teacher:
        proof = Proof(CONFIG, [f"teacher.url={teacher.url}/v1", *options.set], 0.10, out)
        return 0 if proof.holds(options.seeds, out) else 1


if __name__ == "__main__":
    sys.exit(main())
