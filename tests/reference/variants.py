"""Computes reference gradients for the RL losses, and for SFT with NF4, FP8 and YaRN.

    variants.py FOLDER

FOLDER is training.py's output for its random Qwen3. This script adds each variant's gradient to the
folder, and prints the losses.
"""

import json
import sys
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from training import logprobs, padded, save_gradient, sft_loss
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer
from trl_stand_in import loss_inputs, stand_in_trainer

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
PER_TOKEN = {"loss_type": "dapo", "importance_sampling_level": "token"}
PER_SEQUENCE = {"loss_type": "grpo", "importance_sampling_level": "sequence"}
# The options of TRL's GRPOTrainer for each RL loss.
LOSSES = {
    "grpo_kl": {**PER_TOKEN, "epsilon_low": 0.2, "epsilon_high": 0.28, "beta": 0.1},
    # For CISPO, TRL's `epsilon_high` is the bound itself.
    "cispo": {**PER_TOKEN, "loss_type": "cispo", "epsilon_low": 1, "epsilon_high": 1.5, "beta": 0},
    "gspo": {**PER_SEQUENCE, "epsilon_low": 3e-4, "epsilon_high": 4e-4, "beta": 0},
    "gspo_kl": {**PER_SEQUENCE, "epsilon_low": 3e-4, "epsilon_high": 0.01, "beta": 0.1},
}
ENTROPY_BONUS = {"_entropy_bonus_enabled": True, "entropy_coef": 0.3}
LOSSES |= {f"{name}_entropy": LOSSES[name] | ENTROPY_BONUS for name in ("cispo", "gspo")}
# Far below the usual threshold, because a random model's probabilities are all small.
DPPO_THRESHOLD = 1e-3
E4M3_MAX = 448


def trl_loss(model, samples, options):
    """The loss from TRL's own `GRPOTrainer._compute_loss`."""
    ids = padded(samples, "ids")  # [samples, tokens]
    mask = padded(samples, "weights")[:, 1:]  # [samples, tokens - 1]

    def at_trained_positions(key):
        """Spreads the samples' values for their trained tokens into a tensor shaped like `mask`."""
        values = torch.tensor([value for sample in samples for value in sample[key]])
        return torch.zeros_like(mask).masked_scatter(mask > 0, values)

    all_logprobs = model(ids).logits[:, :-1].log_softmax(-1)  # [samples, tokens - 1, vocabulary]
    token_logprobs = all_logprobs.gather(2, ids[:, 1:, None])[..., 0] * mask
    entropies = torch.distributions.Categorical(logits=all_logprobs).entropy()

    trainer = stand_in_trainer(token_logprobs, entropies, **options, model=model)
    inputs = loss_inputs(
        ids,
        mask,
        advantages=torch.tensor([sample["advantage"] for sample in samples]),
        old_logprobs=at_trained_positions("old_logprobs"),
        sampler_logprobs=at_trained_positions("sampler_logprobs"),
        reference_logprobs=at_trained_positions("base_logprobs"),
    )
    return GRPOTrainer._compute_loss(trainer, model, inputs)


def dppo_loss(model, samples):
    """DPPO, which TRL 1.20 lacks: a binary total-variation mask on a truncated importance weight.

    Returns the loss and the number of masked tokens.
    """
    token_losses = []
    masked_count = 0
    for sample in samples:
        trainer_logprobs = logprobs(model, sample)
        sampler_logprobs = torch.tensor(sample["sampler_logprobs"])
        advantage = sample["advantage"]

        # Mask a token whose probability has already moved far in its advantage's direction.
        moved = trainer_logprobs.exp() - sampler_logprobs.exp()
        is_masked = moved > DPPO_THRESHOLD if advantage > 0 else moved < -DPPO_THRESHOLD
        masked_count += is_masked.sum().item()

        importance_weight = (trainer_logprobs - sampler_logprobs).exp().clamp(max=2.0).detach()
        # The ratio's value is 1, and its gradient is that of the log-probability.
        ratio = (trainer_logprobs - trainer_logprobs.detach()).exp()
        token_losses.append(-advantage * importance_weight * ~is_masked * ratio)
    return torch.cat(token_losses).mean(), masked_count


def round_to_fp8(x):
    """Rounds each row to E4M3 under its own scale. The gradient passes straight through."""
    scale = x.detach().abs().amax(-1, keepdim=True) / E4M3_MAX
    rounded = (x.detach() / scale).to(torch.float8_e4m3fn).float() * scale
    return x + (rounded - x.detach())


def load_model(folder, variant):
    """The model with its adapter. The variants `nf4`, `fp8` and `yarn` change the base model."""
    options = {"rope_parameters": {**YARN, "rope_theta": 1e6}} if variant == "yarn" else {}
    base = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32, **options)

    for module in base.model.layers.modules():
        if not isinstance(module, torch.nn.Linear):
            continue
        if variant == "fp8":
            module.weight.data = round_to_fp8(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: round_to_fp8(*inputs))
        elif variant == "nf4":
            # One block to a row: bitsandbytes' CPU kernel is wrong if a block spans two rows.
            blocks = module.weight.data.view(-1, 64)
            blocks.copy_(dequantize_4bit(*quantize_4bit(blocks, blocksize=64, quant_type="nf4")))
    return PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)


def main(folder):
    samples = json.loads((folder / "samples.json").read_text())
    losses = {}
    for variant in [*LOSSES, "dppo", "nf4", "fp8", "yarn"]:
        model = load_model(folder, variant)
        if variant == "dppo":
            loss, losses["dppo_masked"] = dppo_loss(model, samples)
        elif variant in LOSSES:
            loss = trl_loss(model, samples, LOSSES[variant])
        else:
            loss = sft_loss(model, samples)

        loss.backward()
        losses[variant] = loss.item()
        save_gradient(model, folder / f"{variant}_gradient.safetensors")
    print(json.dumps(losses))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
