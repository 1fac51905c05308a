"""What the tests of users' environments share."""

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
    (arc.folder / "run.toml").write_text(CONFIG.format(model=model, env=env))
    (arc.folder / "mine.py").write_text(textwrap.dedent(code))
    write_lines(arc.folder / "rows.jsonl", rows)


def calling(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


class RuledTeacher(JsonServer):
    """`rule` maps a request's messages to an answer, or to a list of calls."""

    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def answer(self, path, body):
        said = self.rule(body["messages"])
        message = {"role": "assistant", "content": said}
        if isinstance(said, list):
            calls = [{"id": f"own-{at}", **each} for at, each in enumerate(said)]
            message |= {"content": None, "tool_calls": calls}
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}

    def command(self, name, *more):
        config = ["--config=run.toml"] if name == "solve" else ["run.toml"]
        who = [] if name == "distill" else ["--checkpoint=teacher"]
        return [name, *config, *who, *options(teacher={"url": f"{self.url}/v1"}), *more]


def in_turn(*turns):
    """The rule that says these, one after another."""
    return lambda messages: turns[sum(each["role"] == "assistant" for each in messages)]


def results(episode):
    return [each["content"] for each in episode["messages"] if each["role"] == "tool"]


def segments(episode):
    return [*episode.get("earlier_segments", []), episode]


def fitted_model(folder, tiny, traces):
    """A tiny model in which all that the traces always say is a few tokens. Digits stay apart."""
    import arc_train
    from tiny_model import make
    from tokenizers import Tokenizer

    masker, tokenizer = arc_train.Masker(tiny), Tokenizer.from_file(str(tiny / "tokenizer.json"))
    texts = [tokenizer.decode(masker.mask(each)["input_ids"], False) for each in traces]
    tags = r"<\|im_\w+\|>|</?(?:think|tool_call|tool_response)>|\d+"
    folder.mkdir()
    return make(folder, sorted({piece for text in texts for piece in re.split(tags, text)}))
