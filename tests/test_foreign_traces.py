"""Traces as other trainers and loggers write them."""

import json
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import COMMAND
from records import FLIP, assistant, call, flip_task, read_lines, tool, trace, user, write_lines

SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "python", "parameters": SCHEMA}}]
Q = user("Q")
A = assistant("A", "T")
CALL = assistant("", "T", [call("6*7")])
CLEAN = trace(Q, CALL, tool("42"), A, tools=TOOLS)
ARGUMENTS = json.dumps({"code": "6*7"})


def imported(arc, records, *options):
    """Imports the records, and returns the kept traces, the audit and stderr.

    A valid record is appended so that the import succeeds, and is removed from the result.
    """
    path = write_lines(arc.folder / "in.jsonl", [*records, trace(user("last"), A)])
    done = arc("traces", "import", path, "--out=out.jsonl", "--json", *options)
    kept = read_lines(arc.folder / "out.jsonl")
    kept = [each for each in kept if each["messages"][0] != user("last")]
    return kept, json.loads(done.stdout), done.stderr


def raw_reply(text):
    """An assistant message that has only its raw content."""
    return {"role": "assistant", "content": text}


def exchange(messages, reply, ending="stop"):
    response = {"choices": [{"message": reply, "finish_reason": ending}]}
    return {"request": {"messages": messages}, "response": response}


def test_a_reply_that_was_cut_off_is_dropped_in_every_format(arc):
    item = {"type": "message", "role": "assistant", "content": "It is"}
    details = {"status": None, "incomplete_details": {"reason": "max_output_tokens"}}
    harmony = "<|start|>user<|message|>Q<|end|><|start|>assistant<|channel|>analysis<|message|>Hm"
    records = [
        {"request": {"input": [user("1")]}, "response": {**details, "output": [item]}},
        {"input": [Q, {**item, "status": "incomplete"}]},
        trace(Q, raw_reply("<think>The rows are")),
        trace(Q, raw_reply('<tool_call>{"name": "python", "argum')),
        trace(Q, {**raw_reply("It is"), "stop_reason": "max_tokens"}),
        trace(Q, {**raw_reply(None), "reasoning_content": "The rows are"}),
        trace(Q, raw_reply("It is"), is_truncated=True),
        trace(Q, raw_reply("It is"), finish_reason="length"),
        exchange([user("2")], raw_reply("It is"), "content_filter"),
        exchange([user("3")], raw_reply("It is"), "some_new_reason"),
        {"text": harmony},
    ]

    kept, audit, _ = imported(arc, records)

    assert kept == []
    assert audit["dropped"] == {"cut off": len(records)}


