"""TRL's RL losses, and the SFT loss on a base in NF4, in FP8 and with YaRN.

    variants.py FOLDER

FOLDER is what training.py wrote for its random Qwen3. It gets the gradients. Losses are printed.
"""

import json
import sys
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import save_file
from training import logprobs, sft_loss
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer
from trl_stand_in import inputs_of, stand_in

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TOKENS = {"loss_type": "dapo", "importance_sampling_level": "token"}
EPISODES = {"loss_type": "grpo", "importance_sampling_level": "sequence"}
LOSSES = {
    "grpo_kl": {**TOKENS, "epsilon_low": 0.2, "epsilon_high": 0.28, "beta": 0.1},
    # For CISPO, TRL's `epsilon_high` is the bound itself.
    "cispo": {**TOKENS, "loss_type": "cispo", "epsilon_low": 1, "epsilon_high": 1.5, "beta": 0},
    "gspo": {**EPISODES, "epsilon_low": 3e-4, "epsilon_high": 4e-4, "beta": 0},
    "gspo_kl": {**EPISODES, "epsilon_low": 3e-4, "epsilon_high": 0.01, "beta": 0.1},
}
BONUS = {"_entropy_bonus_enabled": True, "entropy_coef": 0.3}
LOSSES |= {f"{name}_entropy": LOSSES[name] | BONUS for name in ("cispo", "gspo")}
# A random model's probabilities are all small.
MOST_MOVED = 1e-3


def trl_loss(model, samples, options):
    longest = max(len(sample["ids"]) for sample in samples)
    ids, mask = (
        torch.tensor([s[key] + [0] * (longest - len(s[key])) for s in samples])
        for key in ("ids", "weights")
    )
    mask = mask[:, 1:]

    def spread(key):
        values = torch.tensor([value for sample in samples for value in sample[key]])
        return torch.zeros_like(mask).masked_scatter(mask > 0, values)

    every = model(ids).logits[:, :-1].log_softmax(-1)
    chosen = every.gather(2, ids[:, 1:, None])[..., 0] * mask
    entropies = torch.distributions.Categorical(logits=every).entropy()
    advantages = torch.tensor([sample["advantage"] for sample in samples])
    lists = map(spread, ["old_logprobs", "sampler_logprobs", "base_logprobs"])
    trainer = stand_in(chosen, entropies, **options, model=model)
    return GRPOTrainer._compute_loss(trainer, model, inputs_of(ids, mask, advantages, *lists))


def dppo_loss(model, samples):
    """The binary total-variation mask on a truncated importance weight. TRL 1.20 has none."""
    terms, masks = [], []
    for sample in samples:
        ours, theirs = logprobs(model, sample), torch.tensor(sample["sampler_logprobs"])
        moved = ours.exp() - theirs.exp()
        masks.append(moved > MOST_MOVED if sample["advantage"] > 0 else moved < -MOST_MOVED)
        weight = (ours - theirs).exp().clamp(max=2.0).detach()
        terms.append(-sample["advantage"] * weight * ~masks[-1] * (ours - ours.detach()).exp())
    return torch.cat(terms).mean(), torch.cat(masks).sum().item()


def in_fp8(x):
    """Each row rounded to E4M3 under its own scale. The gradient passes straight through."""
    scale = x.detach().abs().amax(-1, keepdim=True) / 448
    return x + ((x.detach() / scale).to(torch.float8_e4m3fn).float() * scale - x.detach())


def load(folder, name):
    options = {"rope_parameters": {**YARN, "rope_theta": 1e6}} if name == "yarn" else {}
    base = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32, **options)
    for module in base.model.layers.modules():
        if isinstance(module, torch.nn.Linear) and name == "fp8":
            module.weight.data = in_fp8(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: in_fp8(*inputs))
        if isinstance(module, torch.nn.Linear) and name == "nf4":
            # Its CPU kernel goes wrong where a block spans two rows.
            blocks = module.weight.data.view(-1, 64)
            blocks.copy_(dequantize_4bit(*quantize_4bit(blocks, blocksize=64, quant_type="nf4")))
    return PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)


def main(folder):
    samples = json.loads((folder / "samples.json").read_text())
    losses = {}
    for name in [*LOSSES, "dppo", "nf4", "fp8", "yarn"]:
        model = load(folder, name)
        if name == "dppo":
            loss, losses["dppo_masked"] = dppo_loss(model, samples)
        elif name in LOSSES:
            loss = trl_loss(model, samples, LOSSES[name])
        else:
            loss = sft_loss(model, samples)
        loss.backward()
        losses[name] = loss.item()
        trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
        gradients = {n.replace(".default", ""): p.grad for n, p in trained}
        save_file(gradients, folder / f"{name}_gradient.safetensors")
    print(json.dumps(losses))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
