"""A teacher that calls the tool twice and then answers, behind each of the three APIs."""

import json

from conftest import options
from http_server import JsonServer
from records import FLIP, KEEP, flip_task, read_lines, write_lines

HARMONY_CALL = 200_012
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}


class ScriptedTeacher(JsonServer):
    """It is wrong about tasks whose first grid holds a 9. `fault` may answer in its place."""

    def __init__(self, field="reasoning", fault=None):
        super().__init__()
        self.field, self.fault = field, fault
        self.paid = []

    def answer(self, path, body):
        if body is None:
            return 200, {"data": []}
        if self.fault and (answer := self.fault(len(self.requests), body)):
            return answer
        self.paid.append(json.dumps(body))
        api = {"/v1/chat/completions": self.chat, "/v1/responses": self.responses}
        return 200, api.get(path, self.harmony)(body)

    def say(self, prompt, thoughts):
        """Its thought, code and answer. Each thought counts the earlier ones that it got back."""
        thought = f"I recall {sum(bool(each) for each in thoughts)} thoughts."
        if len(thoughts) < 2:
            return thought, ["x = 6", "x * 7"][len(thoughts)], ""
        return thought, None, KEEP if "1x2\n9" in prompt else FLIP

    def chat(self, body):
        turns = [each for each in body["messages"] if each["role"] == "assistant"]
        thoughts = [turn.get(self.field) for turn in turns]
        results = [each["tool_call_id"] for each in body["messages"] if each["role"] == "tool"]
        assert results == [call["id"] for turn in turns for call in turn.get("tool_calls", [])]
        prompt = body["messages"][0]["content"]
        thought, code, answer = self.say(
            prompt if isinstance(prompt, str) else prompt[0]["text"], thoughts
        )
        message = {
            "role": "assistant",
            self.field or "reasoning": thought,
            "content": answer or None,
        }
        if code:
            function = {"name": "python", "arguments": json.dumps({"code": code})}
            message["tool_calls"] = [
                {"id": f"own-{len(turns)}", "type": "function", "function": function}
            ]
        usage = {
            **USAGE,
            "prompt_tokens": 1000 + 10 * (len(" ".join(filter(None, thoughts))) // 100),
        }
        return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}

    def responses(self, body):
        items = body["input"]
        reasoning = [item for item in items if item.get("type") == "reasoning"]
        thoughts = [item.get("encrypted_content") for item in reasoning]
        calls, results = (
            [item["call_id"] for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        assert calls == results and body["tools"][0]["name"] == "python"
        thought, code, answer = self.say(items[0]["content"][0]["text"], thoughts)
        summary = [{"type": "summary_text", "text": thought}]
        output = [{"type": "reasoning", "summary": summary, "encrypted_content": "sealed"}]
        if code:
            call = {"type": "function_call", "call_id": f"own-{len(calls)}", "name": "python"}
            output.append({**call, "arguments": json.dumps({"code": code})})
        else:
            content = [{"type": "output_text", "text": answer}]
            output.append({"type": "message", "role": "assistant", "content": content})
        usage = {"input_tokens": 1000 + len(json.dumps(reasoning)) // 6, "output_tokens": 100}
        return {"status": "completed", "output": output, "usage": usage}

    def harmony(self, body):
        """As real completions do, it leaves out the stop token. Its second header is broken."""
        calls = body["prompt"].count(HARMONY_CALL)
        thought, code, answer = self.say("", [True] * calls)
        headers = [
            " to=python<|channel|>analysis code",
            "<|channel|>python<|channel|>analysis code",
        ]
        last = (
            f"{headers[calls]}<|message|>{code}" if code else f"<|channel|>final<|message|>{answer}"
        )
        text = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant{last}"
        usage = {**USAGE, "prompt_tokens": len(body["prompt"])}
        return {"choices": [{"text": text, "finish_reason": "stop"}], "usage": usage}


CONFIG = """
run.dir = "run"
model.name = "{model}"
distill.tasks = "tasks.jsonl"
teacher = {{ api = "chat", model = "scripted", probe = false, input_price = 2, output_price = 10 }}
eval = {{ tasks = "tasks.jsonl", overlaps = "allow", samples = 1 }}
"""


def set_up(folder, model):
    """Six tasks, of which the scripted teacher solves five."""
    (folder / "run.toml").write_text(CONFIG.format(model=model))
    tasks = [{"id": f"t{a}", **flip_task(a, 8)} for a in (1, 2, 3, 4, 5, 9)]
    write_lines(folder / "tasks.jsonl", tasks)


def command(server, name="distill", **settings):
    return [name, "run.toml", *options(teacher={"url": f"{server.url}/v1", **settings})]


def traces(arc):
    return read_lines(arc.folder / "run/traces.jsonl")
