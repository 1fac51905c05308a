"""The presets for Qwen3-14B on null GPUs, at the model's real widths.

Some tests use fewer layers. `scripts/rehearse` runs the same rehearsals with all 40.
"""

import json
import shutil
from dataclasses import replace

import pytest
from command import Runs
from count_work import RANK, one_sample, our_step
from null_runs import CONFIGS, trace_command
from nullgpu import NullGpu
from rehearse_memory import (
    ONE_CARD,
    SMALL_CARD,
    rehearse_eval,
    rehearse_many_steps,
    rehearse_rl,
    rehearse_sft,
)
from rehearse_node import rehearse_node
from rehearse_nodes import rehearse_nodes
from report import Report
from workloads import QWEN3_14B, write_empty_model

pytestmark = pytest.mark.slow


@pytest.fixture
def qwen3_14b(qwen3, tmp_path):
    def with_layers(layers, **options):
        model = write_empty_model(qwen3, tmp_path / "model", num_hidden_layers=layers, **options)
        return Runs(tmp_path, {"model.name": model})

    yield with_layers
    # Checkpoints at this shape take gigabytes.
    shutil.rmtree(tmp_path)


def verdicts(rehearsal, *arguments):
    report = Report()
    rehearsal(report, *arguments)
    return dict(report.counts)


def test_the_readmes_commands_run_on_eight_h100s_and_each_stage_uses_them_all(qwen3_14b):
    assert verdicts(rehearse_node, qwen3_14b(2, fill_on_device=False)) == {"ok": 12}


def test_two_nodes_take_rl_steps_while_every_checkpoint_is_scored(qwen3_14b):
    few_tasks = {"eval.tasks": {"generate": {"count": 8, "seed": 1}}, "eval.overlaps": "allow"}
    few_tasks |= {"rl.tasks": {"generate": {"count": 40, "seed": 2}}, "rl.groups": 4}
    assert verdicts(rehearse_nodes, qwen3_14b(1) | few_tasks, 2) == {"ok": 5}


@pytest.mark.parametrize(
    ("stage", "preset"),
    [
        (rehearse_sft, ONE_CARD),
        (rehearse_eval, ONE_CARD),
        (rehearse_sft, SMALL_CARD),
        (rehearse_rl, SMALL_CARD),
    ],
    ids=["sft-h100", "eval-h100", "sft-l4", "rl-l4"],
)
def test_the_plan_is_at_most_5_percent_above_what_the_allocator_reserves(qwen3_14b, stage, preset):
    assert verdicts(stage, qwen3_14b(40), preset) == {"ok": 1}


def test_memory_is_flat_over_200_rl_steps_and_the_graphs_last(qwen3_14b):
    assert verdicts(rehearse_many_steps, qwen3_14b(1)) == {"ok": 2}


def test_submit_plays_on_each_of_four_l4s(qwen3_14b, shared, tmp_path):
    runs = replace(qwen3_14b(1), config=CONFIGS / "qwen14b-24gb.toml").with_model_from_the_hub()
    runs |= {"submit.max_episodes": 1, "submit.search": False}
    (tasks,) = shared.glob("arc-agi-2-kaggle/*evaluation_challenges.json")
    flags = [
        f"--tasks={tasks}",
        "--out=submission.json",
        "--minutes=30",
        "--json",
        "--checkpoint=base",
    ]
    done = trace_command(NullGpu("l4", count=4), runs, "submit", arguments=flags).checked()

    summary = json.loads(done.stdout)
    assert summary["finished"] and summary["episodes"] == 120 and summary["written_tokens"] > 120
    submitted = json.loads((tmp_path / "submission.json").read_text())
    assert submitted.keys() == json.loads(tasks.read_text()).keys()
    assert done.contexts() == [[0], [1], [2], [3]]
    assert all(rank.of("replay") for rank in done.traces)


def test_an_sft_step_does_the_least_arithmetic_in_few_launches_and_waits_at_its_end(tmp_path):
    runs = one_sample(tmp_path)
    step, _ = our_step(runs)
    (sample,) = runs.samples()
    shutil.rmtree(tmp_path)

    assert step.launches() <= 3200
    # Only the gradient's norm and AdamW follow the first wait, which is for the loss.
    assert step.waits()[0] >= step.launches() - 5
    # Each layer attends once forward and once backward.
    assert len(step.kernels("cudnn_attention")) == 2 * 40

    hidden = QWEN3_14B["hidden_size"]
    inner = QWEN3_14B["intermediate_size"]
    sizes = [(hidden, 40 * 128)] * 2 + [(hidden, 8 * 128)] * 2 + [(hidden, inner)] * 3
    # A frozen matrix is used twice, and a trained one three times.
    per_token = 40 * sum(2 * a * b + 3 * RANK * (a + b) for a, b in sizes)
    # What follows the last target is not computed.
    tokens = len(bytes(sample["trained"]).rstrip(b"\0"))
    head = 2 * hidden * QWEN3_14B["vocab_size"] * sum(sample["trained"])
    assert 1 <= step.flops() / (2 * (tokens * per_token + head)) <= 1.02
