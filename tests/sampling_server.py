"""A stand-in for vLLM and SGLang, with transformers and peft behind the routes of both.

A test injects faults by overriding `route`. Run as a program, this file takes the command line with
which `rl` starts a server, and records each start in starts.jsonl.
"""

import json
import os
import sys
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from http_server import JsonServer
from peft import PeftModel
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

RECORDED_VARIABLES = ("PATH", "PYTORCH_ALLOC_CONF", "SGLANG_ADMIN_API_KEY")


class SamplingServer(JsonServer):
    """Serves the model in the folder `model`.

    `card` overrides what the server reports about that model. With `ignores_adapters`, the server
    accepts adapters but samples from the base model. `cache_tokens` is the size that the server
    reports for its KV cache, if it reports any.
    """

    # All servers share this lock. transformers patches its classes while it loads a model, and two
    # loads at once can leave every later model of this process without tied weights.
    lock = threading.Lock()

    def __init__(self, model, port=0, card=None, ignores_adapters=False, cache_tokens=None):
        super().__init__(port)
        self.model_folder = model
        self.ignores_adapters = ignores_adapters
        self.cache_tokens = cache_tokens
        self.card = {"id": "base", "root": str(model), "max_model_len": 4096, **(card or {})}
        # A merged model for each loaded adapter, by the adapter's name.
        self.models = {}

    @cached_property
    def base_model(self):
        return AutoModelForCausalLM.from_pretrained(self.model_folder)

    def answer(self, path, body):
        with self.lock:
            return self.route(path.removeprefix("/v1"), body)

    def route(self, path, body):
        """The status and body of the response. `path` has no `/v1` in front."""
        if path == "/models":
            adapters = [{"id": name, "parent": "base"} for name in self.models]
            return 200, {"data": [self.card, *adapters]}
        if path == "/server_info":
            return 200, {"quantization": None, "max_total_num_tokens": self.cache_tokens}
        if path == "/metrics":
            blocks = self.cache_tokens and self.cache_tokens // 16
            return 200, f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="{blocks}"}} 1.0'
        if path == "/tokenize":
            return 200, {"tokens": self.tokenize(body)}
        if path == "/load_lora_adapter":
            self.models[body["lora_name"]] = self.model_with_adapter(body["lora_path"])
            return 200, "Success"
        if path == "/unload_lora_adapter":
            self.models.pop(body["lora_name"], None)
            return 200, "Success"

        adapter_name = body.get("model") or body.get("lora_path")
        model = (
            self.base_model
            if adapter_name in (None, self.card["id"])
            else self.models.get(adapter_name)
        )
        if model is None:
            return 404, {"error": {"message": "no such adapter"}}
        if path == "/generate":
            return 200, sglang_response(model, body)
        if "prompt_logprobs" in body:
            return 200, scoring_response(model, body["prompt"])
        return 200, vllm_response(model, body)

    def tokenize(self, request):
        """Messages are rendered as ChatML."""
        text = request.get("prompt")
        if text is None:
            (message,) = request["messages"]
            text = f"<|im_start|>user\n{message['content']}<|im_end|>\n<|im_start|>assistant\n"
        return Tokenizer.from_file(f"{self.model_folder}/tokenizer.json").encode(text).ids

    def model_with_adapter(self, adapter_folder):
        if self.ignores_adapters:
            return self.base_model
        # Merging changes the weights in place, so each adapter needs a model of its own.
        model = AutoModelForCausalLM.from_pretrained(self.model_folder)
        return PeftModel.from_pretrained(model, adapter_folder).merge_and_unload()


def sglang_response(model, request):
    settings = request["sampling_params"]
    turn = sample(
        model, request["input_ids"], settings, settings["max_new_tokens"], settings["sampling_seed"]
    )
    rows = [[logprob, token, None] for logprob, token in zip(turn.logprobs, turn.ids, strict=True)]
    finish_reason = {"type": turn.finish_reason}
    return {"meta_info": {"output_token_logprobs": rows, "finish_reason": finish_reason}}


def vllm_response(model, request):
    turn = sample(model, request["prompt"], request, request["max_tokens"], request["seed"])
    choice = {
        "token_ids": turn.ids,
        "logprobs": {"token_logprobs": turn.logprobs},
        "finish_reason": turn.finish_reason,
    }
    return {"choices": [choice]}


@torch.inference_mode()
def scoring_response(model, ids):
    logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)  # [tokens, vocabulary]
    entries = [{token: {"logprob": logprobs[at, token].item()}} for at, token in enumerate(ids[1:])]
    return {"choices": [{"prompt_logprobs": [None, *entries]}]}


@dataclass
class SampledTurn:
    ids: list
    logprobs: list
    finish_reason: str


@torch.inference_mode()
def sample(model, prompt_ids, settings, max_tokens, seed):
    """Samples greedily if the temperature in `settings` is 0, and otherwise at temperature 1."""
    generator = torch.Generator().manual_seed(seed or 0)
    ids = []
    logprobs = []
    kv_cache = None
    input_ids = prompt_ids

    while len(ids) < max_tokens:
        output = model(torch.tensor([input_ids]), cache=kv_cache)
        kv_cache = output.past_key_values
        next_logprobs = output.logits[0, -1].log_softmax(-1)  # [vocabulary]
        drawn = torch.multinomial(next_logprobs.exp(), 1, generator=generator)  # [1]
        token = int(drawn if settings["temperature"] else next_logprobs.argmax())

        ids.append(token)
        logprobs.append(next_logprobs[token].item())
        if token in settings["stop_token_ids"]:
            return SampledTurn(ids, logprobs, "stop")
        input_ids = [token]

    return SampledTurn(ids, logprobs, "length")


def main():
    model, *flags = sys.argv[1:]
    start = {
        "pid": os.getpid(),
        "flags": flags,
        "allows_lora_updates": os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        "env": {name: os.environ.get(name) for name in RECORDED_VARIABLES},
    }
    with Path("starts.jsonl").open("a") as log:
        print(json.dumps(start), file=log)

    port = int(flags[flags.index("--port") + 1])
    with SamplingServer(model, port):
        threading.Event().wait()


if __name__ == "__main__":
    main()
