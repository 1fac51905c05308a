"""TRL's RL losses, and the SFT loss on a base in NF4, in FP8 and with YaRN.

    variants.py FOLDER

FOLDER is what training.py wrote for its random Qwen3. It gets the gradients. Losses are printed.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import save_file
from training import sft_loss
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer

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


def trl_loss(model, samples, options):
    """`GRPOTrainer._compute_loss` itself, on a stand-in for the trainer around it."""
    longest = max(len(sample["ids"]) for sample in samples)
    ids, mask = (
        torch.tensor([s[key] + [0] * (longest - len(s[key])) for s in samples])
        for key in ("ids", "weights")
    )
    mask = mask[:, 1:]

    def spread(key):
        values = torch.tensor([value for sample in samples for value in sample[key]])
        return torch.zeros_like(mask).masked_scatter(mask > 0, values)

    logprobs = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] * mask

    class Trainer(SimpleNamespace):
        def __getattr__(self, name):
            return None  # every other option is off

    trainer = Trainer(
        **options,
        model=model,
        args=Trainer(use_bias_correction_kl=True, steps_per_generation=1),
        accelerator=Accelerator(),
        top_entropy_quantile=1.0,
        current_gradient_accumulation_steps=1,
        use_vllm=True,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=2.0,
        _metrics=defaultdict(lambda: defaultdict(list)),
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, mask, None),
    )
    inputs = {
        "prompt_ids": ids[:, :1],
        "prompt_mask": torch.ones_like(mask[:, :1]),
        "completion_ids": ids[:, 1:],
        "completion_mask": mask,
        "advantages": torch.tensor([sample["advantage"] for sample in samples]),
        "old_per_token_logps": spread("old_logprobs"),
        "sampling_per_token_logps": spread("sampler_logprobs"),
        "ref_per_token_logps": spread("base_logprobs"),
        "num_items_in_batch": mask.sum(),
    }
    return GRPOTrainer._compute_loss(trainer, model, inputs)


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
    for name in [*LOSSES, "nf4", "fp8", "yarn"]:
        model = load(folder, name)
        loss = (
            trl_loss(model, samples, LOSSES[name]) if name in LOSSES else sft_loss(model, samples)
        )
        loss.backward()
        losses[name] = loss.item()
        trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
        gradients = {n.replace(".default", ""): p.grad for n, p in trained}
        save_file(gradients, folder / f"{name}_gradient.safetensors")
    print(json.dumps(losses))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
