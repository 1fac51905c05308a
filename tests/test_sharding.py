"""Ranks that share the frozen weights through FSDP2, under torchrun."""

import re

import pytest
import tiny_models
from any_model import SHORT, next_gradient, set_up
from conftest import Command, options
from gradients import errors
from preloaded import Preloaded
from records import read_lines
from sampling_server import SamplingServer

pytestmark = pytest.mark.slow
SHARDED = options(model={"shard": True}, devices={"cpu_ranks": 2})
# Rank 1 runs out of memory once, between two blocks of a backward pass.
FAULT = """
import os
if os.environ.get("RANK") == "1":
    import torch
    backward, failures = torch.autograd.backward, [torch.OutOfMemoryError("out of memory")]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    def faulty(states, *rest):
        node = states.grad_fn
        for _ in range(25):
            node = next(each for each, _ in node.next_functions if each)
        node.register_prehook(fail_once)
        backward(states, *rest)

    torch.autograd.backward = faulty
"""


class WithFault(Command):
    """Runs the command with `FAULT` injected into each Python process."""

    def run(self, line, env):
        (self.folder / "sitecustomize.py").write_text(FAULT)
        return super().run(line, env | {"PYTHONPATH": str(self.folder)})


def test_two_ranks_each_hold_half_the_weights_and_match_one_rank_after_an_oom_retry(tmp_path):
    one_process = Preloaded(tmp_path)
    targets = options(lora={"targets": ["experts", "in_proj_z", "q_proj"]})
    set_up(tmp_path, tiny_models.make("qwen3_5_moe", tmp_path / "model"))
    one_process("sft", "run.toml", *targets)
    expected, _ = next_gradient(one_process, "one", *targets)
    sharded, log = next_gradient(WithFault(tmp_path), "two", *targets, *SHARDED)

    assert errors(sharded, expected)[0] < 1e-5
    assert "ran out of memory, and was taken again" in log

    model = tiny_models.load(tmp_path / "model")
    head_size = model.lm_head.weight.numel()
    decoder_size = model.get_decoder().num_parameters()
    shares = [int(share) for share in re.findall(r"this rank holds (\d+)%", log)]

    assert shares == pytest.approx(
        [100 * (head_size + decoder_size / 2) / (head_size + decoder_size)] * 2, abs=1
    )


def test_a_rank_without_a_sample_makes_dummy_passes(arc, tiny):
    set_up(arc.folder, tiny)
    traces = arc.folder / "traces.jsonl"
    traces.write_text(traces.read_text().splitlines()[0])

    arc("sft", "run.toml")
    ours, log = next_gradient(arc, "two", *SHARDED)
    assert errors(ours, next_gradient(arc, "one")[0])[0] < 1e-4
    assert "FSDP2" in log


def test_sharded_rl_samples_through_a_server_and_scores_a_reference(arc, tiny):
    set_up(arc.folder, tiny)
    arc("sft", "run.toml")
    with SamplingServer(tiny) as server:
        servers = {"api": "vllm", "urls": server.url, "staleness": 0}
        settings = options(servers=servers, rl={"kl": 0.1, "groups": 1, "warmup": 0})
        assert "FSDP2" in arc("rl", "run.toml", *settings, *SHARDED, *SHORT).stderr

    steps = read_lines(arc.folder / "run/rl/metrics.jsonl")
    assert all(step["grad_norm"] > 0 and step["sampler_gap"] < 1e-4 for step in steps)
    assert steps[0]["kl"] < 1e-8 < steps[1]["kl"]
