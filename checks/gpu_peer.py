"""Times a peer's SFT steps, one sample each, with the settings that its own guide gives.

    gpu_peer.py PEER MODEL RANK SAMPLES OUT

PEER is "Unsloth", "TRL with Liger" or "TRL". OUT gets each step's tokens and speed.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

# scripts/gpu-bundle puts the peers here, where they cannot disturb the other checks.
BUNDLED = Path(__file__).parents[1] / "peers"
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def load(peer: str, folder: str, rank: int, longest: int) -> Any:  # noqa: ANN401
    lora: dict[str, Any] = {"r": rank, "lora_alpha": rank, "target_modules": PROJECTIONS}
    if peer == "Unsloth":
        # It patches transformers and TRL, and so must be imported before them.
        fast = importlib.import_module("unsloth").FastLanguageModel
        model, _ = fast.from_pretrained(folder, max_seq_length=longest, load_in_4bit=False)
        return fast.get_peft_model(model, use_gradient_checkpointing="unsloth", **lora)
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))


def main(peer: str, folder: str, rank: str, samples_file: str, out: str) -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" and peer != "Unsloth":
        # Some releases of TRL launch Triton kernels on a CPU too.
        os.environ["TRITON_INTERPRET"] = "1"
    samples = json.loads(Path(samples_file).read_text())
    ids = [sample["input_ids"] for sample in samples]
    labels = [
        [token if trained else -100 for token, trained in zip(row, sample["trained"], strict=True)]
        for row, sample in zip(ids, samples, strict=True)
    ]
    model = load(peer, folder, int(rank), max(map(len, ids)))

    import torch
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from datasets import Dataset

    times = []

    class Clock(TrainerCallback):
        def note(self, *_: object, **__: object) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

        on_step_begin = on_step_end = note

    config = SFTConfig(
        output_dir=str(Path(out).parent),
        use_cpu=not torch.cuda.is_available(),
        bf16=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        use_liger_kernel="Liger" in peer,
        save_strategy="no",
        report_to=[],
    )
    data = Dataset.from_dict({"input_ids": ids, "labels": labels})
    tokenizer = AutoTokenizer.from_pretrained(folder)
    trainer = SFTTrainer(model=model, args=config, train_dataset=data, processing_class=tokenizer)
    trainer.add_callback(Clock())
    trainer.train()
    steps = [
        {"tokens": len(row), "tokens_per_second": len(row) / (end - start)}
        for row, start, end in zip(ids, times[::2], times[1::2], strict=True)
    ]
    Path(out).write_text(json.dumps(steps))


if __name__ == "__main__":
    sys.path.insert(0, str(BUNDLED))
    main(*sys.argv[1:])
