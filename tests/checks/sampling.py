"""The built-in sampler's log-probabilities, against those of transformers and peft."""

import json
from pathlib import Path
from typing import Any

import torch
from command import Runs, Settings

Episode = dict[str, Any]
# No code runs, and the machine may have nothing to confine it with.
BARE: Settings = {"harness.prompt": "brief", "sandbox.isolation": "none", "eval.logprobs": True}


def write_tasks(path: Path, examples: list[list[list[int]]], tests: list[Any]) -> Path:
    """A task for each test input. All have those grids as the inputs and outputs of examples."""
    train = [{"input": grid, "output": grid} for grid in examples]
    tasks = {f"t{n}": {"train": train, "test": [{"input": grid}]} for n, grid in enumerate(tests)}
    path.write_text(json.dumps(tasks))
    return path


def cache_gib(model: Path, tokens: int, bytes_per_number: int) -> float:
    config = json.loads((model / "config.json").read_text())
    numbers = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    return float(tokens * numbers * bytes_per_number / 2**30)


def crowded(runs: Runs, rows: int = 14) -> Runs:
    """Four prompts that differ near their ends. With 14 rows they have 572 tokens of a byte each:
    more than one chunk, and the cache holds them all only until they need another page."""
    example = [[(3 * row + column**2) % 10 for column in range(15)] for row in range(rows)]
    tests = [[[(n + 1) * column % 10 for column in range(16)]] * 2 for n in range(4)]
    tasks = write_tasks(runs.new_folder() / "tasks.json", [example], tests)
    bytes_per_number = 4 if runs.settings["model.dtype"] == "fp32" else 2
    cache = cache_gib(runs.settings["model.name"], 12 * 64, bytes_per_number)
    sampler = {"memory_gb": max(cache, 0.001), "draft_tokens": 3, "deterministic": True}
    runs |= BARE | {f"sampler.{key}": value for key, value in sampler.items()}
    runs |= {"eval.tasks": tasks, "eval.samples": 1, "eval.temperature": 0}
    return runs | {"episode.max_tokens": 138 + 32 * rows, "episode.answer_tokens": 8}


def results(run: Path, checkpoint: str = "") -> tuple[list[Episode], dict[str, float]]:
    """An evaluation's episodes, and what the sampler did for them."""
    (folder,) = (path.parent for path in run.glob(f"eval/{checkpoint}*/sampler.json"))
    episodes = map(json.loads, (folder / "episodes.jsonl").read_text().splitlines())
    return list(episodes), json.loads((folder / "sampler.json").read_text())


def reference_logits(model: Path, adapter: Path | None, episode: Episode) -> tuple[Any, Any]:
    """The sampled ids, and the fp32 logits before each."""
    # They take seconds to import, which `gpu-check` cannot spare.
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    reference: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter:
        reference = PeftModel.from_pretrained(reference, adapter)
    ids = torch.tensor(episode["input_ids"])
    places = torch.cat([torch.arange(*span) for span in episode["trained_spans"]])
    with torch.no_grad():
        return ids[places], reference(ids[None]).logits[0, places - 1]


def logprob_error(model: Path, adapter: Path | None, episodes: list[Episode]) -> float:
    """The largest difference, for episodes that were sampled at a temperature of 0 or 1."""
    errors = []
    for episode in episodes:
        ids, logits = reference_logits(model, adapter, episode)
        expected = logits.double().log_softmax(1).gather(1, ids[:, None])[:, 0]
        errors.append((torch.tensor(episode["sampler_logprobs"]) - expected).abs().max())
    return float(torch.stack(errors).max())
