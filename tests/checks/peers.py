"""The other side of the benchmark: TRL, transformers and Jupyter, each with its quickest settings.

    peers.py MODEL ADAPTER

Like our side, it takes a piece of work as a line of JSON and answers with a line.
"""

import json
import os
import sys
import tempfile
import time
from typing import Any

import torch
from jupyter_client.manager import start_new_kernel
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from datasets import Dataset

Work = dict[str, Any]
MODEL, ADAPTER = sys.argv[1:]


class Clock(TrainerCallback):
    """Counts from the first step's start to the last one's end, and so leaves out the set-up."""

    started = ended = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.started = self.started or time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ended = time.perf_counter()


def load() -> PeftModel:
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    return PeftModel.from_pretrained(base, ADAPTER, is_trainable=True)


def settings(work: Work, folder: str) -> Work:
    """One sequence a pass, so that nothing is padded, and recomputing only if we do too."""
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": True,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": len(work["steps"][0]),
        "gradient_checkpointing": work["recompute"],
        "max_steps": len(work["steps"]),
        "learning_rate": work["learning_rate"],
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def train(trainer: SFTTrainer | GRPOTrainer) -> Work:
    clock = Clock()
    trainer.add_callback(clock)
    trainer.train()
    logged = [line for line in trainer.state.log_history if "loss" in line]
    steps = [{key: float(line[key]) for key in ("loss", "grad_norm")} for line in logged]
    return {"seconds": clock.ended - clock.started, "steps": steps}


def sft(work: Work, folder: str) -> Work:
    traces = [trace for step in work["steps"] for trace in step]
    labels = [
        [i if w else -100 for i, w in zip(t["ids"], t["trained"], strict=True)] for t in traces
    ]
    data = Dataset.from_dict({"input_ids": [trace["ids"] for trace in traces], "labels": labels})
    own: Work = {"max_length": None, "train_sampling_strategy": "sequential"}
    own["dataset_kwargs"] = {"skip_prepare_dataset": True}
    config = SFTConfig(**settings(work, folder), **own)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = load()
    for name, weight in model.named_parameters():
        if work.get("is_new") and "lora_B" in name:
            weight.data.zero_()
    return train(SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer))


def update(work: Work, folder: str) -> Work:
    """The episodes are handed to it, so its step is the update alone."""
    (episodes,) = work["steps"]
    start = episodes[0]["trained"].index(1)

    def given(*_: object) -> Work:
        return {
            "prompt_ids": [episode["ids"][:start] for episode in episodes],
            "completion_ids": [episode["ids"][start:] for episode in episodes],
            "env_mask": [episode["trained"][start:] for episode in episodes],
            "logprobs": None,
        }

    def reward(**_: object) -> list[float | None]:
        return [episode["advantage"] for episode in episodes]

    own: Work = {"num_generations": len(episodes), "scale_rewards": "none", "loss_type": "dapo"}
    data = Dataset.from_dict({"prompt": ["given"]})
    trainer = GRPOTrainer(
        load(),
        reward,
        GRPOConfig(**settings(work, folder), **own, max_completion_length=len(episodes[0]["ids"])),
        train_dataset=data,
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        rollout_func=given,
    )
    return train(trainer)


@torch.inference_mode()
def rollout(work: Work, _: str) -> Work:
    """With the adapter merged beforehand, one batch, and the cache kept from turn to turn."""
    model: Any = load().merge_and_unload().eval()
    ids, cache, sampled = torch.tensor(work["prompts"]), None, 0
    result = torch.tensor(work["result"]).expand(len(ids), -1)
    whole = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "eos_token_id": None}
    started = time.perf_counter()
    for _turn in range(work["turns"]):
        lengths = {"attention_mask": torch.ones_like(ids), "max_new_tokens": work["sampled"][0]}
        turn = model.generate(
            ids, past_key_values=cache, return_dict_in_generate=True, **lengths, **whole
        )
        sampled += turn.sequences.numel() - ids.numel()
        ids, cache = torch.cat([turn.sequences, result], 1), turn.past_key_values
    return {"seconds": time.perf_counter() - started, "sampled": sampled}


def sandbox(work: Work, folder: str) -> Work:
    printed: list[str] = []

    def keep(message: Work) -> None:
        printed.extend(message["content"].get("data", {}).values())

    started = time.perf_counter()
    for _ in range(work["sessions"]):
        manager, client = start_new_kernel(cwd=folder)
        for cell in work["cells"]:
            client.execute_interactive(cell, output_hook=keep)
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return {"seconds": time.perf_counter() - started, "printed": printed[-1]}


def matmul(work: Work, _: str) -> Work:
    """The best of many large products."""
    a, b, times = torch.randn(2048, 2048).bfloat16(), torch.randn(2048, 2048).bfloat16(), []
    for _repeat in range(30):
        started = time.perf_counter()
        a @ b
        times.append(time.perf_counter() - started)
    return {"flops": 2 * 2048**3 / min(times), "threads": torch.get_num_threads()}


if __name__ == "__main__":
    # The libraries print too.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    kinds = {each.__name__: each for each in (sft, update, rollout, sandbox, matmul)}
    for work in map(json.loads, sys.stdin):
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(kinds[work["kind"]](work, folder)), file=answers)
