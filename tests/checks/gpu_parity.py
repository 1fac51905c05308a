"""Whether a GPU's results are right: the kernels, a small model's gradients, and its RL."""

import json
import sys
from pathlib import Path

import gpu_references
from command import STAND_IN_REWARD, Runs, Settings
from gpu_machine import Bench
from gradients import errors, gradient_at
from report import Report
from safetensors.torch import load_file
from workloads import COMMAND, metrics

RL_STEPS = 3


def check_kernels(report: Report, bench: Bench, settings: Settings) -> None:
    """`doctor` compares each fused operation with its plain twin, in bf16 at Qwen3-14B's widths."""
    if bench.skips(report, settings):
        return
    runs = bench.qwen3_14b() | settings
    # Its other checks, such as the sandbox's, may fail on a machine that is only borrowed.
    done = runs.complete([*COMMAND, "doctor", "--json", *runs.arguments(runs.new_folder())])
    findings = {each["check"]: each for each in map(json.loads, done.stdout.splitlines())}
    kernels = findings.get("kernels", {"status": "failed", "detail": done.stderr[-2000:]})
    is_right = kernels["status"] == "ok" and "bf16 on GPU" in kernels["detail"]
    report.judge(f"kernels with {settings or 'defaults'}", is_right, kernels["detail"])


def check_gradient(
    report: Report, bench: Bench, case: str, settings: Settings, bound: float
) -> None:
    settings = gpu_references.CASES[case].of(bench.references) | settings
    if bench.skips(report, settings):
        return
    ours = gradient_at(_small_model(bench) | settings, bench.references / "adapter")
    worst, _ = errors(ours, load_file(bench.references / f"{case}.safetensors"))
    report.bound(f"the gradient in {bench.check}", worst, bound)


def check_rl(report: Report, bench: Bench, settings: Settings, bound: float) -> None:
    """The sampler, with its graphs, must agree with the trainer after each update."""
    runs = _small_model(bench) | gpu_references.LORA | settings | STAND_IN_REWARD
    runs |= {"rl.start_from": bench.references / "adapter", "rl.tasks": _write_task(bench.scratch)}
    runs |= {"rl.steps": RL_STEPS, "rl.groups": 1, "rl.group_size": 3, "rl.learning_rate": 1e-3}
    runs |= {"harness.prompt": "brief", "episode.max_tokens": 104, "episode.answer_tokens": 4}
    # No code runs, and the machine may have nothing to confine it with.
    runs |= {"sandbox.isolation": "none"}

    steps = metrics(runs.run("rl"), "rl")
    norms = [step["grad_norm"] for step in steps]
    is_trained = len(steps) == RL_STEPS and min(norms) > 0
    report.judge(f"the updates in {bench.check}", is_trained, f"gradient norms {norms}")
    gap = max(step["sampler_gap"] for step in steps)
    report.bound(f"the sampler gap in {bench.check}", gap, bound)


def _small_model(bench: Bench) -> Runs:
    runs = bench.runs(bench.references / "model")
    # A checkout has none yet, where a bundle brings them along.
    if not bench.references.exists():
        runs.output([sys.executable, gpu_references.__file__, str(bench.references)])
    return runs


def _write_task(folder: Path) -> Path:
    pairs = [{"input": [[a, b]], "output": [[a, a]]} for a, b in [(5, 6), (7, 8)]]
    path = folder / "spread.json"
    path.write_text(json.dumps({"train": pairs[:1], "test": pairs[1:]}))
    return path
