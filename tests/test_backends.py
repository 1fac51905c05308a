"""Models of many architectures, on either back end, against plain transformers and peft."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
from any_model import SHORT, next_gradient, set_up
from coin_flip import weights
from conftest import Command, options
from family_tokenizers import TEMPLATES
from gradients import errors, peft_gradient
from peft import PeftModel
from preloaded import Preloaded
from records import read_lines, write_lines
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow
TRANSFORMERS = options(model={"backend": "transformers"})


@pytest.fixture
def arc(tmp_path):
    return Preloaded(tmp_path)


def set_up_model(arc, architecture):
    set_up(arc.folder, "model")
    return tiny_models.make(architecture, arc.folder / "model")


def with_adapter(model, adapter):
    return PeftModel.from_pretrained(tiny_models.load(model), adapter, is_trainable=True).eval()


@torch.no_grad()
def reference_logprobs(model, ids):
    """The log-probability of each token after the first, from an unbatched forward pass."""
    ids = torch.tensor(ids)
    logits = model(input_ids=ids[None]).logits[0, :-1]
    return logits.log_softmax(1).gather(1, ids[1:, None])[:, 0]


def check_gradient(arc, model, *settings):
    """Runs SFT, compares the next gradient and loss with peft's, and returns the tensor names."""
    arc("sft", "run.toml", *settings)
    ours, _ = next_gradient(arc, "next", *settings)

    reference = with_adapter(model, arc.folder / "run/sft/adapter")
    samples = arc.json("mask", "traces.jsonl", f"--model={model}")
    expected = peft_gradient(reference, samples)
    assert ours.keys() == expected.keys()
    assert errors(ours, expected)[0] < 1e-4

    trained_logprobs = [
        reference_logprobs(reference, each["input_ids"])[torch.tensor(each["trained"][1:]) > 0]
        for each in samples
    ]
    loss = read_lines(arc.folder / "next/sft/metrics.jsonl")[-1]["loss"]
    assert loss == pytest.approx(-torch.cat(trained_logprobs).mean().item(), rel=1e-5)
    return list(ours)


