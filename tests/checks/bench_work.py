"""The workloads of `scripts/bench`. They consist of token ids, so both sides get the same input."""

import json
import subprocess
from pathlib import Path
from typing import Any

from workloads import COMMAND

# A JSON object: a workload, a trace within a workload, or a side's answer.
Work = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CELLS = ["import numpy as np", "g = np.arange(9).reshape(3, 3)", "int(np.rot90(g)[0].sum())"]
LEARNING_RATE = 1e-4
RANK = 16


def write_adapter(folder: Path) -> str:
    """Writes a random adapter to `folder/adapter`, and the model with that adapter merged in to
    `folder/merged`. Returns the base model's folder."""
    import torch
    from arc_train.hub import download
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = str(download(MODEL, weights=True))
    torch.manual_seed(0)
    frozen = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    lora = LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear")
    model: Any = get_peft_model(frozen, lora)
    # peft starts the B matrices at zero, and such an adapter would change nothing.
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)

    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().save_pretrained(folder / "merged")
    AutoTokenizer.from_pretrained(base).save_pretrained(folder / "merged")
    return base


def tool_traces(folder: Path, base: str) -> list[Work]:
    """The search teacher's traces of generated puzzles, tokenized and masked as `sft` would."""

    def arc_train(*arguments: str) -> bytes:
        line = [*COMMAND, *arguments]
        return subprocess.run(line, cwd=folder, capture_output=True, check=True).stdout

    config = f'model.name = "{base}"\nharness.prompt = "brief"\ndistill.tasks = "tasks.jsonl"'
    (folder / "run.toml").write_text(config)
    arc_train("puzzles", "generate", "--count=280", "--grade=1", "--out=tasks.jsonl")
    arc_train("distill", "run.toml")
    printed = arc_train("mask", "runs/default/traces.jsonl", "--model", base, "--json")

    samples = map(json.loads, printed.splitlines())
    records = (folder / "runs/default/traces.jsonl").read_text().splitlines()
    # Drop each trace's last token, a newline that is never trained on.
    traces = [
        {"ids": sample["input_ids"][:-1], "trained": sample["trained"][:-1], "record": record}
        for sample, record in zip(samples, records, strict=True)
    ]
    return sorted(traces, key=lambda trace: trace["ids"])


def workloads(traces: list[Work]) -> dict[str, Work]:
    """Every workload, by name."""
    # All the traces end to end. Prompts and episodes are slices of this text.
    ids = [token for trace in traces for token in trace["ids"]]
    trained = [flag for trace in traces for flag in trace["trained"]]

    def batch(*lengths: int) -> list[Work]:
        """The traces that are closest to these lengths."""
        return [_closest_trace(traces, length) for length in lengths]

    long_trace = {"ids": ids[:8192], "trained": trained[:8192]}
    uneven_groups = [(13, 700), (8, 150), (5, 1100), (3, 420), (2, 60), (1, 900)]
    # Four trained turns of 48 tokens, with a tool result of 32 tokens between them.
    four_turns_mask = ([1] * 48 + [0] * 32) * 3 + [1] * 48
    return {
        "warm_up": _training("sft", [batch(300)]),
        "sft": _training("sft", [batch(300, 2000), batch(725, 1575)]),
        "sft_transformers": _training("sft", [batch(300, 2000, 725, 1575)] * 2),
        "sft_memory": _training("sft", [[long_trace]], recompute=True),
        "update": _rl_update(ids, prompt_length=1500, mask=[1] * 200),
        "update_long": _rl_update(ids, prompt_length=1500, mask=[1] * 2000),
        "rollout": _rollout(ids, [(8, 512)] * 4, turn_lengths=[48]),
        "rollout_uneven": _rollout(ids, uneven_groups, turn_lengths=[8, 20, 33, 48, 131]),
        "sandbox": {"kind": "sandbox", "sessions": 3, "cells": CELLS},
        # The three parts of the benchmark `step`.
        "sampling": _rollout(ids, [(8, 512)], turn_lengths=[48]),
        "tools": {"kind": "sandbox", "sessions": 8, "cells": CELLS},
        "step_update": _rl_update(ids, prompt_length=512, mask=four_turns_mask),
    }


def _closest_trace(traces: list[Work], length: int) -> Work:
    return min(traces, key=lambda trace: abs(len(trace["ids"]) - length))


def _training(kind: str, batches: list[list[Work]], recompute: bool = False) -> Work:
    return {"kind": kind, "steps": batches, "recompute": recompute, "learning_rate": LEARNING_RATE}


def _rl_update(ids: list[int], prompt_length: int, mask: list[int]) -> Work:
    """One update on a group of 8 episodes, 2 of them rewarded. `mask` covers the completion."""
    episodes = []
    for number in range(8):
        start = 10_000 + 3000 * number
        episodes.append(
            {
                "ids": ids[:prompt_length] + ids[start : start + len(mask)],
                "trained": [0] * prompt_length + mask,
                "advantage": 0.75 if number < 2 else -0.25,
            }
        )
    return _training("update", [episodes])


def _rollout(ids: list[int], groups: list[tuple[int, int]], turn_lengths: list[int]) -> Work:
    """Episodes of four turns. Each group is a number of episodes and the length of their shared
    prompt. The episodes cycle through `turn_lengths`."""
    prompts = []
    for number, (size, prompt_length) in enumerate(groups):
        start = 5000 * number
        prompts += [ids[start : start + prompt_length]] * size

    sampled = [turn_lengths[episode % len(turn_lengths)] for episode in range(len(prompts))]
    return {
        "kind": "rollout",
        "prompts": prompts,
        "turns": 4,
        "sampled": sampled,
        "result": ids[:32],
    }


def flops(work: Work, config: Work) -> float:
    """The FLOPs that a training workload needs without recomputation, given the model's config."""
    hidden = config["hidden_size"]
    intermediate = config["intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = [(hidden, hidden)] * 2 + [(hidden, kv_width)] * 2 + [(hidden, intermediate)] * 3
    # A frozen matrix takes part in two products: the forward pass and the input's gradient. A LoRA
    # matrix takes part in a third, for its own gradient.
    per_token = sum(2 * rows * columns + 3 * RANK * (rows + columns) for rows, columns in shapes)

    multiply_adds = 0.0
    for batch in work["steps"]:
        for trace in batch:
            tokens = len(trace["ids"])
            attention = 6 * hidden * tokens**2 / 2
            multiply_adds += config["num_hidden_layers"] * (tokens * per_token + attention)
            # The output layer runs only at the trained positions.
            multiply_adds += 2 * hidden * config["vocab_size"] * sum(trace["trained"])
    return 2 * multiply_adds
