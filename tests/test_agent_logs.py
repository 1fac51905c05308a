"""The logs of agents and evaluation harnesses, in which one episode is spread over many records."""

import json

import pytest
from records import assistant, labels_of, read_lines, trace, user, write_lines
from tokenizers import Tokenizer

ASK = "How many rows?"
ANSWER = "Nine."
ARGUMENTS = {"path": "grid.txt"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]
FUNCTION = {"name": "count", "arguments": json.dumps(ARGUMENTS)}
CALLING = {
    "role": "assistant",
    "tool_calls": [{"id": "k", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "tool_call_id": "k", "content": "9"}
ANSWERING = {"role": "assistant", "content": ANSWER}
EPISODE = [
    ("user", ASK),
    ("assistant", "", "count", ARGUMENTS),
    ("tool", "9"),
    ("assistant", ANSWER),
]


def imported(arc, source, *flags):
    """Imports `source`, and returns each trace as a list of (role, text, *calls) like `EPISODE`."""
    arc("traces", "import", source, "--out=out.jsonl", *flags)

    def summary(message):
        calls = [call["function"] for call in message.get("tool_calls", [])]
        parts = [part for call in calls for part in (call["name"], json.loads(call["arguments"]))]
        return (message["role"], message["content"], *parts)

    traces = read_lines(arc.folder / "out.jsonl")
    return [[summary(message) for message in each["messages"]] for each in traces]


def claude_code():
    contents = [
        ("user", ASK),
        ("assistant", [{"type": "tool_use", "id": "k", "name": "count", "input": ARGUMENTS}]),
        ("user", [{"type": "tool_result", "tool_use_id": "k", "content": "9"}]),
        ("assistant", [{"type": "text", "text": ANSWER}]),
    ]
    return [
        {"type": role, "sessionId": "s", "uuid": str(at), "parentUuid": str(at - 1) if at else None}
        | {"message": {"role": role, "content": content, "id": f"m{at}"}}
        for at, (role, content) in enumerate(contents)
    ]


ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ASK}]},
    {"type": "function_call", "call_id": "k", **FUNCTION},
    {"type": "function_call_output", "call_id": "k", "output": "9"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
]


def codex():
    items = [{"type": "response_item", "payload": item} for item in ITEMS]
    return [{"type": "session_meta", "payload": {"id": "s"}}, *items]


def atif():
    acting = {
        "tool_calls": [{"tool_call_id": "k", "function_name": "count", "arguments": ARGUMENTS}],
        "observation": {"results": [{"source_call_id": "k", "content": "9"}]},
    }
    steps = [
        {"source": "user", "message": ASK},
        {"source": "agent", "message": "", **acting},
        {"source": "agent", "message": ANSWER},
    ]
    return [{"schema_version": "ATIF-v1.7", "steps": steps}]


def inspect():
    calls = [{"id": "k", "function": "count", "arguments": ARGUMENTS}]
    messages = [user(ASK), {"role": "assistant", "content": "", "tool_calls": calls}]
    messages += [RESULT | {"function": "count"}, ANSWERING]
    sample = {"id": 1, "epoch": 1, "input": ASK, "messages": messages}
    return [{"version": 2, "status": "success", "eval": {"task": "rows"}, "samples": [sample]}]


def stateful_responses():
    def response(name, item, previous):
        return {
            "id": name,
            "object": "response",
            "output": [item],
            "previous_response_id": previous,
        }

    return [
        {"model": "m", "input": [ITEMS[0]]},
        response("a", ITEMS[1], None),
        {"model": "m", "input": [ITEMS[2]], "previous_response_id": "a"},
        response("b", ITEMS[3], "a"),
    ]


def openhands():
    call_as_text = "<function=count>\n<parameter=path>grid.txt</parameter>\n</function>"
    messages = [user(ASK), {"role": "assistant", "content": call_as_text}]
    messages += [user("EXECUTION RESULT of [count]:\n9"), ANSWERING]
    return [trace(*messages, tools=TOOLS)]


@pytest.mark.parametrize("log", [claude_code, codex, atif, inspect, stateful_responses, openhands])
def test_each_log_format_is_imported_as_one_whole_trace(arc, log):
    assert imported(arc, write_lines(arc.folder / "log.jsonl", log())) == [EPISODE]


