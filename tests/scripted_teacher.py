"""A stand-in teacher that calls the Python tool twice and then answers, and a run that uses it.

The teacher speaks all three APIs: Chat Completions, Responses, and Completions with Harmony.
"""

import json

from conftest import options
from http_server import JsonServer
from records import FLIP, KEEP, flip_task, read_lines, write_lines

# The id of Harmony's `<|call|>` token.
HARMONY_CALL = 200_012
# The code of the teacher's first and second tool call.
CELLS = ["x = 6", "x * 7"]
INPUT_TOKENS = 1000
OUTPUT_TOKENS = 100


class ScriptedTeacher(JsonServer):
    """Solves every flip task, except for a task whose first grid holds a 9.

    `field` is the field of a chat message that carries reasoning. With `None`, the teacher ignores
    the earlier reasoning that it is sent.

    `fault` is called with each request's number, from 1, and its body. If `fault` returns a
    response, that response is sent in place of the teacher's.
    """

    def __init__(self, field="reasoning", fault=None):
        super().__init__()
        self.field = field
        self.fault = fault
        # The bodies of the requests that the teacher has answered itself, as JSON text.
        self.paid = []

    def answer(self, path, body):
        if body is None:
            # The client asks for the list of models to see whether the server is up.
            return 200, {"data": []}
        if self.fault and (response := self.fault(len(self.requests), body)):
            return response

        self.paid.append(json.dumps(body))
        if path == "/v1/chat/completions":
            return 200, self.chat(body)
        if path == "/v1/responses":
            return 200, self.responses(body)
        return 200, self.harmony(body)

    def say(self, prompt, thoughts):
        """The next turn's thought, code and answer.

        `thoughts` holds the reasoning that came back with each earlier turn. The new thought says
        how many of these are not empty.
        """
        recalled = sum(bool(thought) for thought in thoughts)
        thought = f"I recall {recalled} thoughts."
        if len(thoughts) < len(CELLS):
            return thought, CELLS[len(thoughts)], ""

        answer = KEEP if "1x2\n9" in prompt else FLIP
        return thought, None, answer

    def chat(self, body):
        messages = body["messages"]
        turns = [message for message in messages if message["role"] == "assistant"]
        call_ids = [call["id"] for turn in turns for call in turn.get("tool_calls", [])]
        result_ids = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
        assert result_ids == call_ids

        content = messages[0]["content"]
        prompt = content if isinstance(content, str) else content[0]["text"]
        thoughts = [turn.get(self.field) for turn in turns]
        thought, code, answer = self.say(prompt, thoughts)

        reply = {"role": "assistant", self.field or "reasoning": thought, "content": answer or None}
        if code:
            function = {"name": "python", "arguments": json.dumps({"code": code})}
            call = {"id": f"own-{len(turns)}", "type": "function", "function": function}
            reply["tool_calls"] = [call]

        # Long reasoning raises the count, as the probe requires. The usual short thoughts do not.
        reasoning_length = len(" ".join(filter(None, thoughts)))
        input_tokens = INPUT_TOKENS + 10 * (reasoning_length // 100)
        usage = {"prompt_tokens": input_tokens, "completion_tokens": OUTPUT_TOKENS}
        return {"choices": [{"message": reply, "finish_reason": "stop"}], "usage": usage}

    def responses(self, body):
        def items_of_type(item_type):
            return [item for item in body["input"] if item.get("type") == item_type]

        call_ids = [item["call_id"] for item in items_of_type("function_call")]
        result_ids = [item["call_id"] for item in items_of_type("function_call_output")]
        assert result_ids == call_ids
        assert body["tools"][0]["name"] == "python"

        prompt = body["input"][0]["content"][0]["text"]
        reasoning = items_of_type("reasoning")
        thoughts = [item.get("encrypted_content") for item in reasoning]
        thought, code, answer = self.say(prompt, thoughts)

        summary = [{"type": "summary_text", "text": thought}]
        output = [{"type": "reasoning", "summary": summary, "encrypted_content": "sealed"}]
        if code:
            call = {"type": "function_call", "call_id": f"own-{len(call_ids)}", "name": "python"}
            output.append({**call, "arguments": json.dumps({"code": code})})
        else:
            content = [{"type": "output_text", "text": answer}]
            output.append({"type": "message", "role": "assistant", "content": content})

        input_tokens = INPUT_TOKENS + len(json.dumps(reasoning)) // 6
        usage = {"input_tokens": input_tokens, "output_tokens": OUTPUT_TOKENS}
        return {"status": "completed", "output": output, "usage": usage}

    def harmony(self, body):
        """The text lacks the stop token, as a real completion does.

        The teacher cannot decode the prompt's ids, and so gives the flip as its answer to any task.
        """
        earlier_calls = body["prompt"].count(HARMONY_CALL)
        thought, code, answer = self.say("", [True] * earlier_calls)

        # The second call's header is broken on purpose.
        call_headers = [
            " to=python<|channel|>analysis code",
            "<|channel|>python<|channel|>analysis code",
        ]
        if code:
            ending = f"{call_headers[earlier_calls]}<|message|>{code}"
        else:
            ending = f"<|channel|>final<|message|>{answer}"

        text = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant{ending}"
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": OUTPUT_TOKENS}
        return {"choices": [{"text": text, "finish_reason": "stop"}], "usage": usage}


CONFIG = """
run.dir = "run"
model.name = "{model}"
distill.tasks = "tasks.jsonl"
teacher = {{ api = "chat", model = "scripted", probe = false, input_price = 2, output_price = 10 }}
eval = {{ tasks = "tasks.jsonl", overlaps = "allow", samples = 1 }}
"""


def set_up(folder, model):
    """Writes a config and six tasks, of which the scripted teacher solves all but `t9`."""
    (folder / "run.toml").write_text(CONFIG.format(model=model))
    tasks = [{"id": f"t{colour}", **flip_task(colour, 8)} for colour in (1, 2, 3, 4, 5, 9)]
    write_lines(folder / "tasks.jsonl", tasks)


def command(server, name="distill", **settings):
    """The arguments of a command with `server` as its teacher. `settings` go into `[teacher]`."""
    return [name, "run.toml", *options(teacher={"url": f"{server.url}/v1", **settings})]


def traces(arc):
    return read_lines(arc.folder / "run/traces.jsonl")
