"""The metrics of speed and `plan`'s hours, against arithmetic on the model's sizes."""

import json
import re

import pytest
from coin_flip import set_up
from conftest import options
from records import flip_task, read_lines, task, write_lines
from workloads import write_traces


def test_mfu_is_the_model_flops_divided_by_the_time_and_the_peak(arc, tiny):
    set_up(arc.folder, tiny)
    write_traces(arc.folder / "traces.jsonl", [200])

    arc("sft", "run.toml", *options(sft={"steps": 1}, devices={"peak_tflops": 0.5}))
    (metrics,) = read_lines(arc.folder / "run/sft/metrics.jsonl")
    (sample,) = arc.json("mask", "traces.jsonl", "--model", tiny)

    vocabulary = json.loads((tiny / "config.json").read_text())["vocab_size"]
    # The matrices of a layer: q and o, k and v, and the MLP's three. There are two layers, and
    # the LoRA rank is 16.
    sizes = [(64, 64)] * 2 + [(64, 32)] * 2 + [(64, 128)] * 3
    per_token = 2 * sum(4 * rows * columns + 6 * 16 * (rows + columns) for rows, columns in sizes)
    tokens = len(sample["input_ids"])
    flops = tokens * (per_token + 2 * 12 * 64 * tokens / 2)
    flops += 4 * 64 * vocabulary * sum(sample["trained"])
    seconds = metrics["tokens"] / metrics["tokens_per_second"]

    assert seconds <= metrics["seconds"]
    assert metrics["mfu"] == pytest.approx(flops / seconds / 0.5e12, rel=0.03)


def test_rl_logs_the_speed_of_its_update(trained):
    metrics = read_lines(trained.folder / "run/rl/metrics.jsonl")[0]
    update_seconds = metrics["seconds"] - metrics["sampling_seconds"]
    assert metrics["tokens_per_second"] >= metrics["trained_tokens"] / update_seconds
    assert metrics["mfu"] > 0


def test_plan_estimates_each_stages_hours_and_states_its_assumptions(arc, qwen3):
    write_traces(arc.folder / "traces.jsonl", [8192] * 4)
    (arc.folder / "run.toml").write_text(f"model.name = '{qwen3}'\nsft.data = 'traces.jsonl'")
    command = ["plan", "run.toml", "--gpu=79", *options(lora={"rank": 32})]
    command += options(sft={"steps": 1000, "batch_size": 4}, eval={"overlaps": "allow"})
    command += options(**{stage: {"tasks": "arc-agi-2/evaluation"} for stage in ("distill", "rl")})

    def hours(*settings):
        (plan,) = arc.json(*command, *settings)
        return {stage["stage"]: stage["hours"] for stage in plan["time"]["stages"]}

    baseline = hours()
    # 64.7 GFLOP a token, at half of an H100's 798 TFLOP/s.
    assert baseline["sft"] == pytest.approx(1000 * 4 * 8192 * 64.7e9 / 399e12 / 3600, rel=0.01)
    assert baseline["rl"] > 0
    assert baseline["eval"] > 0

    twice = options(devices={"sft": [0, 1]}, rl={"steps": 1000})
    assert hours(*twice) == baseline | {"sft": baseline["sft"] / 2, "rl": baseline["rl"] * 2}
    assert 1.3 < hours(*options(trainer={"recompute": True}))["sft"] / baseline["sft"] < 1.4

    text = arc(*command).stdout
    assert "50% of 798" in text
    assert "1000 steps of 4 traces" in text


def test_the_time_estimate_ignores_tasks_that_are_too_long_to_play(arc, tiny):
    set_up(arc.folder, tiny)
    long = task([([[1] * 30] * 30, [[2]])], [([[1]], [[2]])])
    write_lines(arc.folder / "tasks.jsonl", [flip_task(), *({**long, "id": n} for n in "ab")])

    (plan,) = arc.json("plan", "run.toml")
    assert plan["tasks"][1]["playable"] == 1

    prompt = re.search(r"reading (\d+) tokens", plan["time"]["stages"][2]["assumes"])[1]
    assert int(prompt) < 256
