"""The CUDA path's results on a null GPU with data: tiny models in bf16, against peft in fp32."""

import sys
from dataclasses import replace

import pytest
import torch
from command import STAND_IN_REWARD, Runs
from gradients import (
    REVEALING,
    errors,
    first_step,
    gradient_at,
    peft_gradient,
    peft_model,
    revealed_gradient,
)
from null_runs import trace_command, trace_line
from nullgpu import NullGpu
from records import flip_task, read_lines, write_lines
from sampling import BARE, logprob_error, results
from tiny_model import make_relative
from transformers import AutoModelForCausalLM
from workloads import TINY, metrics, write_description, write_random_model, write_traces

pytestmark = pytest.mark.slow
H100 = NullGpu(with_data=True)
# bf16 has 8 bits, and a gradient passes through some tens of roundings.
BF16_GRADIENT = 3e-2
BF16_LOGPROB = 1e-2
SHORT_EPISODES = BARE | {"episode.max_tokens": 110, "episode.answer_tokens": 4}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_random_model(write_description(folder / "description"), folder / "model", **TINY)
    traces = write_traces(folder / "short.jsonl", [103, 118])
    # With an alpha that is no multiple of the rank, a scale that is left out or rounded shows.
    lora = {"lora.rank": 8, "lora.alpha": 20}
    settings = {"model.name": folder / "model", "sft.data": traces, "model.dtype": "bf16"}
    return Runs(folder, settings | lora)


@pytest.fixture(scope="module")
def start(runs):
    """A run after one step on the CPU."""
    return first_step(runs | {"model.dtype": "fp32"})


def on_gpu(runs, count=1):
    return replace(runs, environment=replace(H100, count=count).environment())


def test_sft_gives_pefts_gradient_through_cudnn_and_a_shared_prompt(runs, start):
    lengths = [1701, 2331]
    runs |= {"sft.data": write_traces(runs.scratch / "long.jsonl", lengths, share_prompt=True)}
    runs |= REVEALING | {"sft.start_from": start / "sft/adapter", "sft.steps": 1, "sft.warmup": 0}
    done = trace_command(H100, runs, "sft").checked()
    expected = peft_gradient(peft_model(runs, start), runs.samples())
    assert errors(revealed_gradient(done.run), expected)[0] < BF16_GRADIENT
    trained = done.traces[0].after_trials()
    assert trained.kernels("cudnn_attention") and trained.kernels("flash_bwd")


def logprobs_of(model, episode):
    ids = torch.tensor(episode["input_ids"])
    places = torch.cat([torch.arange(*span) for span in episode["trained_spans"]])
    logprobs = model(ids[None]).logits[0, places - 1].log_softmax(1)
    return logprobs.gather(1, ids[places, None])


@pytest.mark.parametrize("has_teacher", [False, True])
def test_rl_gives_the_policy_gradient_of_peft(runs, start, has_teacher):
    if has_teacher:
        teacher_folder = make_relative(runs.scratch / "teacher", runs.scratch / "model")
        teacher = AutoModelForCausalLM.from_pretrained(teacher_folder, dtype=torch.bfloat16).float()
        # Two random models would give nearly the same probabilities, and so no advantage.
        teacher.lm_head.weight.data *= 16
        teacher.save_pretrained(teacher_folder)
        runs |= {"rl.distill.model": teacher_folder}
    write_lines(runs.scratch / "flip.jsonl", [flip_task()])
    runs |= {"rl.tasks": runs.scratch / "flip.jsonl", "eval.overlaps": "allow"}
    runs |= {"rl.start_from": start / "sft/adapter", "rl.steps": 1, "rl.groups": 1}
    runs |= {"rl.group_size": 4, "rl.learning_rate": 1, "rl.warmup": 0}
    done = trace_command(H100, runs | SHORT_EPISODES | STAND_IN_REWARD | REVEALING, "rl").checked()
    assert done.traces[0].of("replay")
    assert metrics(done.run, "rl")[0]["sampler_gap"] < BF16_LOGPROB

    model = peft_model(runs, start)
    episodes = read_lines(done.run / "rl/episodes/step-000001.jsonl")
    gains = []
    for episode in episodes:
        logprobs = logprobs_of(model, episode)
        advantages = episode["advantage"]
        if has_teacher:
            advantages = (logprobs_of(teacher, episode) - logprobs).detach()
        gains.append(advantages * logprobs)
    (-torch.cat(gains).mean()).backward()
    trained = [(name, w.grad) for name, w in model.named_parameters() if w.grad is not None]
    expected = {name.replace(".default", ""): gradient for name, gradient in trained}
    assert errors(revealed_gradient(done.run, "rl"), expected)[0] < BF16_GRADIENT


