"""The benchmark's work, as token ids that both sides get."""

import json
import subprocess
from pathlib import Path
from typing import Any

from workloads import COMMAND

Work = dict[str, Any]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CELLS = ["import numpy as np", "g = np.arange(9).reshape(3, 3)", "int(np.rot90(g)[0].sum())"]
RATE = 1e-4


def prepare(folder: Path) -> str:
    """Writes an adapter of rank 16 that changes something, and its merger. Returns the base."""
    import torch
    from arc_train.hub import download
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = str(download(MODEL, weights=True))
    torch.manual_seed(0)
    frozen = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model: Any = get_peft_model(frozen, lora)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)
    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().save_pretrained(folder / "merged")
    AutoTokenizer.from_pretrained(base).save_pretrained(folder / "merged")
    return base


def tool_traces(folder: Path, base: str) -> list[Work]:
    """The search teacher's traces of generated puzzles, as `sft` would train on them."""
    config = f'model.name = "{base}"\nharness.prompt = "brief"\ndistill.tasks = "tasks.jsonl"'
    (folder / "run.toml").write_text(config)
    commands = [
        ["puzzles", "generate", "--count=280", "--grade=1", "--out=tasks.jsonl"],
        ["distill", "run.toml"],
        ["mask", "runs/default/traces.jsonl", "--model", base, "--json"],
    ]
    done = [
        subprocess.run([*COMMAND, *each], cwd=folder, capture_output=True, check=True)
        for each in commands
    ]
    lines = map(json.loads, done[-1].stdout.splitlines())
    # The last token is a newline that nothing is trained on.
    records = (folder / "runs/default/traces.jsonl").read_text().splitlines()
    traces = [
        {"ids": line["input_ids"][:-1], "trained": line["trained"][:-1], "record": record}
        for line, record in zip(lines, records, strict=True)
    ]
    return sorted(traces, key=lambda trace: trace["ids"])


def describe(traces: list[Work]) -> dict[str, Work]:
    ids, trained = ([each for trace in traces for each in trace[key]] for key in ("ids", "trained"))

    def nearest(length: int) -> Work:
        return min(traces, key=lambda trace: abs(len(trace["ids"]) - length))

    def training(kind: str, steps: list[list[Work]], recompute: bool = False) -> Work:
        return {"kind": kind, "steps": steps, "recompute": recompute, "learning_rate": RATE}

    def update(prompt: int, mask: list[int]) -> Work:
        def episode(number: int) -> Work:
            own = ids[10_000 + 3000 * number :][: len(mask)]
            tokens = {"ids": ids[:prompt] + own, "trained": [0] * prompt + mask}
            return tokens | {"advantage": 0.75 if number < 2 else -0.25}

        return training("update", [[episode(number) for number in range(8)]])

    def rollout(groups: list[tuple[int, int]], sampled: list[int]) -> Work:
        """For groups of a size and a prompt length each. `sampled` is dealt out to the episodes."""
        starts = enumerate(groups)
        prompts = [ids[5000 * n :][:length] for n, (size, length) in starts for _ in range(size)]
        each = [sampled[episode % len(sampled)] for episode in range(len(prompts))]
        return {
            "kind": "rollout",
            "prompts": prompts,
            "turns": 4,
            "sampled": each,
            "result": ids[:32],
        }

    uneven = [(13, 700), (8, 150), (5, 1100), (3, 420), (2, 60), (1, 900)]
    lengths = [(300, 2000), (725, 1575)]
    longest = {"ids": ids[:8192], "trained": trained[:8192]}
    return {
        "warm_up": training("sft", [[nearest(300)]]),
        "sft": training("sft", [[nearest(length) for length in step] for step in lengths]),
        "sft_transformers": training("sft", [[nearest(n) for step in lengths for n in step]] * 2),
        "sft_memory": training("sft", [[longest]], recompute=True),
        "update": update(1500, [1] * 200),
        "update_long": update(1500, [1] * 2000),
        "rollout": rollout([(8, 512)] * 4, [48]),
        "rollout_uneven": rollout(uneven, [8, 20, 33, 48, 131]),
        "sandbox": {"kind": "sandbox", "sessions": 3, "cells": CELLS},
        "sampling": rollout([(8, 512)], [48]),
        "tools": {"kind": "sandbox", "sessions": 8, "cells": CELLS},
        "step_update": update(512, (([1] * 48 + [0] * 32) * 4)[:-32]),
    }


def flops(work: Work, config: Work, rank: int = 16) -> float:
    """What training on these samples needs without recomputing: two for each product of numbers."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = [(hidden, hidden)] * 2 + [(hidden, keys)] * 2 + [(hidden, inner)] * 3
    # A frozen matrix is used twice, and a trained one three times.
    per_token = sum(2 * a * b + 3 * rank * (a + b) for a, b in shapes)
    total = 0.0
    for trace in (trace for step in work["steps"] for trace in step):
        tokens = len(trace["ids"])
        attention = 6 * hidden * tokens**2 / 2
        total += config["num_hidden_layers"] * (tokens * per_token + attention)
        total += 2 * hidden * config["vocab_size"] * sum(trace["trained"])
    return 2 * total
