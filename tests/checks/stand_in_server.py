"""A stand-in for vLLM that has no model, and answers every prompt with random digits.

The server takes vLLM's command line and routes. Its log-probabilities are all 0, and so match those
of a trainer on the null GPU.

    stand_in_server.py MEAN_TURN_TOKENS MODEL --port PORT --max-model-len TOKENS ...
"""

import argparse
import random
import threading
from typing import Any

from http_server import Body, JsonServer

# The ids of the ten digits, both in Qwen3's vocabulary and in a byte-level tokenizer's.
DIGIT_IDS = range(15, 25)


class StandInServer(JsonServer):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options.port)
        self.mean_turn_tokens = options.mean_turn_tokens
        self.card = {"id": "base", "root": options.model, "max_model_len": options.max_model_len}
        self.adapters: set[str] = set()

    def answer(self, path: str, body: Body) -> tuple[Any, ...]:
        if path == "/v1/completions":
            return 200, {"choices": [self.complete(body)]}
        if path == "/v1/models":
            adapters = [{"id": name, "parent": "base"} for name in list(self.adapters)]
            return 200, {"data": [self.card, *adapters]}
        if path == "/v1/load_lora_adapter":
            self.adapters.add(body["lora_name"])
            return 200, "Success"
        if path == "/v1/unload_lora_adapter":
            self.adapters.discard(body["lora_name"])
            return 200, "Success"
        return 404, {"error": {"message": "no such route"}}

    def complete(self, request: Body) -> dict[str, object]:
        """A turn whose length is drawn from an exponential distribution."""
        generator = random.Random(request["seed"])
        length = int(generator.expovariate(1 / self.mean_turn_tokens))
        ids = generator.choices(DIGIT_IDS, k=min(length, request["max_tokens"]))

        is_finished = length < request["max_tokens"]
        if is_finished:
            ids.append(request["stop_token_ids"][0])

        return {
            "token_ids": ids,
            "logprobs": {"token_logprobs": [0.0] * len(ids)},
            "finish_reason": "stop" if is_finished else "length",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("mean_turn_tokens", type=int)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max-model-len", type=int, required=True)
    options, _other_vllm_flags = parser.parse_known_args()

    with StandInServer(options):
        threading.Event().wait()


if __name__ == "__main__":
    main()
