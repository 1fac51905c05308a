"""Helpers that compare the built-in sampler's log-probabilities with those of transformers."""

import json
from pathlib import Path
from typing import Any

import torch
from command import Runs, Settings

Episode = dict[str, Any]

# An evaluation that only samples, and stores its log-probabilities. It runs no code, so it needs no
# isolation, which the machine may be unable to provide.
BARE: Settings = {"harness.prompt": "brief", "sandbox.isolation": "none", "eval.logprobs": True}
KV_PAGE_TOKENS = 64


def write_tasks(path: Path, examples: list[list[list[int]]], tests: list[Any]) -> Path:
    """Writes a task for each test input. Every task shows each example grid mapped to itself."""
    train = [{"input": grid, "output": grid} for grid in examples]
    tasks = {
        f"t{number}": {"train": train, "test": [{"input": grid}]}
        for number, grid in enumerate(tests)
    }
    path.write_text(json.dumps(tasks))
    return path


def cache_gib(model: Path, tokens: int, bytes_per_number: int) -> float:
    """The size of a KV cache that holds `tokens` tokens."""
    config = json.loads((model / "config.json").read_text())
    per_token = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    return float(tokens * per_token * bytes_per_number / 2**30)


def crowded(runs: Runs, rows: int = 14) -> Runs:
    """A greedy evaluation whose four episodes do not all fit in the KV cache.

    The prompts differ only near their ends. With an example of 14 rows and a byte-level tokenizer,
    each prompt has 572 tokens, which is more than one prefill chunk. The cache holds all four
    episodes only until they need another page.
    """
    example = [[(3 * row + column**2) % 10 for column in range(15)] for row in range(rows)]
    tests = [[[factor * column % 10 for column in range(16)]] * 2 for factor in range(1, 5)]
    tasks = write_tasks(runs.new_folder() / "tasks.json", [example], tests)

    bytes_per_number = 4 if runs.settings["model.dtype"] == "fp32" else 2
    cache = cache_gib(runs.settings["model.name"], 12 * KV_PAGE_TOKENS, bytes_per_number)
    settings = {
        "sampler.memory_gb": max(cache, 0.001),
        "sampler.draft_tokens": 3,
        "sampler.deterministic": True,
        "eval.tasks": tasks,
        "eval.samples": 1,
        "eval.temperature": 0,
        "episode.max_tokens": 138 + 32 * rows,
        "episode.answer_tokens": 8,
    }
    return runs | BARE | settings


def results(run: Path, checkpoint: str = "") -> tuple[list[Episode], dict[str, float]]:
    """An evaluation's episodes and the sampler's statistics.

    `checkpoint` is the start of the evaluation's folder name, and must match exactly one folder.
    """
    (statistics_file,) = run.glob(f"eval/{checkpoint}*/sampler.json")
    lines = statistics_file.with_name("episodes.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], json.loads(statistics_file.read_text())


def reference_logits(model: Path, adapter: Path | None, episode: Episode) -> tuple[Any, Any]:
    """The episode's sampled ids, and the fp32 logits that transformers gives for each of them."""
    # Imported here because the imports take seconds, which `gpu-check` cannot spare.
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    reference: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter:
        reference = PeftModel.from_pretrained(reference, adapter)

    ids = torch.tensor(episode["input_ids"])  # [tokens]
    positions = torch.cat([torch.arange(*span) for span in episode["trained_spans"]])  # [sampled]
    with torch.no_grad():
        logits = reference(ids[None]).logits[0, positions - 1]  # [sampled, vocabulary]
    return ids[positions], logits


def logprob_error(model: Path, adapter: Path | None, episodes: list[Episode]) -> float:
    """The largest difference between the sampler's log-probabilities and the reference's.

    The episodes must have been sampled at a temperature of 0 or 1.
    """
    errors = []
    for episode in episodes:
        ids, logits = reference_logits(model, adapter, episode)
        expected = logits.double().log_softmax(1).gather(1, ids[:, None])[:, 0]  # [sampled]
        errors.append((torch.tensor(episode["sampler_logprobs"]) - expected).abs().max())
    return float(torch.stack(errors).max())