def test_a_folder_with_a_file_for_each_request_is_one_trace(arc):
    (arc.folder / "logs").mkdir()
    messages = [user(ASK), CALLING, RESULT, ANSWERING]
    for at in (1, 3):
        response = {"choices": [{"message": messages[at], "finish_reason": "stop"}]}
        exchange = {"messages": messages[:at], "tools": TOOLS, "response": response}
        (arc.folder / f"logs/{at}.json").write_text(json.dumps(exchange))

    assert imported(arc, "logs") == [EPISODE]


def test_traj_files_are_imported_unless_they_hold_demonstrations(arc):
    (arc.folder / "logs/task").mkdir(parents=True)
    shown = [message | {"is_demo": True} for message in (user("Example"), assistant("Shown."))]
    histories = {"a": [*shown, user("Other"), ANSWERING], "b": [user(ASK), ANSWERING]}
    for name, history in histories.items():
        (arc.folder / f"logs/task/{name}.traj").write_text(json.dumps({"history": history}))

    assert imported(arc, "logs") == [[EPISODE[0], EPISODE[3]]]


@pytest.mark.parametrize("flags", [[], ["--max-tokens=70", "--too-long=cut"]], ids=["whole", "cut"])
def test_turns_in_a_records_prompt_are_not_trained(arc, tiny, flags):
    completion = [ANSWERING]
    if flags:
        # A further exchange makes the trace long enough to be cut.
        completion += [user("More?" * 20), assistant("No.")]
    record = {"prompt": [user("2+2?"), assistant("Five."), user("No!")], "completion": completion}
    path = write_lines(arc.folder / "log.jsonl", [record])

    (sample,) = arc.json("mask", path, "--model", tiny, *flags)

    decode = Tokenizer.from_file(str(tiny / "tokenizer.json")).decode
    trained = decode([label for label in labels_of(sample) if label != -100])
    assert "Five." in decode(sample["input_ids"])
    assert trained.endswith(f"</think>\n\n{ANSWER}")
    assert "Five." not in trained


def test_redacted_reasoning_is_replaced_by_its_summary(arc):
    hidden = {"type": "reasoning", "reasoning": "c2VjcmV0", "summary": "Count.", "redacted": True}
    turn = {"role": "assistant", "content": [hidden, {"type": "text", "text": ANSWER}]}

    imported(arc, write_lines(arc.folder / "log.jsonl", [trace(user(ASK), turn)]))

    (kept,) = read_lines(arc.folder / "out.jsonl")
    assert kept["messages"][1]["reasoning_content"] == "Count."


def test_a_sharegpt_call_keeps_the_thinking_and_the_words_before_it(arc):
    call = json.dumps({"name": "count", "arguments": ARGUMENTS})
    turns = [
        ("human", ASK),
        ("function_call", f"<think>Hm.</think>Wait.<tool_call>{call}</tool_call>"),
        ("observation", "9"),
        ("gpt", ANSWER),
    ]
    record = {"conversations": [{"from": who, "value": text} for who, text in turns]}

    (messages,) = imported(arc, write_lines(arc.folder / "log.jsonl", [record]))

    assert messages[1] == ("assistant", "Wait.", "count", ARGUMENTS)
    assert read_lines(arc.folder / "out.jsonl")[0]["messages"][1]["reasoning_content"] == "Hm."


def test_the_arguments_of_a_call_in_xml_get_the_types_of_its_schema(arc):
    properties = {
        "rows": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "code": {"type": ["string", "null"]},
        "note": {"type": "string"},
    }
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
    ]
    values = {"rows": 3, "code": "42", "note": "x </parameter> y"}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    turn = assistant(f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>")
    record = trace(user(ASK), turn, {"role": "tool", "content": "9"}, ANSWERING, tools=tools)

    (messages,) = imported(arc, write_lines(arc.folder / "log.jsonl", [record]))

    assert messages[1] == ("assistant", "", "f", values)


def test_a_users_convert_function_maps_records_and_can_skip_them(arc):
    (arc.folder / "mine.py").write_text("""
def chat(record):
    if record["is_kept"]:
        return [{"role": role, "content": record[role]} for role in ("user", "assistant")]
""")
    records = [{"user": ASK, "assistant": ANSWER, "is_kept": is_kept} for is_kept in (False, True)]
    path = write_lines(arc.folder / "log.jsonl", records)

    assert imported(arc, path, "--convert=mine.py:chat") == [[EPISODE[0], EPISODE[3]]]
