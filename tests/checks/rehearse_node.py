"""The README's commands with `configs/qwen14b.toml`, on eight null H100s and real ARC tasks."""

import json
from dataclasses import replace

from command import STAND_IN_REWARD, Runs
from null_runs import CONFIGS, Traced, stand_in_servers, trace_line
from nullgpu import NullGpu
from report import Report
from workloads import COMMAND, metrics, write_traces

NODE = NullGpu("h100", count=8)
STEPS = 2
# A step's 16 traces, from the shortest that packs with others to the longest that the preset takes.
TRACE_LENGTHS = [32_768, *range(1000, 23_000, 1500)]


def rehearse_node(report: Report, runs: Runs) -> None:
    """A command that fails or falls back ends it."""
    folder = runs.new_folder()
    runs = replace(runs, config=CONFIGS / "qwen14b.toml")
    runs |= {"sft.data": write_traces(folder / "traces.jsonl", TRACE_LENGTHS)}
    runs |= {"sft.steps": STEPS, "rl.steps": STEPS} | STAND_IN_REWARD | stand_in_servers(2000)
    configured = runs.arguments(folder)

    def run(command: str, arguments: list[str], gpus: list[list[int]]) -> Traced:
        """`gpus` are those on which each of its processes may hold a context."""
        done = trace_line(NODE, runs, [*COMMAND, command, *arguments], folder).checked()
        launches = sum(trace.launches() for trace in done.traces)
        text = f"{launches} launches, with contexts on {done.contexts()}"
        report.judge(command, done.contexts() == gpus, text)
        return done

    found = run("doctor", ["--json", *configured], [list(range(8))]).stdout.splitlines()
    statuses = {each["check"]: each["status"] for each in map(json.loads, found)}
    report.judge("doctor's checks", statuses["gpu"] == statuses["kernels"] == "ok", str(statuses))

    plan = json.loads(run("plan", ["--json", *configured], [[7]]).stdout)
    advice = [peak["advice"] for peak in plan["peaks"] if peak["advice"]]
    report.judge("plan's peaks", not advice, "; ".join(advice) or "all fit")

    _judge_training(report, "sft", run("sft", configured, [[gpu] for gpu in range(7)]))
    # From here on the commands find the run that was last trained.
    _judge_training(report, "rl", run("rl", [], [[0], [1]]))

    evaluation = run("eval", ["--json"], [[7]])
    scored = [json.loads(line)["checkpoint"] for line in evaluation.stdout.splitlines()]
    replays = len(evaluation.traces[0].of("replay"))
    text = f"{', '.join(scored)}, with {replays} replays of graphs"
    report.judge("eval's checkpoints", scored == ["base", "sft", "rl"] and replays > 0, text)

    run("export", [*configured, f"--out={folder / 'exported'}"], [])
    adapter = folder / "exported/adapter_model.safetensors"
    report.judge("export's adapter", adapter.exists(), adapter.name)


def _judge_training(report: Report, stage: str, done: Traced) -> None:
    """Each step trains, and every rank computes a share of it and hands its gradient on."""
    trained = [step["trained_tokens"] for step in metrics(done.run, stage)]
    text = f"trained tokens {trained}, on {len(done.traces)} ranks"
    all_work = all(
        "reduce" in [event["name"] for event in rank.of("collective")]
        and rank.after_trials().kernels("swiglu_backward")
        for rank in done.traces
    )
    report.judge(f"{stage}'s steps", len(trained) == STEPS and all(trained) and all_work, text)
