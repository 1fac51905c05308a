"""Builders for the messages, traces and tasks that tests write."""

import json

FLIP = "```python\ndef transform(g): return [r[::-1] for r in g]\n```"
KEEP = "```python\ndef transform(g): return g\n```"


def user(text):
    return {"role": "user", "content": text}


def assistant(content="", thinking="", calls=()):
    message = {"role": "assistant", "reasoning_content": thinking, "content": content}
    return {**message, "tool_calls": list(calls)} if calls else message


def call(code, name="python"):
    return {"type": "function", "function": {"name": name, "arguments": {"code": code}}}


def tool(text):
    return {"role": "tool", "content": text}


def trace(*messages, **metadata):
    return {**metadata, "messages": list(messages)}


def task(train, test):
    def pairs(grids):
        return [{"input": before, "output": after} for before, after in grids]

    return {"train": pairs(train), "test": pairs(test)}


def flip_task(a=1, b=2):
    return task([([[a, b]], [[b, a]])], [([[a, b, 0]], [[0, b, a]])])


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def labels_of(sample):
    """Turns a line of `mask --json` into the `labels` that transformers takes."""
    pairs = zip(sample["input_ids"], sample["trained"], strict=True)
    return [token if is_trained else -100 for token, is_trained in pairs]
