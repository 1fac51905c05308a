"""`scripts/rehearse node`: the README's commands on eight null H100s, with real ARC tasks."""

import json
from dataclasses import replace

from command import STAND_IN_REWARD, Runs
from null_runs import CONFIGS, Traced, trace_line
from nullgpu import NullGpu
from report import Report
from workloads import COMMAND, metrics, write_traces

NODE = NullGpu("h100", count=8)
ALL_GPUS = [[gpu] for gpu in range(8)]
STEPS = 2
# One batch of 16 traces, from short ones that are packed together up to the preset's limit.
TRACE_LENGTHS = [32_768, *range(1000, 23_000, 1500)]


def rehearse_node(report: Report, runs: Runs) -> None:
    """Runs each command with `configs/qwen14b.toml`. A failure or fallback raises `CheckError`."""
    folder = runs.new_folder()
    runs = replace(runs, config=CONFIGS / "qwen14b.toml").with_model_from_the_hub()
    runs |= {"sft.data": write_traces(folder / "traces.jsonl", TRACE_LENGTHS)}
    runs |= {"sft.steps": STEPS, "rl.steps": STEPS} | STAND_IN_REWARD
    config_arguments = runs.arguments(folder)

    def run(command: str, arguments: list[str], gpus: list[list[int]]) -> Traced:
        """`gpus` lists, for each process, the GPUs on which it must hold a CUDA context."""
        done = trace_line(NODE, runs, [*COMMAND, command, *arguments], folder).checked()
        launches = sum(trace.launches() for trace in done.traces)
        text = f"{launches} launches, with contexts on {done.contexts()}"
        report.judge(command, done.contexts() == gpus, text)
        return done

    doctor = run("doctor", ["--json", *config_arguments], gpus=[list(range(8))])
    findings = map(json.loads, doctor.stdout.splitlines())
    statuses = {finding["check"]: finding["status"] for finding in findings}
    report.judge("doctor's checks", statuses["gpu"] == statuses["kernels"] == "ok", str(statuses))

    plan = json.loads(run("plan", ["--json", *config_arguments], gpus=[[0]]).stdout)
    advice = [peak["advice"] for peak in plan["peaks"] if peak["advice"]]
    report.judge("plan's peaks", not advice, "; ".join(advice) or "all fit")

    _judge_training(report, "sft", run("sft", config_arguments, gpus=ALL_GPUS))
    # Without a config, `rl` and `eval` use the run that was trained last.
    _judge_training(report, "rl", run("rl", [], gpus=ALL_GPUS))

    evaluation = run("eval", ["--json"], gpus=ALL_GPUS)
    scored = [json.loads(line)["checkpoint"] for line in evaluation.stdout.splitlines()]
    replays = len(evaluation.traces[0].of("replay"))
    text = f"{', '.join(scored)}, with {replays} replays of graphs"
    report.judge("eval's checkpoints", scored == ["base", "sft", "rl"] and replays > 0, text)

    run("export", [*config_arguments, f"--out={folder / 'exported'}"], gpus=[])
    adapter = folder / "exported/adapter_model.safetensors"
    report.judge("export's adapter", adapter.exists(), adapter.name)


def _judge_training(report: Report, stage: str, done: Traced) -> None:
    """Every step must train on some tokens, and every rank must compute and reduce a gradient."""
    trained = [step["trained_tokens"] for step in metrics(done.run, stage)]
    text = f"trained tokens {trained}, on {len(done.traces)} ranks"
    every_rank_works = all(
        "reduce" in [event["name"] for event in rank.of("collective")]
        and rank.after_trials().kernels("swiglu_backward")
        for rank in done.traces
    )
    every_step_trains = len(trained) == STEPS and all(trained)
    report.judge(f"{stage}'s steps", every_step_trains and every_rank_works, text)
