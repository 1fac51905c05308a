"""Importing real trace files in seven formats.

Each `from_*` function is an independent reader that handles just the files of its format, and
yields their parts as (kind, value). The imported traces must have the same parts, and must give the
same ids as the official chat template.
"""

import ast
import copy
import json
import re

import pytest
from records import read_lines, write_lines


def without_tags_or_spaces(text):
    """Removes thinking tags and all whitespace."""
    return "".join(re.sub("</?think>", "", text).split())


def parse_call(text):
    """Parses JSON, or else the Python dict that the text contains."""
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text[text.index("{") : text.rindex("}") + 1])


def from_chat(record):
    messages = record.get("traj") or record.get("messages")
    messages = messages or [
        *record["request"]["messages"],
        record["response"]["choices"][0]["message"],
    ]
    for message in messages:
        yield "thinking", message.get("reasoning_content") or message.get("reasoning") or ""
        if message["role"] in ("assistant", "tool", "user"):
            yield message["role"], message.get("content") or ""
        for call in message.get("tool_calls") or []:
            yield "call", (call["function"]["name"], json.loads(call["function"]["arguments"]))


def from_responses(record):
    for item in record["responses_create_params"]["input"] + record["response"]["output"]:
        if item["type"] == "reasoning":
            yield from (("thinking", part["text"]) for part in item["summary"])
        elif item["type"] == "function_call":
            yield "call", (item["name"], json.loads(item["arguments"]))
        elif item["type"] == "function_call_output":
            yield "tool", item["output"]
        elif item["role"] == "assistant":
            yield from (("assistant", part["text"]) for part in item["content"])
        elif item["role"] == "user":
            yield "user", item["content"]


def from_anthropic(record):
    results = []
    index_by_call_id = {}
    for message in [*record["request"]["messages"], record["response"]]:
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "thinking":
                yield "thinking", block["thinking"]
            elif block["type"] == "text":
                yield message["role"], block["text"]
            elif block["type"].endswith("tool_use"):
                index_by_call_id[block["id"]] = len(results)
                results.append(None)
                yield "call", (block["name"], block["input"])
            else:
                results[index_by_call_id[block["tool_use_id"]]] = block["content"]
    yield from (("tool", result) for result in results if result is not None)


def from_sharegpt(record):
    for message in record["conversations"]:
        speaker = message["from"]
        text = message["value"]
        calls = re.findall(r"<tool_call>(.*?)</tool_call>", text, re.S) if speaker == "gpt" else []
        for each in map(parse_call, [text] if speaker == "function_call" else calls):
            name = each.get("name") or each["arguments"].pop("name")
            yield "call", (name, each["arguments"])
        if speaker == "tool":
            for result in re.findall(r"<tool_response>\n(.*?)\n</tool_response>", text, re.S):
                yield "tool", result
        elif speaker in ("human", "gpt", "observation") and not calls:
            yield {"human": "user", "gpt": "assistant", "observation": "tool"}[speaker], text


def from_typed_blocks(record):
    for message in record["messages"]:
        for block in message["content"]:
            if block["type"] == "tool_call":
                each = json.loads(block["value"])
                yield "call", (each["name"], each["arguments"])
            else:
                kind = "thinking" if block["type"] == "reasoning" else message["role"]
                yield kind, block["value"]


def from_harmony(text):
    pattern = r"<\|start\|>(.*?)<\|message\|>(.*?)<\|(?:end|call)\|>"
    for header, body in re.findall(pattern, text, re.S):
        recipient = re.search(r"to=(?:functions\.)?([\w.]+)", header)
        if not header.startswith(("assistant", "system", "developer")):
            yield "user" if header == "user" else "tool", body
        elif recipient:
            yield "call", (recipient[1], json.loads(body))
        elif header.startswith("assistant"):
            yield "thinking" if "analysis" in header else "assistant", body


# For each folder of traces: its reader, and the number of traces that are imported.
SOURCES = {
    "openai-chat": (from_chat, 42),
    "responses": (from_responses, 20),
    "anthropic": (from_anthropic, 30),
    "sharegpt": (from_sharegpt, 40),
    "hermes": (from_sharegpt, 2),
    "typed-blocks": (from_typed_blocks, 50),
    "harmony-episode": (from_harmony, 5),
    "harmony-renderings": (from_harmony, 4),
}