FIRST_EXCHANGE = exchange([Q], CALL, "tool_calls")
HISTORY = [Q, CALL, tool("42")]
PICTURE = {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
LOGS = {
    "its last reply is cut": [FIRST_EXCHANGE, exchange(HISTORY, raw_reply("It"), "length")],
    "its last request has no response": [FIRST_EXCHANGE, {"messages": HISTORY}],
    "its last request has a picture": [FIRST_EXCHANGE, exchange([Q, CALL, PICTURE], A)],
    "it goes on after a cut reply": [
        FIRST_EXCHANGE,
        exchange(HISTORY, raw_reply("It"), "length"),
        exchange([*HISTORY, raw_reply("It"), user("Go on")], A),
    ],
}


@pytest.mark.parametrize("fault", LOGS)
def test_a_fault_in_one_exchange_drops_its_whole_conversation(arc, fault):
    kept, audit, _ = imported(arc, LOGS[fault])

    assert kept == []
    assert sum(audit["dropped"].values()) == 1


def test_a_request_that_is_retried_after_a_cut_reply_completes_its_conversation(arc):
    (kept,), audit, _ = imported(arc, [*LOGS["its last reply is cut"], exchange(HISTORY, A)])

    assert [each["content"] for each in kept["messages"]] == ["Q", "", "42", "A"]
    assert audit["dropped"] == {}


def test_nothing_that_is_marked_as_not_to_be_trained_is_kept(arc):
    marks = [{"loss": False}, {"loss_scale": 0.0}, {"step_loss_mask": 0}, {"train": False}]
    marks += [{"masked": True}, {"train_detail": [{"begin_offset": 0, "train": False}]}]
    records = [trace(Q, raw_reply("WRONG") | mark, user("Again"), A) for mark in marks]
    swift_call = {"role": "tool_call", "content": json.dumps(call("WRONG")), "loss": False}
    records += [trace(Q, swift_call, tool("no"), A)]
    records += [trace(Q, raw_reply("WRONG"), **{key: False}) for key in ("label", "kto_tag")]
    records += [{"prompt": "Q", "completion": "WRONG", "label": False}]
    trainable = trace(Q | {"weight": 0}, A | {"weight": 1}, label=True)

    kept, audit, _ = imported(arc, [*records, trainable])

    assert len(kept) == 1
    assert audit["dropped"] == {"unsupported content": len(records)}
    assert audit["warnings"] == []


def test_a_field_that_might_weight_the_loss_drops_its_record_unless_declared_harmless(arc):
    records = [trace(Q, A | {"loss_scale": 2.5}), trace(user("R"), A, token_mask=[1, 0])]

    kept, _, text = imported(arc, records)

    assert kept == []
    assert "loss_scale" in text

    kept, _, _ = imported(arc, records, "--harmless-field=token_mask")
    assert [each["messages"][0] for each in kept] == [user("R")]


def test_other_spellings_of_calls_and_schemas_give_the_clean_trace(arc):
    def with_call(turn, **rest):
        return trace(Q, turn, tool("42"), A, **(rest or {"tools": TOOLS}))

    flat = {"id": "c", "name": "python", "arguments": ARGUMENTS}
    qwen = "<function=python>\n<parameter=code>\n6*7\n</parameter>\n</function>"
    glm = "python\n<arg_key>code</arg_key>\n<arg_value>6*7</arg_value>"
    names = ["python<|channel|>commentary", "functions.python", "pythoncommentary"]
    records = [with_call(assistant("", "T", [call("6*7", name)])) for name in names]
    records += [with_call(assistant("", "T", [json.dumps(each)])) for each in (flat, call("6*7"))]
    records += [
        with_call(raw_reply(f"<think>T</think><tool_call>\n{x}\n</tool_call>")) for x in (qwen, glm)
    ]
    records += [
        with_call(CALL, tools=None, tool_defs=TOOLS),
        with_call(CALL, info={"oai_tools": TOOLS}),
    ]
    steps = [[Q, CALL, tool("42")], [Q, CALL, tool("42"), A]]
    records += [
        {"responses_create_params": {"input": [], "tools": TOOLS}, "response": {"output": steps}}
    ]

    (clean, *kept), audit, _ = imported(arc, [CLEAN, *records])

    assert kept == [clean] * len(records)
    assert "schemas" not in str(audit["warnings"])
    assert audit["notes"] == {"tool calls mended": len(names)}

    _, audit, _ = imported(arc, [with_call(CALL, tools=[])])
    (warning,) = audit["warnings"]
    assert "1 traces call tools and have no schemas" in warning


def test_an_xml_parameter_has_the_type_of_its_schema(arc):
    schema = {"properties": {"n": {"type": "integer"}, "text": {"type": "string"}}}
    body = "<function=f><parameter=n>5</parameter><parameter=text>5</parameter></function>"
    record = trace(
        Q, raw_reply(f"<tool_call>{body}</tool_call>"), tools=[{"name": "f", "parameters": schema}]
    )

    (kept,), _, _ = imported(arc, [record])

    assert kept["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"n": 5, "text": "5"}'


def test_conversations_in_columns_give_the_clean_trace(arc):
    reply = "<think>T</think>A"
    history = [["Hi", "Yes"]]
    earlier = [{"role": "system", "content": "S"}, user("Hi"), raw_reply("Yes"), user("Q\nR")]
    pairs = [{"human": "Hi", "assistant": "Yes"}, {"human": "Q\nR", "assistant": reply}]
    records = [
        {"system": "S", "history": history, "instruction": "Q", "input": "R", "output": reply},
        {"system": "S", "history": history, "query": "Q\nR", "response": reply},
        {"system": "S", "conversation": pairs},
        {"conversations": earlier, "chosen": raw_reply(reply), "rejected": raw_reply("WRONG")},
        {"prompt": earlier, "chosen": [raw_reply(reply)], "rejected": [raw_reply("WRONG")]},
        {"chosen": [*earlier, raw_reply(reply)], "rejected": [*earlier, raw_reply("WRONG")]},
    ]

    (clean, *kept), _, _ = imported(arc, [trace(*earlier, A), *records])

    # An assistant turn inside a `prompt` column is context, and is not trained.
    assert [each.pop("given_turns", 0) for each in kept] == [0, 0, 0, 0, 1, 0]
    assert kept == [clean] * len(records)


def test_a_record_with_images_or_videos_is_dropped(arc):
    records = [trace(Q, A, images=["a.png"]), trace(Q, A, videos=["a.mp4"])]
    records += [trace(Q | {"images": ["aGk="]}, A), trace(Q, A, images=[])]

    kept, audit, _ = imported(arc, records)

    assert len(kept) == 1
    assert audit["dropped"] == {"unsupported content": 3}


def test_a_table_exported_as_json_gives_the_traces_of_its_parquet(arc):
    count = {
        "name": "count",
        "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
    }
    tools = [*TOOLS, {"type": "function", "function": count}]
    counting = assistant(
        "", "T", [{"type": "function", "function": {"name": "count", "arguments": {"n": 5}}}]
    )
    rows = [trace(Q, turn, tool("42"), A, tools=tools) for turn in (CALL, counting)]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, arc.folder / "in.parquet")

    arc("traces", "import", "in.parquet", "--out=of-parquet.jsonl")

    # A table's JSON export fills missing fields with null, and may write integers as floats.
    padded = json.dumps(table.to_pylist()).replace('"n": 5', '"n": 5.0')
    assert '"n": null' in padded
    assert '"n": 5.0' in padded

    kept = imported(arc, json.loads(padded))[0]
    assert kept == read_lines(arc.folder / "of-parquet.jsonl") == imported(arc, rows)[0]


def test_a_prompt_set_for_rl_is_refused_as_such(arc):
    records = [
        {"prompt": [Q], "reward_model": {"ground_truth": "4"}},
        {"question": "Q", "answer": "4"},
    ]
    path = write_lines(arc.folder / "in.jsonl", records)

    text = arc.refusal("traces", "import", path, "--out=o.jsonl")

    assert "2 prompt for RL" in text
    assert "prompt set for RL" in text


def test_a_traces_task_may_be_named_by_its_folder_or_file(arc):
    write_lines(arc.folder / "tasks.jsonl", [{"id": "ab12", **flip_task()}])
    for name in ("ab12/0/trace.jsonl", "ab12.jsonl"):
        (arc.folder / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(arc.folder / "logs" / name, [trace(Q, assistant(FLIP))])

    arc("traces", "import", "logs", "--tasks=tasks.jsonl", "--out=out.jsonl")

    assert [each["task_id"] for each in read_lines(arc.folder / "out.jsonl")] == ["ab12"] * 2


def test_sft_leaves_out_failed_rl_episodes_unless_keep_failed_is_set(trained):
    episodes = [
        each for path in trained.folder.glob("run/rl/episodes/*") for each in read_lines(path)
    ]
    solved = sum(each["reward"] == 1 for each in episodes)
    finished = sum(each["ending"] != "out_of_tokens" for each in episodes)
    plan = ["plan", "run.toml", "--set=sft.data=run/rl/episodes"]

    audit = trained.json(*plan)[0]["sft"]["audit"]

    assert audit["kept"] == solved
    assert audit["dropped"] == {"failed episode": len(episodes) - solved}

    audit = trained.json(*plan, "--set=sft.keep_failed=true")[0]["sft"]["audit"]
    assert audit["kept"] > solved
    assert audit["dropped"].get("cut off", 0) == len(episodes) - finished


def huge(kind):
    """An oversized record: a grid, a list of numbers, or a message of `kind` MiB."""
    if kind == "grid":
        row = "[" + "1," * 2999 + "1]"
        return '{"train": [{"input": [' + ",".join([row] * 3000) + "]}]}"
    if kind == "numbers":
        return '{"messages": [' + "1," * (31 << 20) + "1]}"
    return json.dumps(trace(user("1 2 " * (kind << 18)), A))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (10, "MiB of text"),
        (63, "MiB of text"),
        ("numbers", "million values"),
        ("grid", "million values"),
    ],
)
def test_huge_input_is_refused_in_little_memory(arc, tiny, kind, cause):
    (arc.folder / "in.jsonl").write_text(huge(kind))
    code = "from arc_train.launcher import main; assert main() == 2\n"
    code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    if kind == "grid":
        arguments = ["puzzles", "check", "in.jsonl"]
    else:
        arguments = ["mask", "in.jsonl", "--model", tiny]

    done = subprocess.run(
        [COMMAND.with_name("python"), "-c", code, *arguments],
        cwd=arc.folder,
        capture_output=True,
        text=True,
    )

    assert cause in done.stderr

    peak_bytes = int(done.stdout) << 10
    assert peak_bytes < 1e9
