"""Checkpoints and adapters that other tools have made."""

import json
import shutil

import pytest
import torch
from coin_flip import set_up
from conftest import options
from peft import LoraConfig, get_peft_model
from records import read_lines
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture
def model(arc, tiny):
    """A copy of the tiny model, which the config names."""
    set_up(arc.folder, "model")
    return shutil.copytree(tiny, arc.folder / "model")


@pytest.mark.parametrize("init", ["gaussian", "pissa", "olora"])
def test_an_adapter_that_needs_a_changed_base_is_refused_by_name(arc, model, init):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=init)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(arc.folder / "a")
    export = ["export", "run.toml", "--checkpoint=a", "--merge", "--out=out"]

    expected = init

    if init == "gaussian":
        # This initialisation is accepted, but an unknown key in the adapter's config is not.
        arc(*export)
        edit_json(arc.folder / "a/adapter_config.json", next_years_variant={"on": True})
        expected = "next_years_variant"

    assert expected in arc.refusal(*export)


def test_a_stored_head_that_differs_from_a_tied_embedding_is_used(arc, model):
    edit_json(model / "config.json", tie_word_embeddings=True)

    arc("sft", "run.toml", "--set=sft.steps=1")
    reference = AutoModelForCausalLM.from_pretrained(model)
    losses = []
    for sample in arc.json("mask", "traces.jsonl", "--model=model"):
        ids = torch.tensor(sample["input_ids"])
        trained = torch.tensor(sample["trained"]).bool()
        logits = reference(ids[None]).logits[0, :-1]
        token_losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        losses.append(token_losses[trained[1:]])

    (line,) = read_lines(arc.folder / "run/sft/metrics.jsonl")
    assert line["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


def test_a_base_whose_stop_token_is_untrained_is_refused(arc, model):
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"][[token["id"] for token in added]] = 0.01
    save_file(tensors, model / "model.safetensors")

    text = arc.refusal("sft", "run.toml")

    assert f"does not tell <|im_end|> from {len(added) - 1}" in text


def test_qwen3s_yarn_stretches_the_32768_positions_that_it_was_trained_for(arc, model):
    edit_json(model / "config.json", max_position_embeddings=40_960)
    plan = ["plan", "run.toml", *options(model={"yarn.factor": 4}, episode={"max_tokens": 140_000})]

    assert "the model's 131072 positions" in arc.refusal(*plan)