def originals(folder):
    """Yields the folder's records. A Harmony text needs a prompt and an assistant message."""
    for path in sorted(folder.rglob("*.*")):
        text = path.read_text()
        if path.suffix != ".txt":
            yield from read_lines(path) if path.suffix == ".jsonl" else json.loads(text)
        elif "<|start|>user" in text and re.search(r"<\|start\|>assistant.*<\|message\|>", text):
            yield text


@pytest.fixture(scope="module")
def imported(module_arc, shared):
    files = {name: module_arc.folder / f"{name}.jsonl" for name in SOURCES}
    for name, out in files.items():
        (audit,) = module_arc.json("traces", "import", shared / "traces" / name, "--out", out)
        assert set(audit["dropped"]) <= {"no assistant turn", "no prompt"}
    return files


def strings_in(value):
    if isinstance(value, dict):
        return strings_in([v for k, v in value.items() if k not in ("type", "encrypted_content")])
    if isinstance(value, list):
        return [text for item in value for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


@pytest.mark.parametrize("name", SOURCES)
def test_reasoning_calls_and_results_arrive_intact(imported, shared, name):
    read, count = SOURCES[name]
    records = read_lines(imported[name])
    assert len(records) == count

    for original, record in zip(originals(shared / "traces" / name), records, strict=True):
        both = list(read(original)), list(from_chat(record))

        def parts(*kinds, both=both):
            return [[value for kind, value in side if kind in kinds] for side in both]

        original_parts, imported_parts = parts("call")
        assert imported_parts == original_parts

        # A stray closing tag moves the text before it into the thinking.
        has_stray_tag = "</think>" in "".join(parts("assistant")[0])
        kinds = [("thinking", "assistant")] if has_stray_tag else [("thinking",), ("assistant",)]
        for kind in [*kinds, ("user",)]:
            original_parts, imported_parts = parts(*kind)
            assert without_tags_or_spaces("".join(imported_parts)) == without_tags_or_spaces(
                "".join(original_parts)
            )

        for original_parts, imported_parts in zip(*parts("tool"), strict=True):
            if isinstance(original_parts, str):
                assert imported_parts == original_parts
            for text in strings_in(original_parts):
                assert (
                    text in imported_parts or json.dumps(text, ensure_ascii=False) in imported_parts
                )


def for_the_template(record):
    messages = copy.deepcopy(record["messages"])
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def is_comparable(messages):
    """Whether the template keeps every turn's thinking, and no message contains a control tag."""
    roles = [message["role"] for message in messages]
    thinks = all(m["reasoning_content"] for m in messages if m["role"] == "assistant")
    has_tags = re.search(r"</?(think|tool_call|tool_response)>|<\|\w+\|>", json.dumps(messages))
    return thinks and not has_tags and "user" not in roles[roles.index("assistant") :]


def with_thinking_and_one_request(record):
    """Edits a conversation to pass `is_comparable`, so that its schemas and text are tested too."""
    messages = []
    has_spoken = False
    for message in record["messages"]:
        if message["role"] == "assistant":
            message = {**message, "reasoning_content": message["reasoning_content"] or "Hm."}
            has_spoken = True
        elif message["role"] == "user" and has_spoken:
            message = {**message, "role": "tool"}
        messages.append(message)
    return {**record, "messages": messages}


@pytest.mark.parametrize(("change", "least"), [(dict, 55), (with_thinking_and_one_request, 180)])
def test_ids_equal_the_official_templates(arc, imported, qwen3, qwen3_tokenizer, change, least):
    records = [change(record) for path in imported.values() for record in read_lines(path)]
    records = [record for record in records if is_comparable(record["messages"])]
    assert len(records) >= least
    assert any("tools" in r and not json.dumps(r, ensure_ascii=False).isascii() for r in records)

    samples = arc.json("mask", write_lines(arc.folder / "all.jsonl", records), "--model", qwen3)
    for record, sample in zip(records, samples, strict=True):
        official = qwen3_tokenizer.apply_chat_template(
            for_the_template(record), tools=record.get("tools"), return_dict=False
        )
        assert sample["input_ids"] == official


def test_the_originals_and_both_of_our_formats_give_the_same_ids(arc, shared, qwen3):
    arc("traces", "import", shared / "traces", "--out", "all.parquet")
    arc("traces", "import", "all.parquet", "--out", "back.jsonl")
    arc("traces", "import", shared / "traces", "--out", "all.jsonl")

    assert read_lines(arc.folder / "back.jsonl") == read_lines(arc.folder / "all.jsonl")

    direct = arc.json("mask", shared / "traces", "--model", qwen3)
    assert len(direct) == 193
    assert direct == arc.json("mask", "all.jsonl", "--model", qwen3)
