"""Stands in for vLLM and SGLang where a test needs a fault: transformers and peft behind their
routes. As a program, it takes the command line that `rl` starts a server with."""

import json
import os
import sys
import threading
from pathlib import Path

import torch
from http_server import JsonServer
from peft import PeftModel
from transformers import AutoModelForCausalLM


class SamplingServer(JsonServer):
    # One for all servers. transformers patches its classes while it loads, and two loads at once
    # can leave every later model of this process without tied weights.
    lock = threading.Lock()

    def __init__(self, model, port=0, card=None, ignores_adapters=False):
        super().__init__(port)
        self.base, self.ignores_adapters = model, ignores_adapters
        self.card = {"id": "base", "root": str(model), "max_model_len": 4096, **(card or {})}
        self.models = {}

    def answer(self, path, body):
        with self.lock:
            return self.route(path.removeprefix("/v1"), body)

    def route(self, path, body):
        if path == "/models":
            return 200, {"data": [self.card, *({"id": n, "parent": "base"} for n in self.models)]}
        if path == "/server_info":
            return 200, {"quantization": None}
        if path == "/load_lora_adapter":
            model = AutoModelForCausalLM.from_pretrained(self.base)
            if not self.ignores_adapters:
                model = PeftModel.from_pretrained(model, body["lora_path"]).merge_and_unload()
            self.models[body["lora_name"]] = model
            return 200, "Success"
        if path == "/unload_lora_adapter":
            self.models.pop(body["lora_name"], None)
            return 200, "Success"
        name = body.get("model") or body.get("lora_path")
        model = self.models.get(name) if name else AutoModelForCausalLM.from_pretrained(self.base)
        if model is None:
            return 404, {"error": {"message": "no such adapter"}}
        if path == "/generate":
            settings = body["sampling_params"]
            ids, logprobs, reason = sample(
                model, body["input_ids"], settings, "max_new_tokens", "sampling_seed"
            )
            triples = [[logprob, id, None] for logprob, id in zip(logprobs, ids, strict=True)]
            return 200, {
                "meta_info": {"output_token_logprobs": triples, "finish_reason": {"type": reason}}
            }
        ids, logprobs, reason = sample(model, body["prompt"], body, "max_tokens", "seed")
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}
        return 200, {"choices": [{**choice, "finish_reason": reason}]}


@torch.inference_mode()
def sample(model, new, settings, limit_key, seed_key):
    random = torch.Generator().manual_seed(settings[seed_key] or 0)
    ids, logprobs, cache = [], [], None
    while len(ids) < settings[limit_key]:
        output = model(torch.tensor([new]), cache=cache)
        every, cache = output.logits[0, -1].log_softmax(-1), output.past_key_values
        drawn = torch.multinomial(every.exp(), 1, generator=random)
        new = [int(drawn if settings["temperature"] else every.argmax())]
        ids += new
        logprobs.append(every[new[0]].item())
        if new[0] in settings["stop_token_ids"]:
            return ids, logprobs, "stop"
    return ids, logprobs, "length"


if __name__ == "__main__":
    loads = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    env = {
        name: os.environ.get(name)
        for name in ("PATH", "PYTORCH_ALLOC_CONF", "SGLANG_ADMIN_API_KEY")
    }
    with Path("starts.jsonl").open("a") as log:
        print(
            json.dumps({"pid": os.getpid(), "flags": sys.argv[2:], "loads": loads, "env": env}),
            file=log,
        )
    with SamplingServer(sys.argv[1], int(sys.argv[sys.argv.index("--port") + 1])):
        threading.Event().wait()
