"""Models whose tokenizer, template or config differs from their family's first release."""

import json
import shutil

import pytest
import torch
from conftest import options
from family_tokenizers import TEMPLATES, write_tokenizer
from records import assistant, call, labels_of, read_lines, tool, trace, user, write_lines
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer


def with_template(folder, family, template):
    write_tokenizer(family, folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def official_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def our_ids(arc, model, messages):
    path = write_lines(arc.folder / "trace.jsonl", [trace(*messages)])
    (sample,) = arc.json("mask", path, "--model", model)
    return sample["input_ids"]


def test_tokens_that_a_user_added_stay_whole(arc):
    model = arc.folder / "model"
    write_tokenizer("qwen3", model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<answer>", "</answer>"])
    tokenizer.save_pretrained(model)
    messages = [user("Q"), assistant("<answer>4</answer>", "Hm.")]

    assert our_ids(arc, model, messages) == tokenizer.apply_chat_template(messages)["input_ids"]


def test_a_model_that_does_not_think_is_trained_without_a_thinking_block(arc):
    model = with_template(arc.folder / "model", "qwen3", official_template("qwen3_instruct_2507"))
    messages = [user("Q"), assistant("Hello.")]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(messages)["input_ids"]

    assert our_ids(arc, model, messages) == expected


@pytest.mark.parametrize("name", ["qwen3_coder", "nemotron_3_nano"])
def test_a_template_that_we_cannot_reproduce_is_refused(arc, name):
    model = with_template(arc.folder / "model", "qwen3", official_template(name))
    path = write_lines(arc.folder / "trace.jsonl", [trace(user("Q"), assistant("A"))])

    assert "model.chat_format" in arc.refusal("mask", path, "--model", model)


def test_a_harmony_template_that_does_not_quote_results_is_followed(arc):
    template = official_template("gptoss").replace("message.content|tojson", "message.content")
    model = with_template(arc.folder / "model", "harmony", template)
    ids = our_ids(arc, model, [user("Q"), assistant(calls=[call("1")]), tool("ok"), assistant("A")])
    text = Tokenizer.from_file(str(model / "tokenizer.json")).decode(ids, False)

    assert "<|message|>ok<|end|>" in text


def test_rope_parameters_override_a_top_level_rope_theta(arc, tiny):
    model = shutil.copytree(tiny, arc.folder / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 3.0}))
    path = write_lines(arc.folder / "trace.jsonl", [trace(user("Which one?"), assistant("This."))])

    (sample,) = arc.json("mask", path, "--model", model)
    labels = torch.tensor([labels_of(sample)])
    reference = AutoModelForCausalLM.from_pretrained(model)
    expected = reference(torch.tensor([sample["input_ids"]]), labels=labels).loss.item()

    (arc.folder / "run.toml").write_text('run.dir = "run"\nmodel.name = "model"')
    settings = options(model={"dtype": "fp32"}, sft={"data": "trace.jsonl", "steps": 1})
    arc("sft", "run.toml", *settings)
    (line,) = read_lines(arc.folder / "run/sft/metrics.jsonl")

    assert line["loss"] == pytest.approx(expected, rel=1e-4)
