"""SFT at Qwen3-14B's shape: memory against the plan, and speed beside the peers."""

import json
from typing import Any

import gpu_peer
from command import Runs, Settings
from gpu_machine import Bench
from report import Figures, Report
from workloads import GIB, metrics, write_traces

LENGTHS = [2048, 8192, 32_768]
# No two traces are equally long, so a cost for each new length would show.
TIMED_TRACES = [2048, 2045, 2042, 8192, 8189, 8186, 32_768, 32_765]
TIMED_LAYERS = 4
# All of Qwen3's positions.
LONGEST = 40_960
# What CUDA reports of an L4, which is the smallest card that is sold as 24 GB.
SMALL_CARD_GIB = 22


def check_layers(report: Report, bench: Bench) -> None:
    """A first figure of speed, in seconds and on any card."""
    steps = metrics(_on_traces(bench.qwen3_14b(TIMED_LAYERS), TIMED_TRACES).run("sft"), "sft")
    _say_speeds(report, f"SFT of {TIMED_LAYERS} layers", steps)


def check_training(report: Report, bench: Bench, settings: Settings) -> None:
    """One run times all lengths, so the model is loaded once."""
    if bench.skips(report, settings, is_whole_model=True):
        return
    kind = settings.get("model.quantization", "bf16")
    runs = _on_traces(bench.qwen3_14b() | settings, TIMED_TRACES)
    steps = metrics(runs.run("sft"), "sft")
    _say_speeds(report, f"SFT in {kind}", steps)
    report.memory(f"SFT in {kind}", _planned_peak(runs), steps[-1]["peak_memory_bytes"])


def check_small_card(report: Report, bench: Bench) -> None:
    settings = {"model.quantization": "nf4", "devices.memory_gb": 0.92 * SMALL_CARD_GIB}
    lengths = [8192, 6144, 4096, 2048]
    _check_fits(report, bench, "8,192 tokens in NF4", settings, lengths, SMALL_CARD_GIB)


def check_longest(report: Report, bench: Bench) -> None:
    if bench.skips(report, {}, is_whole_model=True):
        return
    # On a larger card, the plan would otherwise fill more.
    settings = {"devices.memory_gb": 72}
    _check_fits(report, bench, f"{LONGEST} tokens in bf16", settings, [LONGEST, LONGEST // 2], 79)


def check_peer(report: Report, bench: Bench, peer: str) -> None:
    if not gpu_peer.is_installed(peer):
        return report.say("NOT CHECKED", peer, "it is not installed")
    if bench.skips(report, {}, is_whole_model=True):
        return
    runs = _on_traces(bench.qwen3_14b(), TIMED_TRACES)
    printed = runs.output(gpu_peer.command(peer, runs, runs.samples()))
    theirs = _say_speeds(report, peer, json.loads(printed.splitlines()[-1]))

    for finding in bench.results.findings("training"):
        if ours := finding["figures"]:
            ratios = {length: ours[length] / speed for length, speed in theirs.items()}
            text = ", ".join(f"{ratio:.2f} times at {length}" for length, ratio in ratios.items())
            report.say("measured", f"SFT in bf16 against {peer}", text, ratios)


def _check_fits(
    report: Report, bench: Bench, what: str, settings: Settings, lengths: list[int], card_gib: int
) -> None:
    runs = _on_traces(bench.qwen3_14b() | settings, lengths)
    reserved = metrics(runs.run("sft"), "sft")[-1]["peak_memory_bytes"]
    planned = _planned_peak(runs)
    report.memory(what, planned, reserved)
    used = (reserved + planned["parts"]["process"]) / GIB
    report.judge(f"{what} fit {card_gib} GiB", used < card_gib, f"{used:.1f} with the context")


def _on_traces(runs: Runs, lengths: list[int]) -> Runs:
    """One step for each."""
    traces = write_traces(runs.new_folder() / "traces.jsonl", lengths)
    runs |= {"sft.data": traces, "sft.batch_size": 1, "sft.epochs": 1}
    return runs | {"episode.max_tokens": max(lengths), "episode.answer_tokens": 20}


def _planned_peak(runs: Runs) -> dict[str, Any]:
    few = {"generate": {"count": 1}}
    return dict((runs | {"distill.tasks": few, "rl.tasks": few}).plan()["peaks"][0])


def _say_speeds(report: Report, what: str, steps: list[dict[str, Any]]) -> Figures:
    """The best of each length, as its first step may compile or allocate something."""
    speeds = dict.fromkeys(map(str, LENGTHS), 0.0)
    for step in steps:
        length = str(min(LENGTHS, key=lambda length: abs(length - step["tokens"])))
        speeds[length] = max(speeds[length], step["tokens_per_second"])
    text = ", ".join(f"{speed:.0f} at {length}" for length, speed in speeds.items())
    report.say("measured", what, f"tokens a second: {text}", speeds)
    return speeds
