"""`plan`'s memory against what libtorch's allocator reserves on a null GPU."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

from command import STAND_IN_REWARD, Runs
from null_runs import CONFIGS, stand_in_servers, trace_command
from nullgpu import NullGpu
from nullgpu.traces import DRAW
from report import Report
from workloads import GIB, metrics, write_empty_adapter, write_traces


@dataclass(frozen=True)
class Preset:
    name: str
    card: str
    gpus: int
    max_tokens: int
    has_servers: bool = False


NODE = Preset("qwen14b", "h100", 8, 32_768, has_servers=True)
ONE_CARD = Preset("qwen14b-1gpu", "h100", 1, 32_768)
SMALL_CARD = Preset("qwen14b-24gb", "l4", 1, 8192)
PRESETS = [NODE, ONE_CARD, SMALL_CARD]
MANY_STEPS = 200
# In the second half of those steps. The allocator grows by 20 MiB at a time, which a batch of a new
# size can cause. The smallest leak, of one 2 MiB page in each step, would be five times this.
GROWTH = 40 << 20


def rehearse_memory(report: Report, runs: Runs, preset: Preset) -> None:
    for stage in (rehearse_sft, rehearse_rl, rehearse_eval):
        stage(report, runs, preset)


def rehearse_sft(report: Report, runs: Runs, preset: Preset) -> None:
    """On traces of 16 lengths up to the longest, which leave gaps of all sizes."""
    lengths = [preset.max_tokens * n // 16 for n in range(1, 17)]
    runs |= {"sft.data": write_traces(runs.new_folder() / "traces.jsonl", lengths), "sft.steps": 2}
    _compare(report, runs, preset, ["sft"], ["sft"])


def rehearse_rl(report: Report, runs: Runs, preset: Preset) -> None:
    """On turns of all lengths. One in seven reaches the end of the budget."""
    runs |= {"rl.start_from": "base", "rl.steps": 2, "rl.groups": 2, "rl.validation": 0}
    runs |= STAND_IN_REWARD
    if preset.has_servers:
        runs |= stand_in_servers(preset.max_tokens // 2)
    works = ["rl"] if preset.has_servers else ["rl", "sampling"]
    _compare(report, runs, preset, ["rl"], works, turn_tokens=preset.max_tokens // 2)


def rehearse_eval(report: Report, runs: Runs, preset: Preset) -> None:
    adapter = write_empty_adapter(runs.settings["model.name"], runs.new_folder() / "zeros", rank=32)
    runs |= {"eval.tasks": {"generate": {"count": 32, "seed": 1}}}
    _compare(report, runs, preset, ["eval", f"--checkpoint={adapter}"], ["sampling"])


def _compare(
    report: Report,
    runs: Runs,
    preset: Preset,
    line: list[str],
    works: list[str],
    turn_tokens: int = 20,
) -> None:
    """The stage's peak is that of the largest of its kinds of work, on its fullest rank."""
    stage, *flags = line
    runs = _configured(runs, preset)
    peaks: list[dict[str, Any]] = runs.plan(f"--gpu={preset.card}")["peaks"]
    planned = max((p for p in peaks if p["work"] in works), key=lambda peak: peak["bytes"])
    machine = NullGpu(preset.card, preset.gpus, turn_tokens=turn_tokens)
    done = trace_command(machine, runs, stage, arguments=flags).checked()
    shutil.rmtree(done.run)
    reserved = max(trace.peak_bytes() for trace in done.traces)
    report.memory(f"{preset.name}, {stage}", planned, reserved)


def rehearse_many_steps(report: Report, runs: Runs) -> None:
    """RL with the built-in sampler, which captures its graphs anew in each step."""
    runs = _configured(runs, SMALL_CARD) | STAND_IN_REWARD
    runs |= {"rl.start_from": "base", "rl.steps": MANY_STEPS, "rl.validation": 0}
    runs |= {"rl.groups": 1, "rl.group_size": 4, "rl.checkpoint_every": MANY_STEPS}
    runs |= {"rl.tasks": {"generate": {"count": 8, "seed": 2}}, "harness.prompt": "brief"}
    done = trace_command(NullGpu(SMALL_CARD.card), runs, "rl").checked()

    peaks = [step["peak_memory_bytes"] for step in metrics(done.run, "rl")]
    first, halfway, last = peaks[0], peaks[MANY_STEPS // 2], peaks[-1]
    text = f"{first / GIB:.3f} GiB at first, {halfway / GIB:.3f} halfway, {last / GIB:.3f} at last"
    report.judge("memory is flat", len(peaks) == MANY_STEPS and last - halfway <= GROWTH, text)

    late = done.steps()[-MANY_STEPS // 10 :]
    replays = sum(len(step.of("replay")) for step in late)
    draws = sum(len(step.kernels(DRAW)) for step in late)
    text = f"{replays} of the sampler's {draws} steps were replayed in the last tenth"
    report.judge("graphs last", replays > draws / 2, text)


def _configured(runs: Runs, preset: Preset) -> Runs:
    # No teacher plays, and measuring its prompts would only take time.
    unused = {"distill.tasks": {"generate": {"count": 1, "seed": 3}}}
    return replace(runs, config=CONFIGS / f"{preset.name}.toml") | unused