def check_sampled(reference, episodes):
    """Compares the sampler's log-probabilities with those of the reference model."""
    unsampled_lengths = {
        len(each["input_ids"]) - len(each["sampler_logprobs"]) for each in episodes
    }
    assert len(unsampled_lengths) > 1

    for episode in episodes:
        logprobs = reference_logprobs(reference, episode["input_ids"])
        expected = torch.cat(
            [logprobs[start - 1 : end - 1] for start, end in episode["trained_spans"]]
        )
        assert episode["sampler_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def check_exports(arc, model, adapter, *settings):
    """Checks that the exported adapter and the merged model compute what `adapter` does."""
    ids = list(range(40, 140))
    expected = reference_logprobs(with_adapter(model, arc.folder / adapter), ids)
    base = reference_logprobs(tiny_models.load(model), ids)
    assert (expected - base).abs().max() > 0.1

    arc("export", "run.toml", "--out=adapter", *settings)
    arc("export", "run.toml", "--out=merged", "--merge", *settings)

    exported = reference_logprobs(with_adapter(model, arc.folder / "adapter"), ids)
    assert torch.equal(exported, expected)
    merged = reference_logprobs(tiny_models.load(arc.folder / "merged"), ids)
    assert torch.allclose(merged, expected, atol=1e-3)


@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
def test_every_stage_matches_transformers_and_peft(arc, architecture):
    model = set_up_model(arc, architecture)
    names = check_gradient(arc, model)

    # Servers find an adapter's layers by the names in the base checkpoint.
    stored = load_file(model / "model.safetensors")
    layers = [name[len("base_model.model.") :].split(".lora")[0] for name in names]

    assert all(layer + ".weight" in stored for layer in layers)

    # Harmony's prompts open with a system message of its own.
    short = options(episode={"max_tokens": 330}) if architecture == "gpt_oss" else SHORT
    log = arc("rl", "run.toml", *short).stderr
    is_native = architecture in ("qwen2", "llama")
    assert f"the back end is {'native' if is_native else 'transformers'}, as " in log
    for step in read_lines(arc.folder / "run/rl/metrics.jsonl"):
        assert step["grad_norm"] > 0
        assert step["sampler_gap"] < 1e-4

    arc("eval", "run.toml", "--checkpoint=rl", *short)
    episodes = read_lines(arc.folder / "run/eval/rl/episodes.jsonl")
    check_sampled(with_adapter(model, arc.folder / "run/rl/adapter"), episodes)
    check_exports(arc, model, "run/rl/adapter")


def test_long_unequal_prompts_are_prefilled_in_chunks_and_wait_for_a_full_cache(arc):
    model = set_up_model(arc, "qwen3_5")
    write_lines(arc.folder / "test.jsonl", [{"prompt": "7" * n} for n in (20, 700, 730)])
    # One attention layer, with a head of 32 keys and as many values, in fp32.
    four_rows_gb = 4 * 1536 * 64 * 4 / 2**30
    settings = options(episode={"max_tokens": 780}, sampler={"memory_gb": four_rows_gb})

    arc("eval", "run.toml", "--checkpoint=base", *settings)

    check_sampled(tiny_models.load(model), read_lines(arc.folder / "run/eval/base/episodes.jsonl"))

    stats = json.loads((arc.folder / "run/eval/base/sampler.json").read_text())
    assert 2 <= stats["peak_episodes"] < 6


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_experts_can_be_lora_targets_with_offloaded_activations(arc, architecture):
    model = set_up_model(arc, architecture)
    settings = options(lora={"targets": ["experts", "o_proj"]}, trainer={"offload": True})
    names = check_gradient(arc, model, *settings)

    assert sum(".experts." in name for name in names) == 8
    assert len(names) == 12
    check_exports(arc, model, "run/sft/adapter", *settings)


@pytest.mark.parametrize("targets", [[], ["v_proj", "q_proj", "mlp.up_proj"]])
def test_both_back_ends_give_one_gradient_and_resume_each_other(arc, tiny, targets):
    set_up(arc.folder, tiny)
    settings = options(lora={"targets": targets})

    assert len(check_gradient(arc, tiny, *settings)) == 2 * 2 * (len(targets) or 7)

    native, _ = next_gradient(arc, "native", *settings)
    theirs, log = next_gradient(arc, "theirs", *settings, *TRANSFORMERS)
    assert "the back end is transformers" in log
    assert errors(theirs, native)[0] < 1e-4

    # Each step after the first depends on the optimiser state that the previous back end saved.
    def weights_after(name, *backends):
        shutil.copytree(arc.folder / "run", arc.folder / name)
        for step, backend in enumerate(backends, 2):
            changes = options(run={"dir": name}, sft={"steps": step}, optimizer={"epsilon": 1e-4})
            arc("sft", "run.toml", *settings, *changes, *backend)
        return weights(arc.folder / name / "sft")

    assert torch.allclose(
        weights_after("mixed", TRANSFORMERS, []), weights_after("same", [], []), atol=2e-5
    )
    if targets:
        arc("eval", "run.toml", "--checkpoint=sft", *settings, *SHORT)
        episodes = read_lines(arc.folder / "run/eval/sft/episodes.jsonl")
        check_sampled(with_adapter(tiny, arc.folder / "run/sft/adapter"), episodes)
        check_exports(arc, tiny, "run/sft/adapter", *settings)

        log = arc("eval", "run.toml", "--checkpoint=sft", *SHORT).stderr
        assert "as for run/sft/adapter" in log
        other = "--set=lora.targets=k_proj"
        assert "`lora.targets`" in arc.refusal("eval", "run.toml", "--checkpoint=sft", other)


def test_what_a_back_end_cannot_do_is_refused_by_name(arc, tiny):
    model = set_up_model(arc, "qwen3_moe")

    for settings, expected in [
        (["model.backend=native"], "the architecture `qwen3_moe` is not supported"),
        (["model.quantization=nf4"], "`model.quantization` needs the native back end"),
        (["model.yarn.factor=2"], "`model.yarn` needs the native back end"),
        (["lora.targets=qproj"], "names `qproj`, which the model does not have"),
        (["lora.targets=experts", f"model.name={tiny}"], "names `experts`"),
        (["model.shard=true", "rl.start_from=base"], "needs the whole model on each rank"),
    ]:
        assert expected in arc.refusal("rl", "run.toml", *(f"--set={each}" for each in settings))

    tensors = load_file(model / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, model / "model.safetensors")
    assert "model.norm.weight is missing" in arc.refusal("sft", "run.toml")

    config = json.loads((model / "config.json").read_text())
    for change, expected in [
        ({"model_type": "next_year"}, "next_year"),
        ({"model_type": "t5"}, "has an encoder"),
        ({"quantization_config": {"quant_method": "awq"}}, "`awq`"),
    ]:
        (model / "config.json").write_text(json.dumps(config | change))
        assert expected in arc.refusal("plan", "run.toml")


def test_a_missing_transformers_extra_is_named_in_the_error(tmp_path):
    arc = Command(tmp_path)
    set_up_model(arc, "qwen3_moe")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['transformers'] = None")

    text = arc("plan", "run.toml", status=2, env={"PYTHONPATH": str(tmp_path)}).stderr

    assert "`transformers` is not installed" in text
    assert "arc-train[transformers]" in text


def test_a_model_that_post_processes_its_logits_is_refused_and_slow_paths_are_named(tmp_path):
    from arc_train.backbone import Backbone, logits
    from arc_train.errors import BadInput

    backbone = Backbone()
    backbone.load(str(tiny_models.make("gpt_oss", tmp_path)), "float32", "cpu", sharded=False)

    assert "not fused" in backbone.slow_paths()[-1]

    def suppress_a_token(_, __, output):
        output.logits[..., 7] = -1e4

    backbone.parts.whole.register_forward_hook(suppress_a_token)
    with pytest.raises(BadInput, match="does more to its logits"):
        logits.measure(backbone.parts)


def test_the_27b_config_plans_from_the_models_config_alone(arc, shared, qwen3):
    (model := arc.folder / "model").mkdir()
    shutil.copy(shared / "qwen3.5/config-27B.json", model / "config.json")
    shutil.copy(qwen3 / "tokenizer.json", model)
    shutil.copy(TEMPLATES / "qwen3_5_think.jinja", model / "chat_template.jinja")
    settings = [
        "--gpu=79",
        "--gpus=8",
        "--set=model.name=model",
        f"--set=servers.command={sys.executable}",
    ]
    settings += [
        f"--set={stage}.tasks={{generate={{count=2,seed={seed}}}}}"
        for seed, stage in enumerate(["distill", "rl", "eval"])
    ]
    command = ["plan", Path(__file__).parents[1] / "configs/qwen27b.toml", *settings]

    (plan,) = arc.json(*command)

    assert plan["backend"] == "transformers"
    assert plan["chat_format"] == "qwen3.5"

    # 64 MLPs, 48 recurrent layers, 16 gated attention layers, the embedding and the output layer.
    hidden = 5120
    keys = 16 * 128
    values = 48 * 128
    widths = 64 * 3 * 17408 + 48 * (2 * keys + 3 * values + 96) + 16 * (3 * 24 + 2 * 4) * 256
    assert 0 < plan["parameters"] - hidden * (widths + 2 * 248_320) < 3e6

    peaks = {peak["work"]: peak for peak in plan["peaks"]}
    assert [peaks[work]["shards"] for work in ("sft", "rl", "sampling")] == [
        8,
        plan["gpus"]["rl"],
        1,
    ]
    assert plan["gpus"]["rl"] + plan["gpus"]["servers"] == 8
    assert all(peak["advice"] is None for peak in peaks.values())
    assert peaks["sft"]["parts"]["weights"] < 0.4 * plan["weights_bytes"]

    shorter = arc(*command, *options(episode={"max_tokens": 8192})).stdout
    assert "the architecture `qwen3_5`" in shorter
    assert "FSDP2" not in shorter
