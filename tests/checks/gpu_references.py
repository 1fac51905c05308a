"""Writes a small model, an adapter, traces and their gradients, for `gpu-check` to compare with.

    gpu_references.py FOLDER

scripts/gpu-bundle runs this script on a CPU, so that the references cost no time on a GPU machine.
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

# The heads are like Qwen3-14B's: 128 wide, with five query heads to each key/value head. No other
# width is a power of two.
SMALL = {
    "hidden_size": 320,
    "intermediate_size": 544,
    "num_hidden_layers": 2,
    "vocab_size": 1001,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
}
# Both the shared prompt and the rest of the last trace are long enough to use cuDNN's attention.
LENGTHS = [1701, 1810, 2331]
LORA = {"lora.rank": 8, "lora.alpha": 16}


@dataclass(frozen=True)
class Case:
    """The inputs of one reference gradient: a file of traces, and settings for the base model."""

    traces: str
    settings: Settings = field(default_factory=dict)

    def settings_in(self, references: Path) -> Settings:
        """All settings for this case, given the folder of references."""
        files = {"model.name": references / "model", "sft.data": references / self.traces}
        return files | LORA | self.settings


CASES = {
    # Traces with different prompts, and traces that share one prompt.
    "apart": Case("apart.jsonl"),
    "shared": Case("shared.jsonl"),
    "nf4": Case("shared.jsonl", {"model.quantization": "nf4", "model.yarn.factor": 2}),
    "fp8": Case("shared.jsonl", {"model.quantization": "fp8"}),
}


def write_references(
    out: Path, sizes: dict[str, int] = SMALL, lengths: list[int] = LENGTHS
) -> None:
    """Works in a temporary folder, so `out` is either complete or absent."""
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        folder = Path(scratch, "references").resolve()
        write_random_model(write_description(Path(scratch, "sizes")), folder / "model", **sizes)
        write_traces(folder / "apart.jsonl", lengths)
        write_traces(folder / "shared.jsonl", lengths, share_prompt=True)
        model = _write_adapter(folder / "model", folder / "adapter")

        for name, case in CASES.items():
            runs = Runs(folder.parent, case.settings_in(folder), environment=ON_CPU)
            if "model.quantization" in case.settings:
                # peft lacks our quantisation, so the reference is arc-train on a CPU, unfused.
                exact = {"model.dtype": "fp32", "model.kernels": "plain"}
                gradient = gradient_at(runs | exact, folder / "adapter")
            else:
                model.zero_grad()
                gradient = peft_gradient(model, runs.samples())
            save_file(gradient, folder / f"{name}.safetensors")
        folder.rename(out)


def _write_adapter(base: Path, out: Path) -> torch.nn.Module:
    """Writes an adapter with nonzero B matrices, so that the A matrices have a gradient too."""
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
