"""The built-in sampler through the command: its Triton kernels and its truncation."""

from dataclasses import replace

import pytest
import torch
import transformers
from command import Runs
from conftest import options
from gradients import first_step
from nullgpu import NullGpu
from safetensors.torch import load_file, save_file
from sampling import BARE, crowded, logprob_error, reference_logits, results
from workloads import write_description, write_random_model, write_traces

pytestmark = pytest.mark.slow
# No width is a power of two.
ODD_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "vocab_size": 288,
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 24,
    "tie_word_embeddings": True,
}


def runs_of(folder, sizes, embedding_scale=1):
    """Writes a random model of these sizes, and returns the `Runs` that use it."""
    write_random_model(write_description(folder / "description"), folder / "model", **sizes)
    path = folder / "model/model-embed_tokens-weight.safetensors"
    scaled = {name: weight * embedding_scale for name, weight in load_file(path).items()}
    save_file(scaled, path, metadata={"format": "pt"})
    return Runs(folder, {"model.name": folder / "model", "model.dtype": "fp32"})


@pytest.fixture(scope="module")
def odd_runs(tmp_path_factory):
    return runs_of(tmp_path_factory.mktemp("odd"), ODD_SIZES)


@pytest.mark.parametrize("kernels", ["plain", "triton"])
def test_logprobs_match_peft_with_evictions_drafts_and_a_change_of_adapter(tmp_path, kernels):
    # Triton's interpreter takes a minute for each layer. The tests of CUDA graphs use two layers.
    one_layer = {
        "num_hidden_layers": 1,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 96,
    }
    # A tied embedding that outweighs the layers makes each token its own likeliest successor. So
    # the model repeats itself on any CPU, and drafts are accepted.
    runs = runs_of(
        tmp_path, ODD_SIZES | (one_layer if kernels == "triton" else {}), embedding_scale=4
    )
    traces = write_traces(runs.scratch / "traces.jsonl", [103])
    run = first_step(runs | {"sft.data": traces})
    model = runs.settings["model.name"]

    # CUDA graphs need a GPU, so the Triton case runs on the null GPU.
    machine = NullGpu(with_data=True).environment() if kernels == "triton" else {}
    evaluation = replace(crowded(runs) | {"model.kernels": kernels}, environment=machine)
    evaluation.run("eval", run.parent)

    adapters = {"base": None, "sft": run / "sft/adapter"}
    for name, other in [("base", "sft"), ("sft", "base")]:
        episodes, stats = results(run, name)
        error = logprob_error(model, adapters[name], episodes)
        print(f"the sampler differs by {error:.1e} after {stats}")
        assert error < 1e-4
        assert logprob_error(model, adapters[other], episodes) > 1e-3
        assert stats["evicted_tokens"] > 0
        assert stats["accepted_tokens"] > 0
        assert 512 < stats["prefilled_tokens"] - stats["evicted_tokens"] < 2 * 512
        assert (stats["replayed_steps"] > 0) == (kernels == "triton")


@pytest.mark.parametrize(
    "truncation",
    [{"top_k": 7}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 40, "top_p": 0.8, "min_p": 0.1}],
)
def test_truncation_gives_the_same_distribution_as_transformers(odd_runs, truncation):
    runs = odd_runs | BARE | {f"eval.{key}": value for key, value in truncation.items()}
    runs |= {"episode.max_tokens": 130, "episode.answer_tokens": 20, "eval.temperature": 0.2}
    episodes, _ = results((runs | {"eval.samples": 8}).run("eval"))
    episode = max(episodes, key=lambda each: len(each["input_ids"]))
    ids, logits = reference_logits(odd_runs.settings["model.name"], None, episode)

    warpers = {
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    untruncated = logits / 0.2
    truncated = untruncated
    for key, value in truncation.items():
        truncated = warpers[key](value)(None, truncated)

    def count_agreeing(logits):
        expected = logits.log_softmax(1).gather(1, ids[:, None])[:, 0]
        return ((torch.tensor(episode["sampler_logprobs"]) - expected).abs() < 1e-4).sum()

    # Rounding may move one token across the cut-off.
    assert count_agreeing(truncated) >= len(ids) - 1 > 20
    assert count_agreeing(untruncated) == 0


def test_changing_the_truncation_plays_new_episodes(after_sft):
    def episodes_after(**settings):
        after_sft("eval", "--checkpoint=sft", *options(eval={"samples": 1, **settings}))
        return len((after_sft.folder / "run/eval/sft/episodes.jsonl").read_text().splitlines())

    assert [episodes_after(), episodes_after(top_p=0.9), episodes_after(top_p=1)] == [2, 4, 4]


def test_settings_that_a_command_would_ignore_are_named(after_sft):
    def warnings(*command, **sections):
        few = options(eval={"samples": 1}, rl={"steps": 1, "groups": 1})
        text = after_sft(*command, "run.toml", *few, *options(**sections)).stderr
        return [line for line in text.splitlines() if "ignoring" in line]

    assert warnings("eval") == warnings("rl") == []

    (unused,) = warnings(
        "eval", eval={"samples": 2}, servers={"api": "vllm", "urls": "http://127.0.0.1:1"}
    )

    assert "`servers.urls`" in unused
    assert "`eval.sampler`" in unused

    (unused,) = warnings("eval", eval={"temperature": 0, "top_k": 5, "min_p": 0.1})
    assert "`eval.top_k`, `eval.min_p`: `eval.temperature` is 0" in unused

    (unused,) = warnings("rl", servers={"staleness": 2})
    assert "`servers.staleness`" in unused
    assert "has no servers" in after_sft.refusal("eval", "run.toml", "--set=eval.sampler=servers")