def test_evaluation_samples_with_pefts_logprobs_and_its_adapter(runs, start):
    runs |= SHORT_EPISODES | {"eval.samples": 3, "eval.temperature": 1}
    adapter = start / "sft/adapter"
    episodes, stats = results(on_gpu(runs).run("eval", arguments=[f"--checkpoint={adapter}"]))
    error = logprob_error(runs.settings["model.name"], adapter, episodes)
    assert stats["replayed_steps"] > 0 and error < BF16_LOGPROB
    assert logprob_error(runs.settings["model.name"], None, episodes) > 2 * error


def test_nf4_and_the_fp8_cache_sample_with_the_logprobs_of_their_twins_on_a_cpu(runs, start):
    runs |= BARE | {"model.dtype": "fp32", "model.quantization": "nf4", "eval.samples": 1}
    runs |= {"episode.max_tokens": 102, "episode.answer_tokens": 4, "eval.temperature": 0}
    runs |= {"model.allow_different": ["quantization"]}
    fp8_runs = runs | {"sampler.cache_dtype": "fp8"}

    def logprobs(runs):
        (episode,), _ = results(runs.run("eval", arguments=[f"--checkpoint={start}/sft/adapter"]))
        return torch.tensor(episode["sampler_logprobs"])

    plain = logprobs(fp8_runs)
    assert (logprobs(on_gpu(fp8_runs)) - plain).abs().max() < 2e-5
    # The rounding of the cache shows, but is small.
    assert 1e-4 < (logprobs(runs) - plain).abs().max() < 2e-2


def test_fsdp2_on_two_gpus_gives_pefts_gradient(runs, start):
    sharded = on_gpu(runs | {"model.shard": True, "devices.sft": [1, 0]}, count=2)
    expected = peft_gradient(peft_model(runs, start), runs.samples())
    assert errors(gradient_at(sharded, start / "sft/adapter"), expected)[0] < BF16_GRADIENT


FAULTS = {
    # As a graph does that has missed a kernel's launch.
    "a replay differs from the eager step": """
sound = with_data.Graph.replay
def replay(self):
    self.steps[:] = [step for step in self.steps if "merge_parts" not in str(step.args[0])]
    sound(self)
with_data.Graph.replay = replay
""",
    "their capture fails: RuntimeError: not now": """
def refuse(): raise RuntimeError("not now")
graphs.capture = refuse
""",
    "their capture fails: RuntimeError: no such operator": """
sound = with_data._without_launching
def refuse(*arguments):
    if torch.cuda.is_current_stream_capturing(): raise RuntimeError("no such operator")
    return sound(*arguments)
with_data._without_launching = refuse
""",
}


@pytest.mark.parametrize("finding", FAULTS)
def test_a_graph_that_fails_or_differs_is_named_and_the_episode_is_still_right(runs, finding):
    runs |= BARE | {"model.dtype": "fp32", "eval.samples": 1, "eval.temperature": 1}
    runs |= {"episode.max_tokens": 102, "episode.answer_tokens": 4}
    program = f"""
import torch
from arc_train import graphs, launcher
from nullgpu import with_data
with_data.install()
{FAULTS[finding]}
exit(launcher.main())
"""
    folder = runs.new_folder()
    line = [sys.executable, "-c", program, "eval", *runs.arguments(folder)]
    done = trace_line(H100, runs, line, folder)
    assert done.status == 0 and "panicked" not in done.stderr, done.stderr
    (warning,) = [each for each in done.stderr.splitlines() if "without CUDA graphs" in each]
    episodes, stats = results(done.run)
    assert finding in warning and stats["replayed_steps"] == 0
    assert logprob_error(runs.settings["model.name"], None, episodes) < 1e-4
