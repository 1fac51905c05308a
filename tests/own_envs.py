"""Helpers for the tests of environments that users write."""

import json
import re
import textwrap

from conftest import options
from http_server import JsonServer
from records import write_lines

CONFIG = """
run.dir = "run"
model = {{ name = "{model}", dtype = "fp32" }}
teacher = {{ api = "chat", model = "ruled", probe = false }}
distill.tasks = "rows.jsonl"
eval = {{ tasks = "rows.jsonl", samples = 1, overlaps = "allow" }}
env = {{ kind = "python", {env} }}
"""


def set_up(arc, model, env, code, rows):
    """Writes a run with the TOML keys `env` in its `env` table, and `code` as mine.py."""
    (arc.folder / "run.toml").write_text(CONFIG.format(model=model, env=env))
    (arc.folder / "mine.py").write_text(textwrap.dedent(code))
    write_lines(arc.folder / "rows.jsonl", rows)


def calling(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


class RuledTeacher(JsonServer):
    """A chat server whose `rule` maps a request's messages to an answer or to a list of calls."""

    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def answer(self, path, body):
        reply = self.rule(body["messages"])
        message = {"role": "assistant", "content": reply}
        if isinstance(reply, list):
            calls = [{"id": f"own-{index}", **call} for index, call in enumerate(reply)]
            message |= {"content": None, "tool_calls": calls}

        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}

    def command(self, name, *more):
        """The arguments that run the command `name` with this server as the teacher."""
        config = ["--config=run.toml"] if name == "solve" else ["run.toml"]
        checkpoint = [] if name == "distill" else ["--checkpoint=teacher"]
        return [name, *config, *checkpoint, *options(teacher={"url": f"{self.url}/v1"}), *more]


def in_turn(*turns):
    """A rule for `RuledTeacher` that gives these turns in order."""
    return lambda messages: turns[sum(message["role"] == "assistant" for message in messages)]


def results(episode):
    """The text of each tool result."""
    return [message["content"] for message in episode["messages"] if message["role"] == "tool"]


def segments(episode):
    return [*episode.get("earlier_segments", []), episode]


def fitted_model(folder, tiny, traces):
    """A tiny model whose tokenizer has long tokens for the traces' fixed text, but not digits."""
    import arc_train
    from tiny_model import make
    from tokenizers import Tokenizer

    masker = arc_train.Masker(tiny)
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    texts = [tokenizer.decode(masker.mask(trace)["input_ids"], False) for trace in traces]
    separators = r"<\|im_\w+\|>|</?(?:think|tool_call|tool_response)>|\d+"
    phrases = {piece for text in texts for piece in re.split(separators, text)}

    folder.mkdir()
    return make(folder, sorted(phrases))
