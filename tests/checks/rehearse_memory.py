"""`scripts/rehearse memory` and `steps`: what libtorch's allocator reserves on a null GPU.

The reserved memory must match `plan`, and must stay flat over many RL steps.
"""

import shutil
from dataclasses import dataclass, replace
from typing import Any

from command import STAND_IN_REWARD, Runs
from null_runs import CONFIGS, trace_command
from nullgpu import NullGpu
from nullgpu.traces import DRAW
from report import Report
from workloads import GIB, metrics, write_empty_adapter, write_traces


@dataclass(frozen=True)
class Preset:
    """A file in configs/, and the machine that the file is written for."""

    name: str
    card: str
    gpus: int
    max_tokens: int


NODE = Preset("qwen14b", "h100", 8, 32_768)
ONE_CARD = Preset("qwen14b-1gpu", "h100", 1, 32_768)
SMALL_CARD = Preset("qwen14b-24gb", "l4", 1, 8192)
PRESETS = [NODE, ONE_CARD, SMALL_CARD]
MANY_STEPS = 200
# How much memory may grow during the second half of those steps. A batch of a new size can make the
# allocator take another 20 MiB. The smallest leak, one 2 MiB page a step, is five times this limit.
MAX_GROWTH_BYTES = 40 << 20


def rehearse_memory(report: Report, runs: Runs, preset: Preset) -> None:
    for stage in (rehearse_sft, rehearse_rl, rehearse_eval):
        stage(report, runs, preset)


def rehearse_sft(report: Report, runs: Runs, preset: Preset) -> None:
    """Trains on traces of 16 lengths up to the preset's limit, which fragments the allocator."""
    lengths = [preset.max_tokens * n // 16 for n in range(1, 17)]
    runs |= {"sft.data": write_traces(runs.new_folder() / "traces.jsonl", lengths), "sft.steps": 2}
    _compare(
        report,
        runs,
        preset,
        ["sft"],
        planned_works=["sft", "sampling"] if preset is NODE else ["sft"],
    )


def rehearse_rl(report: Report, runs: Runs, preset: Preset) -> None:
    """Trains on turns of all lengths. About one turn in seven uses up the token budget."""
    runs |= {"rl.start_from": "base", "rl.steps": 2, "rl.groups": 2, "rl.validation": 0}
    runs |= STAND_IN_REWARD
    turn_tokens = preset.max_tokens // 2
    _compare(report, runs, preset, ["rl"], ["rl", "sampling"], turn_tokens)


def rehearse_eval(report: Report, runs: Runs, preset: Preset) -> None:
    adapter = write_empty_adapter(runs.settings["model.name"], runs.new_folder() / "zeros", rank=32)
    runs = runs.with_model_from_the_hub() | {"eval.tasks": {"generate": {"count": 32, "seed": 1}}}
    _compare(report, runs, preset, ["eval", f"--checkpoint={adapter}"], planned_works=["sampling"])


def _compare(
    report: Report,
    runs: Runs,
    preset: Preset,
    line: list[str],
    planned_works: list[str],
    turn_tokens: int = 20,
) -> None:
    """Runs `line`, a stage and its flags, and compares the fullest rank's memory with the plan.

    `plan` gives a peak for each kind of work. The stage's is the largest among `planned_works`.
    """
    stage, *flags = line
    runs = _configured(runs, preset)
    peaks: list[dict[str, Any]] = runs.plan(f"--gpu={preset.card}", f"--gpus={preset.gpus}")[
        "peaks"
    ]
    stage_peaks = [peak for peak in peaks if peak["work"] in planned_works]
    planned = max(stage_peaks, key=lambda peak: peak["bytes"])

    machine = NullGpu(preset.card, preset.gpus, turn_tokens=turn_tokens)
    done = trace_command(machine, runs, stage, arguments=flags).checked()
    shutil.rmtree(done.run)
    reserved = max(trace.peak_bytes() for trace in done.traces)
    report.memory(f"{preset.name}, {stage}", planned, reserved)


def rehearse_many_steps(report: Report, runs: Runs) -> None:
    """Runs RL with the built-in sampler, which captures new CUDA graphs in every step."""
    runs = _configured(runs, SMALL_CARD) | STAND_IN_REWARD
    runs |= {
        "rl.start_from": "base",
        "rl.steps": MANY_STEPS,
        "rl.validation": 0,
        "rl.groups": 1,
        "rl.group_size": 4,
        "rl.checkpoint_every": MANY_STEPS,
        "rl.tasks": {"generate": {"count": 8, "seed": 2}},
        "harness.prompt": "brief",
    }
    done = trace_command(NullGpu(SMALL_CARD.card), runs, "rl").checked()

    peaks = [step["peak_memory_bytes"] for step in metrics(done.run, "rl")]
    first = peaks[0]
    halfway = peaks[MANY_STEPS // 2]
    last = peaks[-1]
    text = f"{first / GIB:.3f} GiB at first, {halfway / GIB:.3f} halfway, {last / GIB:.3f} at last"
    is_flat = len(peaks) == MANY_STEPS and last - halfway <= MAX_GROWTH_BYTES
    report.judge("memory is flat", is_flat, text)

    late_steps = done.steps()[-MANY_STEPS // 10 :]
    replays = sum(len(step.of("replay")) for step in late_steps)
    draws = sum(len(step.kernels(DRAW)) for step in late_steps)
    text = f"{replays} of the sampler's {draws} steps were replayed in the last tenth"
    report.judge("CUDA graphs stay in use", replays > draws / 2, text)


def _configured(runs: Runs, preset: Preset) -> Runs:
    # No rehearsal distils, so give `plan` only one distillation prompt to measure.
    unused = {"distill.tasks": {"generate": {"count": 1, "seed": 3}}}
    # A stage's last step is evaluated, and a few tasks are enough to fill the sampler's memory.
    few = {"eval.tasks": {"generate": {"count": 4, "seed": 1}}, "eval.overlaps": "allow"}
    configured = replace(runs, config=CONFIGS / f"{preset.name}.toml") | unused | few
    return configured | runs.settings
