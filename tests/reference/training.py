"""Computes reference results with transformers, peft and torch, for the Rust tests to match.

    training.py OUT [MODEL]

Without MODEL, a small random Qwen3 is made in OUT/model. OUT gets a random adapter, the gradients
of the SFT and GRPO losses, and the adapter after three AdamW steps. The samples are printed.
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM


def make_qwen3(folder):
    """Writes a sharded, untied Qwen3 with grouped-query heads whose size is not hidden / heads."""
    config = Qwen3Config(
        vocab_size=311,
        hidden_size=48,
        intermediate_size=80,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=2048,
        initializer_range=0.15,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    model = Qwen3ForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size="100KB")


def make_samples(vocab_size, groups):
    """Random samples. Each group is a prompt's length, and the lengths of its completions.

    A completion has two trained turns, with an untrained tool result between them.
    """
    samples = []
    for prompt_length, lengths in groups:
        prompt = torch.randint(vocab_size, (prompt_length,)).tolist()
        for length in lengths:
            third = length // 3
            weights = [1.0] * third + [0.0] * third + [1.0] * (length - 2 * third - 1) + [0.0]
            ids = prompt + torch.randint(vocab_size, (length,)).tolist()
            samples.append({"ids": ids, "weights": [0.0] * prompt_length + weights})
    return samples


def logprobs(model, sample):
    """The log-probabilities of the sample's trained tokens."""
    ids = torch.tensor(sample["ids"])  # [tokens]
    logits = model(ids[None]).logits[0, :-1]  # [tokens - 1, vocabulary]
    token_logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]  # [tokens - 1]
    return token_logprobs[torch.tensor(sample["weights"][1:]) > 0]


def padded(samples, key):
    """The samples' `ids` or `weights` as one tensor, [samples, tokens], padded with zeros."""
    longest = max(len(sample["ids"]) for sample in samples)
    return torch.tensor([sample[key] + [0] * (longest - len(sample[key])) for sample in samples])


def sft_loss(model, samples):
    """transformers' own loss, over one padded batch."""
    ids = padded(samples, "ids")
    labels = ids.masked_fill(padded(samples, "weights") == 0, -100)
    return model(ids, labels=labels).loss


def grpo_loss(model, samples):
    """PPO's clipped objective with truncated importance sampling, averaged over all tokens."""
    token_losses = []
    for sample in samples:
        old_logprobs = torch.tensor(sample["old_logprobs"])
        sampler_logprobs = torch.tensor(sample["sampler_logprobs"])
        advantage = sample["advantage"]

        ratio = (logprobs(model, sample) - old_logprobs).exp()
        importance_weight = (old_logprobs - sampler_logprobs).exp().clamp(max=2.0)
        objective = torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
        token_losses.append(-importance_weight * objective)
    return torch.cat(token_losses).mean()


def trainable_weights(model):
    """The LoRA matrices, by their names in an adapter file."""
    return {
        name.replace(".default", ""): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def save_gradient(model, path):
    save_file({name: weight.grad for name, weight in trainable_weights(model).items()}, path)


def add_random_adapter(base):
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    for name, weight in trainable_weights(model).items():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)
    return model


def add_rl_fields(model, samples):
    for index, sample in enumerate(samples):
        current = logprobs(model, sample).detach()
        sample["logprobs"] = current.tolist()
        sample["advantage"] = [0.75, -0.25, -0.5][index % 3]
        # The noise is large enough to reach both clipping bounds and the importance weight's cap.
        sample["old_logprobs"] = (current + 0.3 * torch.randn_like(current)).tolist()
        sample["sampler_logprobs"] = (current + 0.6 * torch.randn_like(current)).tolist()


def take_adamw_steps(model, samples):
    """Takes an SFT step on each sample. Returns the gradient norms before clipping."""
    weights = list(trainable_weights(model).values())
    optimizer = torch.optim.AdamW(weights, lr=1e-3, weight_decay=0.1)
    norms = []
    for sample in samples:
        optimizer.zero_grad()
        sft_loss(model, [sample]).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(weights, 0.5).item())
        optimizer.step()
    return norms


def main(out, model_folder=None):
    torch.manual_seed(0)
    out = Path(out)
    groups = [(40, [9, 20]), (5, [12])]
    if model_folder is None:
        model_folder = out / "model"
        make_qwen3(model_folder)
        # Lengths on both sides of every block size and kernel switch in the Rust code.
        groups += [(150, [140, 30, 6]), (1000, [60, 9]), (3, [1100])]

    base = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    result = {"model": str(model_folder), "parameters": base.num_parameters()}
    samples = make_samples(base.config.vocab_size, groups)
    for sample in samples:
        sample["base_logprobs"] = logprobs(base, sample).tolist()

    model = add_random_adapter(base)
    model.save_pretrained(out / "adapter")
    add_rl_fields(model, samples)

    for name, loss_function in [("sft", sft_loss), ("grpo", grpo_loss)]:
        model.zero_grad()
        loss = loss_function(model, samples)
        loss.backward()
        result[f"{name}_loss"] = loss.item()
        save_gradient(model, out / f"{name}_gradient.safetensors")

    result["grad_norms"] = take_adamw_steps(model, samples[:3])
    model.save_pretrained(out / "stepped")

    (out / "samples.json").write_text(json.dumps(samples))
    print(json.dumps({**result, "samples": samples}))


if __name__ == "__main__":
    main(*sys.argv[1:])
