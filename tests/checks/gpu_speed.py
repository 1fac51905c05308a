"""The checks of `gpu-check` for SFT at Qwen3-14B's shape: speed, and memory against `plan`."""

import json
from typing import Any

import gpu_peer
from command import Runs, Settings
from gpu_machine import CheckContext
from report import Figures, Report
from workloads import GIB, metrics, write_traces

# Speeds are reported at these trace lengths.
LENGTHS = [2048, 8192, 32_768]
# No two traces are equally long, so any cost of meeting a new length is part of the timing.
TIMED_TRACES = [2048, 2045, 2042, 8192, 8189, 8186, 32_768, 32_765]
TIMED_LAYERS = 4
# Qwen3's whole context window.
LONGEST = 40_960
# The memory that CUDA reports for an L4, the smallest of the cards that are sold as 24 GB.
SMALL_CARD_GIB = 22


def check_layers(report: Report, context: CheckContext) -> None:
    """Times a model of a few layers, which takes seconds and fits on any card."""
    runs = _on_traces(context.qwen3_14b(TIMED_LAYERS), TIMED_TRACES)
    steps = metrics(runs.run("sft"), "sft")
    _report_speeds(report, f"SFT of {TIMED_LAYERS} layers", steps)


def check_training(report: Report, context: CheckContext, settings: Settings) -> None:
    """Times the whole model. A single run covers all lengths, so the model is loaded only once."""
    if context.skips(report, settings, is_whole_model=True):
        return
    kind = settings.get("model.quantization", "bf16")
    runs = _on_traces(context.qwen3_14b() | settings, TIMED_TRACES)
    steps = metrics(runs.run("sft"), "sft")
    _report_speeds(report, f"SFT in {kind}", steps)
    report.memory(f"SFT in {kind}", _planned_peak(runs), steps[-1]["peak_memory_bytes"])


def check_small_card(report: Report, context: CheckContext) -> None:
    settings = {"model.quantization": "nf4", "devices.memory_gb": 0.92 * SMALL_CARD_GIB}
    lengths = [8192, 6144, 4096, 2048]
    _check_fits(report, context, "8,192 tokens in NF4", settings, lengths, SMALL_CARD_GIB)


def check_longest(report: Report, context: CheckContext) -> None:
    if context.skips(report, {}, is_whole_model=True):
        return
    # Use an 80 GB card's budget. On a larger card, arc-train would otherwise plan to fill more.
    settings = {"devices.memory_gb": 72}
    _check_fits(report, context, f"{LONGEST} tokens in bf16", settings, [LONGEST, LONGEST // 2], 79)


def check_peer(report: Report, context: CheckContext, peer: str) -> None:
    """Times another trainer, and compares it with the stored speeds of the check `training`."""
    if not gpu_peer.is_installed(peer):
        report.say("NOT CHECKED", peer, "it is not installed")
        return
    if context.skips(report, {}, is_whole_model=True):
        return
    runs = _on_traces(context.qwen3_14b(), TIMED_TRACES)
    printed = runs.output(gpu_peer.command(peer, runs, runs.samples()))
    peer_speeds = _report_speeds(report, peer, json.loads(printed.splitlines()[-1]))

    for finding in context.results.findings("training"):
        if our_speeds := finding["figures"]:
            ratios = {length: our_speeds[length] / speed for length, speed in peer_speeds.items()}
            text = ", ".join(f"{ratio:.2f} times at {length}" for length, ratio in ratios.items())
            report.say("measured", f"SFT in bf16 against {peer}", text, ratios)


def _check_fits(
    report: Report,
    context: CheckContext,
    what: str,
    settings: Settings,
    lengths: list[int],
    card_gib: int,
) -> None:
    """Checks that SFT reserves the planned memory, and fits on a card of `card_gib`."""
    runs = _on_traces(context.qwen3_14b() | settings, lengths)
    reserved = metrics(runs.run("sft"), "sft")[-1]["peak_memory_bytes"]
    planned = _planned_peak(runs)
    report.memory(what, planned, reserved)

    used = (reserved + planned["parts"]["process"]) / GIB
    report.judge(
        f"{what} fit {card_gib} GiB", used < card_gib, f"{used:.1f} GiB with the CUDA context"
    )


def _on_traces(runs: Runs, lengths: list[int]) -> Runs:
    """Settings for one SFT step on a trace of each length."""
    traces = write_traces(runs.new_folder() / "traces.jsonl", lengths)
    return runs | {
        "sft.data": traces,
        "sft.batch_size": 1,
        "sft.epochs": 1,
        "episode.max_tokens": max(lengths),
        "episode.answer_tokens": 20,
    }


def _planned_peak(runs: Runs) -> dict[str, Any]:
    """SFT's peak in the output of `plan`. The other stages get one task, to keep `plan` quick."""
    one_task = {"generate": {"count": 1}}
    plan = (runs | {"distill.tasks": one_task, "rl.tasks": one_task}).plan()
    return dict(plan["peaks"][0])


def _report_speeds(report: Report, what: str, steps: list[dict[str, Any]]) -> Figures:
    """Reports the fastest step near each length, because a first step may compile or allocate."""
    speeds = dict.fromkeys(map(str, LENGTHS), 0.0)
    for step in steps:
        nearest = str(min(LENGTHS, key=lambda length: abs(length - step["tokens"])))
        speeds[nearest] = max(speeds[nearest], step["tokens_per_second"])

    text = ", ".join(f"{speed:.0f} at {length}" for length, speed in speeds.items())
    report.say("measured", what, f"tokens a second: {text}", speeds)
    return speeds
