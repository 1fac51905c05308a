"""Times SFT on a GPU in a peer (another trainer), with the settings that its own guide recommends.

    gpu_peer.py PEER MODEL RANK SAMPLES

PEER is a key of `PEERS`. Each step trains on one sample of the JSON file SAMPLES. The last line of
the output lists each step's tokens and speed.
"""

import importlib
import json
import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from command import Runs
from workloads import PROJECTIONS

# scripts/gpu-bundle puts the peers here, where they cannot disturb the other checks.
BUNDLED = Path(__file__).parents[2] / "peers"
# The Python package that each peer needs.
PEERS = {"transformers with peft": "trl", "TRL with Liger": "liger_kernel", "Unsloth": "unsloth"}
IGNORED_LABEL = -100


def is_installed(peer: str) -> bool:
    return PathFinder.find_spec(PEERS[peer], [str(BUNDLED), *sys.path]) is not None


def command(peer: str, runs: Runs, samples: list[dict[str, Any]]) -> list[str]:
    """The command line that takes a step on each sample, with the model and rank of `runs`."""
    path = runs.new_folder() / "samples.json"
    path.write_text(json.dumps(samples))
    arguments = [peer, runs.settings["model.name"], runs.settings["lora.rank"], path]
    return [sys.executable, __file__, *map(str, arguments)]


def load_model(peer: str, folder: str, rank: int, longest: int) -> Any:  # noqa: ANN401
    lora: dict[str, Any] = {"r": rank, "lora_alpha": rank, "target_modules": PROJECTIONS}
    if peer == "Unsloth":
        # Unsloth patches transformers and TRL, so it must be imported before them.
        fast = importlib.import_module("unsloth").FastLanguageModel
        model, _ = fast.from_pretrained(folder, max_seq_length=longest, load_in_4bit=False)
        return fast.get_peft_model(model, use_gradient_checkpointing="unsloth", **lora)

    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))


def labels_of(sample: dict[str, Any]) -> list[int]:
    tokens = zip(sample["input_ids"], sample["trained"], strict=True)
    return [token if is_trained else IGNORED_LABEL for token, is_trained in tokens]


def randomise_base_weights(model: Any) -> None:  # noqa: ANN401
    """The model's files hold zeros, which a GPU multiplies at a higher clock than real weights."""
    for name, weight in model.named_parameters():
        if "lora_" in name:
            continue
        if weight.dim() > 1:
            weight.data.normal_(std=0.02)
        else:
            weight.data.fill_(1)


def main(peer: str, folder: str, rank: str, samples_file: str) -> None:
    samples = json.loads(Path(samples_file).read_text())
    ids = [sample["input_ids"] for sample in samples]
    labels = [labels_of(sample) for sample in samples]
    model = load_model(peer, folder, int(rank), max(map(len, ids)))

    # These imports must follow `load_model`, in which Unsloth patches the libraries.
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    randomise_base_weights(model)

    # The start and the end of each step, alternately.
    times = []

    class Clock(TrainerCallback):
        def record_time(self, *_: object, **__: object) -> None:
            torch.cuda.synchronize()
            times.append(time.perf_counter())
            # A marker kernel, by whose name count_work.py finds the boundaries of a step.
            torch.cuda._sleep(1)
            print(f"{peer}: at {times[-1]:.3f} s", file=sys.stderr, flush=True)

        on_step_begin = on_step_end = record_time

    config = SFTConfig(
        output_dir=str(Path(samples_file).parent),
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
    print(json.dumps(steps))


if __name__ == "__main__":
    sys.path.insert(0, str(BUNDLED))
    # transformers would download kernels, and the machine may have no network.
    os.environ["USE_HUB_KERNELS"] = "NO"
    # transformers' Trainer would spread a step over every visible GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    main(*sys.argv[1:])
