"""The work of the sampler's steps at Qwen3-14B's widths, counted on a null H100."""

import json
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from command import Runs
from null_runs import trace_command
from nullgpu import NullGpu
from nullgpu.traces import DRAW
from sampling import BARE, results
from workloads import GIB, write_description, write_empty_adapter, write_empty_model

pytestmark = pytest.mark.slow
# No turn stops before its limit.
H100 = NullGpu(stop_token=258, turn_tokens=10**9)
COUNTING_H100 = replace(H100, counts_traffic=True)
# The bytes of a step of one token, and of a prefill of 279, with two layers. A test in
# model/tests/model/sampling_footprint.rs compares `Footprint::sampling_traffic` with these counts.
RECORDED = json.loads(Path(__file__).with_name("sampling_traffic.json").read_text())


def evaluate(gpu, folder, layers, settings):
    """Evaluates an adapter of rank 32. Returns a trace for each step, and the sampler's statistics.

    The first step is left out, because it includes loading the model.
    """
    model = write_empty_model(
        write_description(folder / "description"), folder / "model", num_hidden_layers=layers
    )
    adapter = write_empty_adapter(model, folder / "adapter", rank=32)
    runs = Runs(folder, {"model.name": model}).with_model_from_the_hub() | BARE | settings
    runs |= {"eval.temperature": 1, "episode.answer_tokens": 4, "sampler.deterministic": True}

    done = trace_command(gpu, runs, "eval", arguments=[f"--checkpoint={adapter}"]).checked()
    _, stats = results(done.run)
    return done.traces[0].split_after(DRAW)[1 - stats["steps"] :], stats


def replays(steps):
    """The steps that replay a graph, and run nothing of the layers beside it."""
    return [step for step in steps if step.of("replay") and not step.kernels("_attend_pages")]


def test_a_bf16_step_replays_at_most_650_nodes_and_draws_in_one_kernel(tmp_path):
    steps, _ = evaluate(H100, tmp_path, 40, {"episode.max_tokens": 104, "eval.samples": 1})
    step = replays(steps)[-1]

    (replay,) = step.of("replay")
    print(f"{replay['nodes']} nodes")
    assert replay["nodes"] <= 650
    assert step.kernels("_draw_tokens")
    *_, logits, _ = step.of("product", "kernel")
    assert logits["event"] == "product"


def test_an_nf4_step_of_64_episodes_moves_at_most_12_gib(tmp_path):
    settings = {"model.quantization": "nf4", "episode.max_tokens": 104}
    settings |= {"eval.samples": 64, "sampler.max_episodes": 64}
    steps, _ = evaluate(COUNTING_H100, tmp_path, 40, settings)
    step = replays(steps)[-1]

    # The step draws an id and a log-probability for each episode.
    (download,) = [copy for copy in step.of("copy") if copy["direction"] == "download"]
    assert download["bytes"] == 64 * 8
    # The blocks have 13.2 billion weights of half a byte, and the output layer takes 1.4 GiB.
    print(f"{step.traffic_bytes() / GIB:.2f} GiB")
    assert 7.5 * GIB < step.traffic_bytes() <= 12 * GIB


@pytest.mark.parametrize(
    "case", RECORDED, ids=lambda case: "{quantization}-{kernels}".format(**case)
)
def test_the_recorded_traffic_is_what_the_null_gpu_counts(tmp_path, case):
    # Two episodes in turn, whose prompts are too long for the decoding kernels and share no page.
    grids = {f"t{colour}": [[colour] * 8] * 8 for colour in (1, 2)}
    tasks = {
        name: {"train": [{"input": grid, "output": grid}], "test": [{"input": grid}]}
        for name, grid in grids.items()
    }
    (tmp_path / "tasks.json").write_text(json.dumps(tasks))
    settings = {"eval.tasks": tmp_path / "tasks.json", "eval.samples": 1, "sampler.max_episodes": 1}
    settings |= {"model.quantization": case["quantization"], "model.kernels": case["kernels"]}

    steps, stats = evaluate(COUNTING_H100, tmp_path, 2, settings | {"episode.max_tokens": 310})

    traffic = [step.traffic_bytes() for step in steps]
    assert stats["prefilled_tokens"] == 2 * 279
    assert statistics.median(traffic) == pytest.approx(case["decoding_bytes"], rel=1e-3)
    if "prefill_bytes" in case:
        assert max(traffic) == pytest.approx(case["prefill_bytes"], rel=1e-3)
