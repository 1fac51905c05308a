"""Shows that on-policy distillation and hints each teach puzzles on which GRPO alone stops.

The student has had a cold start on other rules, and so knows the tool and the form of a program.
The check fails unless, on each seed, the student passes under 2% of the unseen puzzles, GRPO alone
stops, and each of the two methods gains 25 points of pass@1 without hints. SFT on as many of the
teacher's tokens as distillation has scored is only reported.
"""

import argparse
import json
import subprocess
import tomllib
from pathlib import Path
from typing import Any

from proof import Proof, add_common_flags
from recoloured import OTHERS, TARGETS, Teacher, puzzles
from workloads import COMMAND

CONFIG = Path(__file__).with_name("guidance.toml")
MODEL = tomllib.loads(CONFIG.read_text())["model"]["name"]
MAX_PASS_RATE_BEFORE = 0.02
# The rules and the number of tasks in each file.
SPLITS = {
    "cold-start": (OTHERS, 128),
    "teacher": (TARGETS, 40),
    "solved": (TARGETS, 4),
    "unsolved": (TARGETS, 320),
    "unseen": (TARGETS, 100),
}
# A rare slip in a program has ten times the gradient of a wrong guess, so the gradient is clipped.
GRPO = ["optimizer.max_grad_norm=0.03"]
DISTILLATION = ["rl.tasks=unsolved.jsonl", "rl.steps=18", "rl.groups=16", "rl.group_size=1"]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_common_flags(parser, seeds=[1, 2], out="runs/guidance")


def holds(options: argparse.Namespace) -> bool:
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name, (rules, count) in SPLITS.items():
        (out / f"{name}.jsonl").write_text(puzzles(rules, count, name))

    with Teacher() as teacher:
        settings = [f"teacher.url={teacher.url}/v1", *options.set]
        proof = Proof(CONFIG, settings, min_gain=0.25, working_directory=out)
        verdicts = [Seed(proof, seed, out).holds() for seed in options.seeds]
    return all(verdicts)


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


class Seed:
    """The runs of one seed. Each has a folder of its own, and all start from the student."""

    def __init__(self, proof: Proof, seed: int, out: Path) -> None:
        self.proof = proof.with_settings(f"run.seed={seed}")
        self.name = f"seed {seed}"
        self.folder = out / f"seed-{seed}"
        self.student = self.folder / "student/sft/adapter"
        self.teacher = self.folder / "teacher/sft/adapter"

    def run_in(self, name: str, *settings: str) -> Proof:
        return self.proof.with_settings(f"run.dir={self.folder / name}", *settings)

    def holds(self) -> bool:
        self.fine_tune("student", "distill.tasks=cold-start.jsonl")
        verdicts = [
            self.student_almost_never_passes(),
            self.grpo_stops(),
            self.gains("hints", self.train_with_hints()),
            self.gains("distillation", self.train_with_teacher()),
        ]
        self.gains("SFT", self.train_on_teachers_traces())
        return all(verdicts)

    def fine_tune(self, name: str, *settings: str) -> None:
        """SFT on the scripted teacher's traces."""
        run = self.run_in(name, *settings)
        run.run("distill")
        run.run("sft")

    def gains(self, method: str, adapter: Path) -> bool:
        return self.run_in("student").gains(f"{self.name}, {method}", "sft", str(adapter))

    def student_almost_never_passes(self) -> bool:
        result = json.loads(self.run_in("student").run("eval", "--checkpoint=sft", "--json"))
        return bool(result["pass_at_1"] < MAX_PASS_RATE_BEFORE)

    def grpo_stops(self) -> bool:
        line = self.run_in("grpo", *GRPO, f"rl.start_from={self.student}").command("rl")
        ended = subprocess.run(line, cwd=self.folder.parent, capture_output=True, text=True)
        errors = [text for text in ended.stderr.splitlines() if text.startswith("error: ")]
        print(f"{self.name}, GRPO alone: {errors[0] if errors else 'took every step'}", flush=True)
        # If a lucky episode came before the failures, the error says that none has succeeded since.
        return "nothing to reinforce" in ended.stderr or "no episode has succeeded" in ended.stderr

    def train_with_hints(self) -> Path:
        solutions = self.folder / "hints/traces.jsonl"
        settings = [f"rl.start_from={self.student}", f"rl.hints.traces={solutions}"]
        run = self.run_in("hints", "distill.tasks=solved.jsonl", *GRPO, *settings)
        run.run("distill")
        run.run("rl")
        return self.folder / "hints/rl/adapter"

    def train_with_teacher(self) -> Path:
        """The teacher is the student after SFT on the two rules."""
        self.fine_tune("teacher", "distill.tasks=teacher.jsonl", f"sft.start_from={self.student}")
        settings = [f"rl.start_from={self.student}", f"rl.distill.model={self.teacher}"]
        self.run_in("distillation", *DISTILLATION, *settings).run("rl")
        return self.folder / "distillation/rl/adapter"

    def train_on_teachers_traces(self) -> Path:
        """SFT on the teacher's solutions of the same tasks, up to the tokens that it scored."""
        steps = read_lines(self.folder / "distillation/rl/metrics.jsonl")
        scored_tokens = sum(step["trained_tokens"] for step in steps)

        traces_path = self.folder / "sft/traces.jsonl"
        chosen_path = self.folder / "sft/chosen.jsonl"
        settings = [f"sft.start_from={self.student}", f"sft.data={chosen_path}"]
        run = self.run_in("sft", "distill.tasks=unsolved.jsonl", *settings)
        run.run("distill", f"--checkpoint={self.teacher}")

        lengths = self.trained_tokens(traces_path)
        chosen = []
        tokens = 0
        for line, trace_tokens in zip(traces_path.read_text().splitlines(), lengths, strict=True):
            if tokens < scored_tokens:
                chosen.append(line + "\n")
                tokens += trace_tokens
        chosen_path.write_text("".join(chosen))
        print(
            f"{self.name}: the teacher scored {scored_tokens} tokens, and writes {tokens} for SFT"
        )

        run.run("sft")
        return self.folder / "sft/sft/adapter"

    def trained_tokens(self, traces: Path) -> list[int]:
        """The number of tokens that the teacher wrote in each trace."""
        line = [*COMMAND, "mask", str(traces), f"--model={MODEL}", "--json"]
        printed = subprocess.check_output(line, text=True)
        return [sum(json.loads(sample)["trained"]) for sample in printed.splitlines()]
