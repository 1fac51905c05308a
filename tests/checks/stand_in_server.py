"""Takes vLLM's command line and routes, and answers with random digits. It has no model, and its
log-probabilities are 0, as are those of a trainer on the null GPU.

    stand_in_server.py MEAN_TURN_TOKENS MODEL --port PORT --max-model-len TOKENS ...
"""

import argparse
import random
import threading
from typing import Any

from http_server import Body, JsonServer

# In Qwen3's vocabulary, and in that of a byte-level tokenizer.
DIGITS = range(15, 25)


class StandInServer(JsonServer):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options.port)
        self.turn_tokens = options.turn_tokens
        self.base = {"id": "base", "root": options.model, "max_model_len": options.max_model_len}
        self.adapters: set[str] = set()

    def answer(self, path: str, body: Body) -> tuple[Any, ...]:
        if path == "/v1/completions":
            return 200, {"choices": [self.complete(body)]}
        if path == "/v1/models":
            adapters = [{"id": name, "parent": "base"} for name in list(self.adapters)]
            return 200, {"data": [self.base, *adapters]}
        if path == "/v1/load_lora_adapter":
            self.adapters.add(body["lora_name"])
        elif path == "/v1/unload_lora_adapter":
            self.adapters.discard(body["lora_name"])
        else:
            return 404, {"error": {"message": "no such route"}}
        return 200, "Success"

    def complete(self, request: Body) -> dict[str, object]:
        draws = random.Random(request["seed"])
        length = int(draws.expovariate(1 / self.turn_tokens))
        stops = length < request["max_tokens"]
        ids = draws.choices(DIGITS, k=min(length, request["max_tokens"]))
        if stops:
            ids.append(request["stop_token_ids"][0])
        return {
            "token_ids": ids,
            "logprobs": {"token_logprobs": [0.0] * len(ids)},
            "finish_reason": "stop" if stops else "length",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("turn_tokens", type=int)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max-model-len", type=int, required=True)
    with StandInServer(parser.parse_known_args()[0]):
        threading.Event().wait()


if __name__ == "__main__":
    main()
