"""The machine that `gpu-check` runs on, and the context that each check receives."""

import hashlib
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import torch
from command import CheckError, Runs, Settings
from gpu_results import Results
from report import Report
from workloads import GIB, write_description, write_empty_model


@dataclass(frozen=True)
class Machine:
    card: str
    gpus: int
    memory_bytes: int
    has_fp8: bool
    # The path of a Python interpreter that has vLLM.
    vllm: str | None

    @classmethod
    def find(cls, vllm: str | None) -> Self:
        """Inspects the GPUs without creating a CUDA context, which would take GPU memory."""
        if not torch.cuda.is_available():
            raise CheckError(
                "there is no CUDA device here\nhint: scripts/null-gpu provides a mock of one"
            )
        card = torch.cuda.get_device_properties(0)
        has_fp8 = (card.major, card.minor) >= (8, 9)
        if vllm is None and find_spec("vllm"):
            vllm = sys.executable
        return cls(card.name, torch.cuda.device_count(), card.total_memory, has_fp8, vllm)

    def reason_to_skip(self, settings: Settings, is_whole_model: bool) -> str | None:
        """Why this machine cannot run a check with these settings, or None if it can."""
        # The whole model is Qwen3-14B in bf16, trained on a sample of 32,768 tokens.
        if is_whole_model and self.memory_bytes <= 75 * GIB:
            return "the check needs an 80 GB card"
        if settings.get("model.quantization") == "fp8" and not self.has_fp8:
            return "FP8 products need sm_89 or later"
        if len(settings.get("devices.sft", [])) > self.gpus:
            return "NCCL needs two GPUs"
        return None

    def is_null(self) -> bool:
        return self.card.startswith("Null")

    def identity(self) -> dict[str, str]:
        """The card, torch and build of arc-train. Calls can share results only if these match."""
        spec = find_spec("arc_train")
        assert spec and spec.origin
        package = Path(spec.origin).parent
        files = sorted([*package.rglob("*.py"), *package.glob("*.so")])
        build = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
        return {"card": self.card, "torch": str(torch.__version__), "build": build}

    def __str__(self) -> str:
        text = f"{self.gpus} x {self.card}, with torch {torch.__version__}"
        if self.is_null():
            text += ". Nothing runs on a null GPU, so its speeds mean nothing"
        return text


@dataclass(frozen=True)
class CheckContext:
    """What a check works with: the machine, folders, and settings for the models."""

    # The name of the check.
    check: str
    machine: Machine
    # A folder that is deleted after the check.
    scratch: Path
    # The folder that gpu_references.py writes.
    references: Path
    # The results so far, including those of earlier checks.
    results: Results

    @property
    def log(self) -> Path:
        """The file that receives the stderr of the check's commands."""
        return self.results.folder / f"{self.check}.log"

    def skips(self, report: Report, settings: Settings, is_whole_model: bool = False) -> bool:
        """Whether the machine cannot run the check. If so, also reports the reason."""
        reason = self.machine.reason_to_skip(settings, is_whole_model)
        if reason:
            report.say("NOT CHECKED", self.check, reason)
        return reason is not None

    def runs(self, model: Path) -> Runs:
        offline = {"HF_HUB_OFFLINE": "1"}
        # A check is for one GPU unless it lists more, however many the machine has.
        settings = {"model.name": model, "devices.sft": [0], "devices.rl": [0], "devices.eval": [0]}
        return Runs(self.scratch, settings, environment=offline, log=self.log)

    def qwen3_14b(self, layers: int = 40) -> Runs:
        """Qwen3-14B's shape, with random weights drawn on the GPU and a byte-level tokenizer."""
        description = write_description(self.scratch / "description")
        model = write_empty_model(description, self.scratch / "model", num_hidden_layers=layers)
        return self.runs(model) | {"model.dtype": "bf16", "lora.rank": 32}
