"""The gradient of an SFT step as the installed command computes it, and as peft does."""

import shutil
from pathlib import Path
from typing import Any

import torch
from command import Runs
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

Gradient = dict[str, torch.Tensor]

WHOLE_BATCH = {"sft.batch_size": 64, "sft.warmup": 0, "sft.decay": "none"}
# Under these, AdamW replaces each weight by `-g / (1 + |g|)`, from which `g` follows.
REVEALING = {"optimizer.beta1": 0, "optimizer.beta2": 0, "optimizer.epsilon": 1}
REVEALING |= {"optimizer.weight_decay": 1, "optimizer.max_grad_norm": 10**9, "sft.learning_rate": 1}


def first_step(runs: Runs) -> Path:
    """A run after one step. Before it, half of the adapter is 0 and the other has no gradient."""
    return (runs | WHOLE_BATCH | {"sft.steps": 1, "sft.learning_rate": 1e-3}).run("sft")


def next_gradient(runs: Runs, start: Path) -> Gradient:
    """Of the step after `start`, over all traces."""
    folder = runs.new_folder()
    shutil.copytree(start, folder / "run")
    run = (runs | WHOLE_BATCH | REVEALING | {"sft.steps": 2}).run("sft", folder)
    return revealed_gradient(run)


def gradient_at(runs: Runs, adapter: Path) -> Gradient:
    """Of that adapter, over all traces."""
    first = {"sft.start_from": adapter, "sft.steps": 1}
    return revealed_gradient((runs | WHOLE_BATCH | REVEALING | first).run("sft"))


def revealed_gradient(run: Path, stage: str = "sft") -> Gradient:
    """That of a stage's last step, which was taken under `REVEALING`."""
    weights = load_file(run / stage / "adapter/adapter_model.safetensors")
    return {name: -weight / (1 - weight.abs()) for name, weight in weights.items()}


def peft_model(runs: Runs, start: Path) -> torch.nn.Module:
    # They take seconds to import, which `gpu-check` cannot spare.
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(runs.settings["model.name"], dtype=torch.float32)
    return PeftModel.from_pretrained(base, start / "sft/adapter", is_trainable=True)


def peft_gradient(model: torch.nn.Module, samples: list[dict[str, Any]]) -> Gradient:
    """In fp32 on the CPU, but for the softmax. There libtorch's fp32 sum loses the many small terms
    of a confident model, which alone moves SmolLM2's gradient by up to 3e-4."""
    targets = sum(sum(sample["trained"]) for sample in samples)
    for sample in samples:
        ids, trained = torch.tensor(sample["input_ids"]), torch.tensor(sample["trained"][1:]) > 0
        logits = model(ids[None]).logits[0, :-1][trained].double()
        (cross_entropy(logits, ids[1:][trained], reduction="sum") / targets).backward()
    found = {name: weight.grad for name, weight in model.named_parameters()}
    return {name.replace(".default", ""): g for name, g in found.items() if g is not None}


def errors(ours: Gradient, expected: Gradient) -> tuple[float, float]:
    """The relative error of the worst matrix, and of all together. NaN anywhere gives NaN."""
    gaps = torch.stack([(ours[name] - each).norm() for name, each in expected.items()])
    norms = torch.stack([each.norm() for each in expected.values()])
    return float((gaps / norms).max()), float(gaps.norm() / norms.norm())
