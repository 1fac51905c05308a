"""The peers' side of `scripts/bench`: TRL, transformers and Jupyter, with their fastest settings.

    peers.py MODEL ADAPTER

Like arc-train's side, this script reads one workload per line of JSON, and answers with one line.
"""

import json
import os
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from jupyter_client.manager import start_new_kernel
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

Work = dict[str, Any]

MODEL, ADAPTER = sys.argv[1:]
IGNORED_LABEL = -100


class Clock(TrainerCallback):
    """Times from the start of the first step to the end of the last, leaving out the set-up."""

    started = 0.0
    ended = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        if not self.started:
            self.started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ended = time.perf_counter()


def load_model() -> PeftModel:
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    return PeftModel.from_pretrained(base, ADAPTER, is_trainable=True)


def training_arguments(work: Work, folder: str) -> Work:
    """A micro-batch is one sequence, so nothing is padded. Gradient checkpointing is on only if
    arc-train uses it too."""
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


def timed_training(trainer: SFTTrainer | GRPOTrainer) -> Work:
    clock = Clock()
    trainer.add_callback(clock)
    trainer.train()

    logged = [line for line in trainer.state.log_history if "loss" in line]
    steps = [{key: float(line[key]) for key in ("loss", "grad_norm")} for line in logged]
    return {"seconds": clock.ended - clock.started, "steps": steps}


def labels_of(trace: Work) -> list[int]:
    tokens = zip(trace["ids"], trace["trained"], strict=True)
    return [token if is_trained else IGNORED_LABEL for token, is_trained in tokens]


def sft(work: Work, folder: str) -> Work:
    traces = [trace for batch in work["steps"] for trace in batch]
    data = Dataset.from_dict(
        {
            "input_ids": [trace["ids"] for trace in traces],
            "labels": [labels_of(trace) for trace in traces],
        }
    )
    config = SFTConfig(
        **training_arguments(work, folder),
        max_length=None,
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    model = load_model()
    if work.get("is_new"):
        # arc-train starts this workload from a new adapter, whose B matrices are zero.
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.zero_()
    return timed_training(SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer))


def update(work: Work, folder: str) -> Work:
    """One GRPO step. The trainer is handed finished episodes, so only the update is timed."""
    (episodes,) = work["steps"]
    prompt_length = episodes[0]["trained"].index(1)

    def given_episodes(*_: object) -> Work:
        return {
            "prompt_ids": [episode["ids"][:prompt_length] for episode in episodes],
            "completion_ids": [episode["ids"][prompt_length:] for episode in episodes],
            "env_mask": [episode["trained"][prompt_length:] for episode in episodes],
            "logprobs": None,
        }

    def reward(**_: object) -> list[float | None]:
        # The advantages have a mean of 0, so as unscaled rewards they give themselves back.
        return [episode["advantage"] for episode in episodes]

    model = load_model()
    config = GRPOConfig(
        **training_arguments(work, folder),
        num_generations=len(episodes),
        scale_rewards="none",
        loss_type="dapo",
        max_completion_length=len(episodes[0]["ids"]),
    )
    trainer = GRPOTrainer(
        model,
        reward,
        config,
        train_dataset=Dataset.from_dict({"prompt": ["given"]}),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        rollout_func=given_episodes,
    )
    return timed_training(trainer)


@torch.inference_mode()
def rollout(work: Work, folder: str) -> Work:
    """`generate` on one batch, with the adapter merged and the KV cache kept between turns."""
    model: Any = load_model().merge_and_unload().eval()
    ids = torch.tensor(work["prompts"])  # [episodes, tokens]
    tool_result = torch.tensor(work["result"]).expand(len(ids), -1)  # [episodes, result tokens]
    cache = None
    sampled = 0

    started = time.perf_counter()
    for _ in range(work["turns"]):
        turn = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=cache,
            return_dict_in_generate=True,
            max_new_tokens=work["sampled"][0],
            # Sample from the whole distribution, and never stop early.
            do_sample=True,
            top_k=0,
            top_p=1.0,
            temperature=1.0,
            eos_token_id=None,
        )
        sampled += turn.sequences.numel() - ids.numel()
        ids = torch.cat([turn.sequences, tool_result], 1)
        cache = turn.past_key_values
    return {"seconds": time.perf_counter() - started, "sampled": sampled}


def sandbox(work: Work, folder: str) -> Work:
    """Runs the cells in several new Jupyter kernels. Answers with the last cell's output."""
    outputs: list[str] = []

    def keep_output(message: Work) -> None:
        outputs.extend(message["content"].get("data", {}).values())

    started = time.perf_counter()
    for _ in range(work["sessions"]):
        manager, client = start_new_kernel(cwd=folder)
        for cell in work["cells"]:
            client.execute_interactive(cell, output_hook=keep_output)
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return {"seconds": time.perf_counter() - started, "printed": outputs[-1]}


def matmul(work: Work, folder: str) -> Work:
    """The machine's peak FLOP/s in bf16, from the fastest of many large matrix products."""
    size = 2048
    left = torch.randn(size, size).bfloat16()
    right = torch.randn(size, size).bfloat16()

    times = []
    for _ in range(30):
        started = time.perf_counter()
        left @ right
        times.append(time.perf_counter() - started)
    return {"flops": 2 * size**3 / min(times), "threads": torch.get_num_threads()}


RUNNERS = {"sft": sft, "update": update, "rollout": rollout, "sandbox": sandbox, "matmul": matmul}


def main() -> None:
    # The libraries print to stdout. Keep the real stdout for answers, and send the rest to stderr.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    for work in map(json.loads, sys.stdin):
        with tempfile.TemporaryDirectory() as folder:
            answer = RUNNERS[work["kind"]](work, folder)
            print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
