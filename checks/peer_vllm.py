"""The benchmark's rollout in vLLM, on merged weights. It runs in vLLM's own environment.

peer_vllm.py MERGED_MODEL
"""

import importlib
import json
import os
import sys
import time

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    vllm = importlib.import_module("vllm")
    options = {"dtype": "bfloat16", "max_model_len": 2048, "enforce_eager": True}
    engine = vllm.LLM(sys.argv[1], **options, enable_prefix_caching=True)
    for work in map(json.loads, sys.stdin):
        engine.reset_prefix_cache()
        settings = vllm.SamplingParams(
            max_tokens=work["sampled"], ignore_eos=True, detokenize=False, logprobs=0
        )
        contexts, sampled, started = work["prompts"], 0, time.perf_counter()
        for _ in range(work["turns"]):
            prompts = [{"prompt_token_ids": ids} for ids in contexts]
            outputs = engine.generate(prompts, settings, use_tqdm=False)
            turns = [list(each.outputs[0].token_ids) for each in outputs]
            sampled += sum(map(len, turns))
            contexts = [
                ids + turn + work["result"] for ids, turn in zip(contexts, turns, strict=True)
            ]
        seconds = time.perf_counter() - started
        print(json.dumps({"seconds": seconds, "sampled": sampled}), file=answers)
