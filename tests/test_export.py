"""What `export` writes, as transformers and peft read it."""

import base64
import json
import re
import shutil
import tomllib
from functools import partial

import coin_flip
import pytest
import torch
from conftest import options
from http_server import JsonServer
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, PeftModel
from records import assistant, call, read_lines, tool, trace, user, write_lines
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

IDS = torch.arange(40, 140)[None]


def with_adapter(base, folder, **config):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, **config), folder)


def test_an_adapter_and_a_merged_model_give_the_logits_of_the_runs_adapter(arc, trained, tiny):
    expected = with_adapter(tiny, trained.folder / "run/rl/adapter")(IDS).logits

    trained("export", "run.toml", "--out", arc.folder / "adapter")
    trained("export", "run.toml", "--out", arc.folder / "merged", "--merge")

    adapter = AutoPeftModelForCausalLM.from_pretrained(arc.folder / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(arc.folder / "merged")
    assert torch.equal(adapter(IDS).logits, expected)
    assert torch.allclose(merged(IDS).logits, expected, atol=1e-3)

    # Given a prompt from its own chat template, the merged model writes a turn and stops.
    tokenizer = AutoTokenizer.from_pretrained(arc.folder / "merged")
    prompt = read_lines(trained.folder / "traces.jsonl")[0]["messages"][:1]
    inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    turn = tokenizer.decode(merged.generate(inputs["input_ids"], max_new_tokens=99)[0])
    assert turn.endswith('{"code": "6*7"}}\n</tool_call><|im_end|>')


def test_a_merged_model_carries_the_yarn_and_the_nf4_that_it_was_trained_with(after_sft, tiny):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    arc = after_sft
    shutil.rmtree(arc.folder / "run")
    settings = options(model={"quantization": "nf4", "yarn.factor": 8}, sft={"steps": 20})

    arc("sft", "run.toml", *settings)
    arc("export", "run.toml", "--out", "merged", "--merge")

    rope = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}
    expected = with_adapter(
        tiny, arc.folder / "run/sft/adapter", rope_parameters={**rope, "rope_theta": 1e4}
    )
    for name, weight in expected.named_parameters():
        if "base_layer" in name:
            quantized = quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
            weight.data = dequantize_4bit(*quantized)
    merged = AutoModelForCausalLM.from_pretrained(arc.folder / "merged")
    assert torch.allclose(merged(IDS).logits, expected(IDS).logits, atol=1e-3)

    # `plan` reads the YaRN factor from the merged model's config.
    longest = options(model={"name": "merged"}, episode={"max_tokens": 32768})
    assert arc.json("plan", "run.toml", *longest)[0]["episode_tokens"] == 32768


@pytest.mark.parametrize("arguments_as", [dict, partial(json.dumps, ensure_ascii=False)])
def test_the_chat_template_gives_the_ids_that_are_trained(
    after_sft, qwen3_tokenizer, qwen3, arguments_as
):
    arc = after_sft

    arc("export", "run.toml", "--out", "out")

    template = (arc.folder / "out/chat_template.jinja").read_text()
    system = {"role": "system", "content": "Größe <b>"}
    tools = [{"type": "function", "function": {"name": "python", "description": "Läuft <b>"}}]
    turns = [
        *(user("Q"), assistant("So.", "\nA\n", [call("'é'\n1"), call("2")]), tool("1"), tool("")),
        *(assistant("", "", [call("3")]), tool("3\n"), assistant("\nDone", "B")),
        *(user("More"), assistant("<think>\nC\n</think>\n\nNo")),
    ]
    traces = [trace(*turns), trace(system, *turns), trace(*turns, tools=tools)]
    traces.append(trace(system, *turns, tools=tools))
    write_lines(arc.folder / "t.jsonl", traces)
    for function in (each["function"] for turn in turns for each in turn.get("tool_calls", [])):
        function["arguments"] = arguments_as(function["arguments"])
    for each, ours in zip(traces, arc.json("mask", "t.jsonl", "--model", qwen3), strict=True):
        theirs = qwen3_tokenizer.apply_chat_template(
            each["messages"], tools=each.get("tools"), chat_template=template
        )
        assert theirs["input_ids"] == ours["input_ids"]


def test_an_export_replaces_only_an_export(after_sft):
    arc = after_sft

    arc("export", "run.toml", "--out", "out")
    arc("export", "run.toml", "--out", "out", "--merge")

    assert not (arc.folder / "out/adapter_config.json").exists()

    (arc.folder / "out/notes.txt").write_text("mine")
    for out in ("out", "run.toml"):
        assert "something other than an export" in arc.refusal("export", "run.toml", "--out", out)

    assert "among the files to read" in arc.refusal("export", "run.toml", "--out=run/sft/adapter")


def test_the_model_card_has_the_recipe_and_the_scores_of_exactly_those_weights(after_sft):
    arc = after_sft

    arc("rl", *options(rl={"steps": 1}))
    settings = options(eval={"samples": 4})
    results = arc.json("eval", "--checkpoint=base", "--checkpoint=rl", *settings)

    def export_card():
        arc("export", "run.toml", "--out=out")
        return ModelCard.load(arc.folder / "out/README.md")

    first = export_card()
    assert first.data.library_name == "peft"

    rows = [line.split(" | ") for line in first.text.splitlines() if "tasks.jsonl` |" in line]
    assert [row[1] for row in rows] == ["base", "this"]

    expected = [each["pass_at_1"] for each in results]
    assert [float(row[-1].split()[0]) for row in rows] == pytest.approx(expected, abs=6e-4)

    arc("rl", *options(rl={"steps": 3, "learning_rate": 2e-4}))
    text = export_card().text
    assert "have not been evaluated" in text

    parts = re.findall(r"`(\w+)`, steps (\d+) to (\d+):\n\n```toml\n(.*?)```", text, re.S)
    found = [
        (stage, int(first_step), int(last_step), tomllib.loads(config)[stage]["learning_rate"])
        for stage, first_step, last_step, config in parts
    ]
    assert found == [("sft", 1, 150, 3e-3), ("rl", 1, 1, 5e-4), ("rl", 2, 3, 2e-4)]


