"""Writes a small model, an adapter, traces and their gradients, for `gpu-check` to compare with.

    gpu_references.py FOLDER

It runs on a CPU, when the bundle is built, so that no time on a GPU machine goes into it.
"""

import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from command import ON_CPU, Runs, Settings
from gradients import gradient_at, peft_gradient
from safetensors.torch import save_file
from workloads import PROJECTIONS, write_description, write_random_model, write_traces

# Qwen3-14B's heads, five to a group. No other width is a power of two.
SMALL = {"hidden_size": 320, "intermediate_size": 544, "num_hidden_layers": 2, "vocab_size": 1001}
SMALL |= {"num_attention_heads": 5, "num_key_value_heads": 1}
# The shared prompt, and the rest of the last trace, are long enough for cuDNN.
LENGTHS = [1701, 1810, 2331]
LORA = {"lora.rank": 8, "lora.alpha": 16}


@dataclass(frozen=True)
class Case:
    traces: str
    settings: Settings = field(default_factory=dict)

    def of(self, references: Path) -> Settings:
        """The settings that its gradient belongs to."""
        files = {"model.name": references / "model", "sft.data": references / self.traces}
        return files | LORA | self.settings


CASES = {
    "apart": Case("apart.jsonl"),
    "shared": Case("shared.jsonl"),
    "nf4": Case("shared.jsonl", {"model.quantization": "nf4", "model.yarn.factor": 2}),
    "fp8": Case("shared.jsonl", {"model.quantization": "fp8"}),
}


def write_references(
    out: Path, sizes: dict[str, int] = SMALL, lengths: list[int] = LENGTHS
) -> None:
    """`out` appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        folder = Path(scratch, "references").resolve()
        write_random_model(write_description(Path(scratch, "sizes")), folder / "model", **sizes)
        write_traces(folder / "apart.jsonl", lengths)
        write_traces(folder / "shared.jsonl", lengths, share_prompt=True)
        model = _write_adapter(folder / "model", folder / "adapter")

        for name, case in CASES.items():
            runs = Runs(folder.parent, case.of(folder), environment=ON_CPU)
            if "model.quantization" in case.settings:
                # peft lacks our quantisation, so the CPU's plain operators are the reference.
                exact = {"model.dtype": "fp32", "model.kernels": "plain"}
                gradient = gradient_at(runs | exact, folder / "adapter")
            else:
                model.zero_grad()
                gradient = peft_gradient(model, runs.samples())
            save_file(gradient, folder / f"{name}.safetensors")
        folder.rename(out)


def _write_adapter(base: Path, out: Path) -> torch.nn.Module:
    """Its `B` matrices are not zero, so the `A` matrices have a gradient too."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(r=LORA["lora.rank"], lora_alpha=LORA["lora.alpha"])
    config.target_modules = PROJECTIONS
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)
    model.save_pretrained(str(out))
    return model


if __name__ == "__main__":
    write_references(Path(sys.argv[1]))
