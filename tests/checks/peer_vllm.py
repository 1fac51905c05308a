"""vLLM's side of the rollout benchmarks. This script runs in vLLM's own Python environment.

    peer_vllm.py MERGED_MODEL [OPTIONS]

OPTIONS is a JSON object with further arguments of `vllm.LLM`. The script reads one workload per
line of JSON, and answers with one line.
"""

import importlib
import json
import os
import sys
import time
from typing import Any


def rollout(vllm: Any, engine: Any, work: dict[str, Any]) -> int:  # noqa: ANN401
    """Plays all the episodes, and returns the number of sampled tokens.

    An episode submits its next turn as soon as its previous turn ends, without waiting for others.
    """
    contexts = list(work["prompts"])

    def submit(episode: int, turn: int) -> None:
        settings = vllm.SamplingParams(
            max_tokens=work["sampled"][episode], ignore_eos=True, detokenize=False, logprobs=0
        )
        engine.add_request(f"{episode} {turn}", {"prompt_token_ids": contexts[episode]}, settings)

    for episode in range(len(contexts)):
        submit(episode, 1)

    sampled = 0
    while engine.has_unfinished_requests():
        for output in engine.step():
            if not output.finished:
                continue
            episode, turn = map(int, output.request_id.split())
            ids = output.outputs[0].token_ids
            sampled += len(ids)
            contexts[episode] = [*contexts[episode], *ids, *work["result"]]
            if turn < work["turns"]:
                submit(episode, turn + 1)
    return sampled


def main() -> None:
    # vLLM prints to stdout. Keep the real stdout for the answers, and send the rest to stderr.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    vllm = importlib.import_module("vllm")
    has_gpu = importlib.import_module("torch").cuda.is_available()
    options = json.loads(sys.argv[2]) if len(sys.argv) > 2 else {}
    model = vllm.LLM(
        sys.argv[1],
        dtype="bfloat16",
        enable_prefix_caching=True,
        max_model_len=8192 if has_gpu else 2048,
        enforce_eager=not has_gpu,
        **options,
    )

    for work in map(json.loads, sys.stdin):
        model.reset_prefix_cache()
        started = time.perf_counter()
        sampled = rollout(vllm, model.llm_engine, work)
        seconds = time.perf_counter() - started
        print(json.dumps({"seconds": seconds, "sampled": sampled}), file=answers)


if __name__ == "__main__":
    main()