class Hub(JsonServer):
    """A mock hub that takes uploads inline in the commit. Its repository starts with `files`."""

    def __init__(self, is_private=True, files=()):
        super().__init__()
        self.is_private = is_private
        self.files = files

    def environment(self, arc):
        env = {"HF_ENDPOINT": self.url, "HF_TOKEN": "t", "HF_HUB_DISABLE_XET": "1"}
        return env | {"HF_HOME": str(arc.folder / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}

    def answer(self, path, body):
        if path == "/api/repos/create":
            is_allowed = body["organization"] == "me"
            return (200, {"url": f"{self.url}/me/model"}) if is_allowed else (403, {"error": "no"})
        if "/preupload/" in path:
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [inline | {"path": file["path"]} for file in body["files"]]}
        if "/commit/" in path:
            return 200, {"commitUrl": f"{self.url}/me/model/commit/{'a' * 40}", "commitOid": "a"}
        if "/other/" in path:
            return 404, {"error": "no"}
        if "/tree/" in path:
            return 200, [
                {"type": "file", "path": name, "size": 1, "oid": "a"} for name in self.files
            ]
        return 200, {"id": "me/model", "private": self.is_private}


def test_an_export_is_pushed_only_when_asked_and_as_a_private_model(after_sft):
    export = ["export", "run.toml", "--out=out"]

    with Hub() as hub:
        env = hub.environment(after_sft)
        after_sft(*export, env=env)
        assert hub.requests == []
        assert after_sft(*export, "--push=me/model", env=env).stdout == f"{hub.url}/me/model\n"
        refused = after_sft(*export, "--push=other/model", env=env, status=1).stderr

    assert "cannot push to `other/model`" in refused
    assert "the export is in out" in refused

    created = hub.bodies("/repos/create")[0]
    assert created.get("private") or created["visibility"] == "private"

    files = [line["value"] for line in hub.bodies("/commit/main")[0] if line["key"] == "file"]
    sent = {file["path"]: base64.b64decode(file["content"]) for file in files}
    assert sent == {path.name: path.read_bytes() for path in (after_sft.folder / "out").iterdir()}


def test_a_push_needs_the_public_flag_to_publish_and_leaves_other_files_alone(after_sft):
    push = ["export", "run.toml", "--out=out", "--push=me/model"]

    with Hub(is_private=False, files=["older/model.safetensors"]) as hub:
        env = hub.environment(after_sft)
        assert "is a public repository" in after_sft(*push, env=env, status=2).stderr
        assert hub.bodies("/commit/main") == []
        after_sft(*push, "--public", env=env)
        (commit,) = hub.bodies("/commit/main")
        assert {line["key"] for line in commit} == {"header", "file"}
    with Hub(files=["README.md"]) as hub:
        refused = after_sft(*push, env=hub.environment(after_sft), status=2).stderr

    assert "README.md" in refused
    assert hub.bodies("/commit/main") == []


def test_a_merge_that_rounds_the_update_away_needs_a_flag_and_reports_the_share_left(arc, tiny):
    base = arc.folder / "bf16"
    AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).save_pretrained(base)
    shutil.copy(tiny / "tokenizer.json", base)
    coin_flip.set_up(arc.folder, base)

    arc("sft", "run.toml", *options(sft={"steps": 2, "learning_rate": 2e-5}))

    merge = ["export", "run.toml", "--out=merged", "--merge", "--set=model.dtype=bf16"]
    assert "--allow-lost-update" in arc.refusal(*merge)
    assert not (arc.folder / "merged").exists()

    arc(*merge, "--allow-lost-update")
    before = load_file(base / "model.safetensors")
    after = AutoModelForCausalLM.from_pretrained(arc.folder / "merged").state_dict()

    # Project the change in the merged weights onto the adapter's update.
    along_update = 0
    squared_norm = 0
    for name, layer in with_adapter(base, arc.folder / "run/sft/adapter").named_modules():
        if hasattr(layer, "get_delta_weight"):
            key = name.removeprefix("base_model.model.") + ".weight"
            update = layer.get_delta_weight("default").float()
            along_update += ((after[key].float() - before[key].float()) * update).sum().item()
            squared_norm += update.square().sum().item()
    stated = re.search(r"has left ([\d.]+)%", (arc.folder / "merged/README.md").read_text())
    assert float(stated[1]) == pytest.approx(100 * along_update / squared_norm, abs=0.2)
    assert along_update < squared_norm / 2


def test_the_card_names_the_trained_template_and_transformers_masks_and_parses_with_it(after_sft):
    after_sft("export", "run.toml", "--out=out", "--set=lora.rank=4")

    card = (after_sft.folder / "out/README.md").read_text()
    assert "--max-lora-rank 16 --chat-template chat_template.jinja" in card

    tokenizer = AutoTokenizer.from_pretrained(after_sft.folder / "out")
    messages = read_lines(after_sft.folder / "traces.jsonl")[0]["messages"]
    encoded = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    ours = after_sft.json("mask", "traces.jsonl", "--model=out")[0]
    assert encoded["assistant_masks"] == [int(each) for each in ours["trained"]]

    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    turn = tokenizer.apply_chat_template(messages[:2])["input_ids"][len(prompt) : -1]
    parsed = tokenizer.parse_response(turn, prefix=prompt)
    assert parsed["reasoning_content"] == "Look."
    assert parsed["tool_calls"] == [call("6*7")]
