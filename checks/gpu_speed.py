"""Memory against the plan, and speed beside the peers, at the model's full size."""

import json
import math
import sys
from importlib.util import find_spec

import gpu_peer
import torch
from command import Runs
from report import Report
from workloads import GIB, metrics, write_traces

# Tokens a second, by the length that the samples are just under.
Speeds = dict[int, float]
RANK = 32
PEERS = {"Unsloth": "unsloth", "TRL with Liger": "liger_kernel", "TRL": "trl"}


def check_memory(
    report: Report, what: str, runs: Runs, card_gib: float = math.inf
) -> list[dict[str, float]]:
    """Trains, and returns the metrics. The peak must be near the plan, and fit such a card."""
    peak = runs.plan()["peaks"][0]
    steps = metrics(runs.run("sft"), "sft")
    if runs.on_cpu:  # a tiny model's memory is all the process's own
        report.say("measured", f"memory, {what}", f"{steps[-1]['peak_memory_bytes'] / GIB:.2f} GiB")
    else:  # torch counts its own allocations, and not CUDA's context
        measured = steps[-1]["peak_memory_bytes"] + peak["parts"]["process"]
        report.memory(what, peak["bytes"], measured, card_gib)
    return steps


def best_speeds(steps: list[dict[str, float]], lengths: list[int]) -> Speeds:
    """The first step of each size may compile or allocate something."""
    speeds = dict.fromkeys(lengths, 0.0)
    for step in steps:
        length = min(lengths, key=lambda length: abs(length - step["tokens"]))
        speeds[length] = max(speeds[length], step["tokens_per_second"])
    return speeds


def peer_speeds(report: Report, runs: Runs, lengths: list[int]) -> dict[str, Speeds]:
    samples = runs.scratch / "samples.json"
    samples.write_text(json.dumps(runs.samples()))
    found = {}
    for name, package in PEERS.items():
        if not (find_spec(package) or (gpu_peer.BUNDLED / package).exists()):
            report.say("NOT CHECKED", name, f"{package} is not installed")
            continue
        if runs.on_cpu and package == "liger_kernel":
            report.say("NOT CHECKED", name, "it needs a GPU")
            continue
        if name == "TRL" and "TRL with Liger" in found:
            continue
        with report.step(name):
            out = runs.new_folder() / "steps.json"
            line = [gpu_peer.__file__, name, runs.settings["model.name"], RANK, samples, out]
            runs.output([sys.executable, *map(str, line)])
            found[name] = best_speeds(json.loads(out.read_text()), lengths)
    return found


def check_speed(report: Report, runs: Runs, lengths: list[int], longest: int) -> None:
    """The last of `lengths`, and `longest`, need an 80 GB card."""
    is_large = runs.on_cpu or torch.cuda.get_device_properties(0).total_memory > 75 * GIB
    runs |= {"lora.rank": RANK, "sft.batch_size": 1, "sft.epochs": 1}
    runs |= {"episode.max_tokens": longest, "episode.answer_tokens": 20}

    def on_traces(sizes: list[int]) -> Runs:
        return runs | {"sft.data": write_traces(runs.new_folder() / "traces.jsonl", sizes)}

    with report.step(what := f"{lengths[1]} tokens in NF4, within 22 GiB"):
        small_card = {"model.quantization": "nf4", "devices.memory_gb": 22}
        check_memory(report, what, on_traces([lengths[1]] * 2) | small_card, card_gib=24)
    if not is_large:
        return report.say("NOT CHECKED", "speed, and memory in bf16", "they need an 80 GB card")
    with report.step(what := f"{longest} tokens in bf16"):
        # On a larger card, the plan would otherwise fill more.
        check_memory(report, what, on_traces([longest]) | {"devices.memory_gb": 72}, card_gib=79)

    # No two lengths are equal, so a cost for each new length would show.
    sizes = [length - 3 * n for length in lengths for n in range(2 if length == lengths[-1] else 4)]
    timed, ours = on_traces(sizes), {}
    has_fp8 = runs.on_cpu or torch.cuda.get_device_capability() >= (8, 9)
    for name, quantization in [("bf16", "none"), ("FP8", "fp8")][: 1 + has_fp8]:
        with report.step(what := f"up to {lengths[-1]} tokens in {name}"):
            steps = check_memory(report, what, timed | {"model.quantization": quantization})
            ours[name] = best_speeds(steps, lengths)
            report.say("measured", f"speed, {name}", describe(ours[name], "{:.0f}"))
    for peer, theirs in peer_speeds(report, timed, lengths).items():
        report.say("measured", f"speed, {peer}", describe(theirs, "{:.0f}"))
        for name, own in ours.items():
            ratios = {length: own[length] / theirs[length] for length in lengths}
            report.say("measured", f"{name} against {peer}", describe(ratios, "{:.2f} times"))


def describe(figures: Speeds, form: str) -> str:
    return ", ".join(f"{form.format(figure)} at {length}" for length, figure in figures.items())
