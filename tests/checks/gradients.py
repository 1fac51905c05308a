"""The gradient of an SFT step, as the installed command computes it and as peft does.

The command never writes a gradient. Under the optimizer settings `REVEALING`, however, the gradient
can be recovered from the adapter that a step leaves behind.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
from command import Runs
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

# A tensor for each LoRA matrix, by the matrix's name in the adapter file.
Gradient = dict[str, torch.Tensor]

# All traces in one batch, and a constant learning rate.
WHOLE_BATCH = {"sft.batch_size": 64, "sft.warmup": 0, "sft.decay": "none"}
# With these settings, weight decay erases the old weight and AdamW replaces it by -g / (1 + |g|),
# where g is the weight's gradient.
REVEALING = {
    "optimizer.beta1": 0,
    "optimizer.beta2": 0,
    "optimizer.epsilon": 1,
    "optimizer.weight_decay": 1,
    "optimizer.max_grad_norm": 10**9,
    "sft.learning_rate": 1,
}


def first_step(runs: Runs) -> Path:
    """Takes one ordinary SFT step, and returns the run folder.

    A new adapter is a poor test: its B matrices are zero, so its A matrices have no gradient.
    """
    return (runs | WHOLE_BATCH | {"sft.steps": 1, "sft.learning_rate": 1e-3}).run("sft")


def next_gradient(runs: Runs, start: Path) -> Gradient:
    """The gradient over all traces in the second step of `start`, a run from `first_step`."""
    folder = runs.new_folder()
    shutil.copytree(start, folder / "run")
    run = (runs | WHOLE_BATCH | REVEALING | {"sft.steps": 2}).run("sft", folder)
    return revealed_gradient(run)


def gradient_at(runs: Runs, adapter: Path) -> Gradient:
    """The gradient over all traces at the weights of `adapter`."""
    one_step = {"sft.start_from": adapter, "sft.steps": 1}
    run = (runs | WHOLE_BATCH | REVEALING | one_step).run("sft")
    return revealed_gradient(run)


def revealed_gradient(run: Path, stage: str = "sft") -> Gradient:
    """The gradient of a stage's last step, which must have been taken under `REVEALING`."""
    weights = load_file(run / stage / "adapter/adapter_model.safetensors")
    return {name: -weight / (1 - weight.abs()) for name, weight in weights.items()}


def peft_model(runs: Runs, start: Path) -> torch.nn.Module:
    """The base model in fp32, with the SFT adapter of the run folder `start`."""
    # Imported here because the imports take seconds, which `gpu-check` cannot spare.
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(runs.settings["model.name"], dtype=torch.float32)
    return PeftModel.from_pretrained(base, start / "sft/adapter", is_trainable=True)


def peft_gradient(model: torch.nn.Module, samples: list[dict[str, Any]]) -> Gradient:
    """The gradient of the mean cross-entropy over all trained tokens, in fp32 on the CPU.

    The softmax alone is in fp64. In fp32, libtorch's sum loses the many small terms of a confident
    model, and that error alone moves SmolLM2's gradient by up to 3e-4.
    """
    target_count = sum(sum(sample["trained"]) for sample in samples)
    for sample in samples:
        ids = torch.tensor(sample["input_ids"])  # [tokens]
        is_target = torch.tensor(sample["trained"][1:]) > 0  # [tokens - 1]
        logits = model(ids[None]).logits[0, :-1][is_target].double()  # [targets, vocabulary]
        loss = cross_entropy(logits, ids[1:][is_target], reduction="sum") / target_count
        loss.backward()

    return {
        name.replace(".default", ""): weight.grad
        for name, weight in model.named_parameters()
        if weight.grad is not None
    }


def errors(ours: Gradient, expected: Gradient) -> tuple[float, float]:
    """The relative error of the worst matrix, and of the whole gradient. Any NaN gives NaN."""
    distances = torch.stack([(ours[name] - matrix).norm() for name, matrix in expected.items()])
    norms = torch.stack([matrix.norm() for matrix in expected.values()])
    return float((distances / norms).max()), float(distances.norm() / norms.norm())
