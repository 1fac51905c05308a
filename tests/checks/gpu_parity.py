"""The checks of `gpu-check` for correctness: the kernels, and a small model's gradients and RL."""

import json
import sys
from pathlib import Path

import gpu_references
from command import STAND_IN_REWARD, Runs, Settings
from gpu_machine import CheckContext
from gradients import errors, gradient_at
from report import Report
from safetensors.torch import load_file
from workloads import COMMAND, metrics

RL_STEPS = 3


def check_kernels(report: Report, context: CheckContext, settings: Settings) -> None:
    """Has `doctor` compare each fused kernel with plain PyTorch, in bf16 at Qwen3-14B's widths."""
    if context.skips(report, settings):
        return
    runs = context.qwen3_14b() | settings
    # Ignore the exit status: other checks, such as the sandbox's, may fail on a borrowed machine.
    done = runs.complete([*COMMAND, "doctor", "--json", *runs.arguments(runs.new_folder())])

    findings = {finding["check"]: finding for finding in map(json.loads, done.stdout.splitlines())}
    kernels = findings.get("kernels", {"status": "failed", "detail": done.stderr[-2000:]})
    is_right = kernels["status"] == "ok" and "bf16 on GPU" in kernels["detail"]
    report.judge(f"kernels with {settings or 'defaults'}", is_right, kernels["detail"])


def check_gradient(
    report: Report, context: CheckContext, case: str, settings: Settings, bound: float
) -> None:
    """Compares the small model's SFT gradient with the stored reference for `case`."""
    settings = gpu_references.CASES[case].settings_in(context.references) | settings
    if context.skips(report, settings):
        return
    ours = gradient_at(_small_model(context) | settings, context.references / "adapter")
    worst, _ = errors(ours, load_file(context.references / f"{case}.safetensors"))
    report.bound(f"the gradient in {context.check}", worst, bound)


def check_rl(report: Report, context: CheckContext, settings: Settings, bound: float) -> None:
    """After each update, the sampler with its CUDA graphs must still agree with the trainer."""
    runs = _small_model(context) | gpu_references.LORA | settings | STAND_IN_REWARD
    runs |= {
        "rl.start_from": context.references / "adapter",
        "rl.tasks": _write_task(context.scratch),
        "rl.steps": RL_STEPS,
        "rl.groups": 1,
        "rl.group_size": 3,
        "rl.learning_rate": 1e-3,
        "harness.prompt": "brief",
        "episode.max_tokens": 104,
        "episode.answer_tokens": 4,
        # The random model runs no code, and the machine may be unable to isolate a sandbox.
        "sandbox.isolation": "none",
    }

    steps = metrics(runs.run("rl"), "rl")
    norms = [step["grad_norm"] for step in steps]
    is_trained = len(steps) == RL_STEPS and min(norms) > 0
    report.judge(f"the updates in {context.check}", is_trained, f"gradient norms {norms}")

    gap = max(step["sampler_gap"] for step in steps)
    report.bound(f"the sampler gap in {context.check}", gap, bound)


def _small_model(context: CheckContext) -> Runs:
    runs = context.runs(context.references / "model")
    # A bundle includes the references. In a checkout, the first check to need them writes them.
    if not context.references.exists():
        runs.output([sys.executable, gpu_references.__file__, str(context.references)])
    return runs


def _write_task(folder: Path) -> Path:
    pairs = [{"input": [[a, b]], "output": [[a, a]]} for a, b in [(5, 6), (7, 8)]]
    path = folder / "spread.json"
    path.write_text(json.dumps({"train": pairs[:1], "test": pairs[1:]}))
    return path
