"""Every path of the trainer and the sampler on a small model, against peft and transformers."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from command import Runs, Settings
from gradients import Gradient, errors, first_step, next_gradient, peft_gradient, peft_model
from report import Report
from sampling import crowded, logprob_error, results
from workloads import write_traces

FP32 = {"model.dtype": "fp32", "model.kernels": "triton"}
PLAIN = {"model.kernels": "plain"}
# Triton's interpreter does not round bf16, so a dry run takes the CPU's own kernels.
BF16 = {"model.dtype": "bf16", "model.kernels": "auto"}
OFFLOAD = {"trainer.offload": True}
# Relative errors of the worst matrix.
EXACT, ROUNDED, QUANTISED = 1e-4, 5e-2, 2e-1


@dataclass(frozen=True)
class Start:
    """A run after its first step, and the gradient that its second must have."""

    runs: Runs
    run: Path
    expected: Gradient


def start(runs: Runs) -> Start:
    """peft lacks our quantisation, so there the CPU's plain operators are the reference."""
    on_cpu = replace(runs, on_cpu=True) | FP32 | PLAIN
    run = first_step(on_cpu)
    if "model.quantization" in runs.settings:
        return Start(runs, run, next_gradient(on_cpu, run))
    return Start(runs, run, peft_gradient(peft_model(runs, run), runs.samples()))


def gradient_error(start: Start, settings: Settings) -> float:
    return errors(next_gradient(start.runs | settings, start.run), start.expected)[0]


def check_sampler(
    report: Report, name: str, start: Start, settings: Settings, bound: float
) -> None:
    """With an adapter, and with sharing, chunked prefill, eviction, drafts and graphs."""
    adapter = start.run / "sft/adapter"
    runs = crowded(start.runs | settings, 1 if start.runs.on_cpu else 14)
    run = runs.run("eval", arguments=[f"--checkpoint={adapter}"])
    episodes, stats = results(run)
    error = logprob_error(start.runs.settings["model.name"], adapter, episodes)
    report.bound(f"sampler in {name}", error, bound)
    if settings["model.kernels"] == "triton" or not start.runs.on_cpu:
        replayed = f"{stats['replayed_steps']} of {stats['steps']} steps replayed"
        report.judge(f"graphs in {name}", stats["replayed_steps"] > 0, replayed)


def has_fp8_product(device: str) -> bool:
    """With a scale for each row: on GPUs from sm_89 on, and on CPUs after torch 2.11."""
    x = torch.zeros(16, 16, dtype=torch.float8_e4m3fn, device=device)
    scales = torch.ones(16, 1, device=device)
    try:
        torch._scaled_mm(x, x.T, scales, scales.view(1, -1), out_dtype=torch.bfloat16)
    except (RuntimeError, ValueError):
        return False
    return True


def check_parity(report: Report, runs: Runs, lengths: list[int], workers: int) -> None:
    apart = runs | {"sft.data": write_traces(runs.scratch / "apart.jsonl", lengths)}
    runs |= {"sft.data": write_traces(runs.scratch / "shared.jsonl", lengths, share_prompt=True)}
    separate, shared = start(apart), start(runs)
    nf4 = start(runs | {"model.quantization": "nf4", "model.yarn.factor": 2})
    cases: list[tuple[str, Start, Settings, float]] = [
        ("Triton in fp32", separate, FP32, EXACT),
        ("Triton in fp32, shared prompt", shared, FP32, EXACT),
        ("plain in fp32", shared, FP32 | PLAIN, EXACT),
        ("offloaded in fp32", shared, FP32 | OFFLOAD, EXACT),
        ("NF4 and YaRN in fp32", nf4, FP32, EXACT),
        ("bf16", separate, BF16, ROUNDED),
        ("bf16, shared prompt", shared, BF16, ROUNDED),
        ("plain in bf16", shared, BF16 | PLAIN, ROUNDED),
        ("recomputed in bf16", shared, BF16 | {"trainer.recompute": True}, ROUNDED),
        ("all kept in bf16", shared, BF16 | {"trainer.recompute": False}, ROUNDED),
        ("bf16 without room for activations", shared, BF16 | {"devices.memory_gb": 0.001}, ROUNDED),
        ("NF4 in bf16", nf4, BF16, ROUNDED),
    ]
    if has_fp8_product("cpu" if runs.on_cpu else "cuda"):
        fp8 = start(runs | {"model.quantization": "fp8"})
        cases.append(("FP8", fp8, FP32 if runs.on_cpu else BF16, QUANTISED))
    else:
        report.say("NOT CHECKED", "FP8", "this torch has no such product for this device")
    if runs.on_cpu or torch.cuda.device_count() > 1:
        two = {"devices.sft": [0, 1], "devices.cpu_ranks": 2}
        cases.append(("two ranks", shared, FP32 | two, EXACT))
    else:
        report.say("NOT CHECKED", "two ranks", "NCCL needs two GPUs")

    with ThreadPoolExecutor(workers) as pool:
        pending: list[tuple[str, Future[float], float]] = [
            (f"gradients, {name}", pool.submit(gradient_error, first, settings), bound)
            for name, first, settings, bound in cases
        ]
        for what, error, bound in pending:
            with report.step(what):
                report.bound(what, error.result(), bound)
    for name, settings, bound in [("fp32", FP32, EXACT), ("bf16", BF16, 1e-1)]:
        with report.step(f"sampler in {name}"):
            check_sampler(report, name, shared, settings, bound)
