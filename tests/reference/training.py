"""What transformers, peft and torch compute, for the Rust tests to compare with.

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
    """Sharded and untied, with grouped heads whose size is not hidden / heads."""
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


def make_samples(vocabulary, groups):
    """Groups that share a prompt. Each sample has two trained turns around an untrained result."""
    samples = []
    for prompt_length, lengths in groups:
        prompt = torch.randint(vocabulary, (prompt_length,)).tolist()
        for length in lengths:
            third = length // 3
            weights = [1.0] * third + [0.0] * third + [1.0] * (length - 2 * third - 1) + [0.0]
            ids = prompt + torch.randint(vocabulary, (length,)).tolist()
            samples.append({"ids": ids, "weights": [0.0] * prompt_length + weights})
    return samples


def logprobs(model, sample):
    ids = torch.tensor(sample["ids"])
    every = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return every[torch.tensor(sample["weights"][1:]) > 0]


def sft_loss(model, samples):
    """transformers' own loss, over one padded batch."""
    longest = max(len(sample["ids"]) for sample in samples)

    def padded(key):
        return torch.tensor([s[key] + [0] * (longest - len(s[key])) for s in samples])

    ids = padded("ids")
    return model(ids, labels=ids.masked_fill(padded("weights") == 0, -100)).loss


def grpo_loss(model, samples):
    terms = []
    for sample in samples:
        old, advantage = torch.tensor(sample["old_logprobs"]), sample["advantage"]
        ratio = (logprobs(model, sample) - old).exp()
        weight = (old - torch.tensor(sample["sampler_logprobs"])).exp().clamp(max=2.0)
        terms.append(-weight * torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage))
    return torch.cat(terms).mean()


def main(out, folder=None):
    torch.manual_seed(0)
    out = Path(out)
    groups = [(40, [9, 20]), (5, [12])]
    if folder is None:
        folder = out / "model"
        make_qwen3(folder)
        # Lengths on both sides of every block size and kernel switch in the Rust code.
        groups += [(150, [140, 30, 6]), (1000, [60, 9]), (3, [1100])]
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    result = {"model": str(folder), "parameters": base.num_parameters()}
    samples = make_samples(base.config.vocab_size, groups)
    for sample in samples:
        sample["base_logprobs"] = logprobs(base, sample).tolist()

    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    trained = {n.replace(".default", ""): p for n, p in model.named_parameters() if p.requires_grad}
    for name, weight in trained.items():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)
    model.save_pretrained(out / "adapter")
    for index, sample in enumerate(samples):
        own = logprobs(model, sample).detach()
        sample["logprobs"] = own.tolist()
        sample["advantage"] = [0.75, -0.25, -0.5][index % 3]
        # Far enough apart that both clips and the cap come into play.
        sample["old_logprobs"] = (own + 0.3 * torch.randn_like(own)).tolist()
        sample["sampler_logprobs"] = (own + 0.6 * torch.randn_like(own)).tolist()

    for name, loss_of in [("sft", sft_loss), ("grpo", grpo_loss)]:
        model.zero_grad()
        loss = loss_of(model, samples)
        loss.backward()
        result[f"{name}_loss"] = loss.item()
        save_file({n: p.grad for n, p in trained.items()}, out / f"{name}_gradient.safetensors")

    optimizer = torch.optim.AdamW(trained.values(), lr=1e-3, weight_decay=0.1)
    result["grad_norms"] = []
    for sample in samples[:3]:
        optimizer.zero_grad()
        sft_loss(model, [sample]).backward()
        result["grad_norms"].append(torch.nn.utils.clip_grad_norm_(trained.values(), 0.5).item())
        optimizer.step()
    model.save_pretrained(out / "stepped")
    (out / "samples.json").write_text(json.dumps(samples))
    print(json.dumps({**result, "samples": samples}))


if __name__ == "__main__":
    main(*sys.argv[1:])
