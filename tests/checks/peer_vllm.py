"""The benchmark's rollout in vLLM, on merged weights. It runs in vLLM's own environment.

peer_vllm.py MERGED_MODEL
"""

import importlib
import json
import os
import sys
import time
from typing import Any


def rollout(vllm: Any, engine: Any, work: dict[str, Any]) -> int:  # noqa: ANN401
    """Each episode starts its next turn as soon as its last one ends. Returns how many tokens."""
    contexts, sampled = list(work["prompts"]), 0

    def submit(episode: int, turn: int) -> None:
        settings = vllm.SamplingParams(
            max_tokens=work["sampled"][episode], ignore_eos=True, detokenize=False, logprobs=0
        )
        engine.add_request(f"{episode} {turn}", {"prompt_token_ids": contexts[episode]}, settings)

    for episode in range(len(contexts)):
        submit(episode, 1)
    while engine.has_unfinished_requests():
        for output in (each for each in engine.step() if each.finished):
            (episode, turn), ids = map(int, output.request_id.split()), output.outputs[0].token_ids
            sampled += len(ids)
            contexts[episode] = [*contexts[episode], *ids, *work["result"]]
            if turn < work["turns"]:
                submit(episode, turn + 1)
    return sampled


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    vllm, has_gpu = (
        importlib.import_module("vllm"),
        importlib.import_module("torch").cuda.is_available(),
    )
    options = {"max_model_len": 8192 if has_gpu else 2048, "enforce_eager": not has_gpu}
    model = vllm.LLM(sys.argv[1], dtype="bfloat16", enable_prefix_caching=True, **options)
    for work in map(json.loads, sys.stdin):
        model.reset_prefix_cache()
        started = time.perf_counter()
        sampled = rollout(vllm, model.llm_engine, work)
        print(
            json.dumps({"seconds": time.perf_counter() - started, "sampled": sampled}), file=answers
        )
