"""Uses arc-train's masks and reward inside TRL: SFT on traces, then single-turn GRPO on tasks.

python examples/trl_training.py MODEL TRACES TASKS --out runs/trl
"""

import argparse
import json
from pathlib import Path
from typing import Any

import arc_train
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

UNTRAINED = -100


def sft_dataset(masker: arc_train.Masker, traces: list[arc_train.Trace]) -> Dataset:
    """Tokenized and masked rows, which TRL uses as they are, without applying a chat template."""
    rows = []
    for masked in map(masker.mask, traces):
        tokens = zip(masked["input_ids"], masked["trained"], strict=True)
        labels = [token if is_trained else UNTRAINED for token, is_trained in tokens]
        rows.append({"input_ids": masked["input_ids"], "labels": labels})
    return Dataset.from_list(rows)


def grpo_dataset(tasks: list[arc_train.Task], prompt: str) -> Dataset:
    """A prompt for each task. The `task` column carries the task to the reward function."""

    def row(task: arc_train.Task) -> dict[str, Any]:
        request = arc_train.prompt(task, prompt=prompt, python="none")
        return {"prompt": [{"role": "user", "content": request}], "task": json.dumps(task)}

    return Dataset.from_list([row(task) for task in tasks])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "traces", "tasks"):
        parser.add_argument(name)
    parser.add_argument("--out", type=Path, default=Path("runs/trl"))
    parser.add_argument("--prompt", choices=["full", "brief"], default="full")
    parser.add_argument("--sft-steps", type=int, default=100)
    parser.add_argument("--grpo-steps", type=int, default=100)
    parser.add_argument("--learning-rate", type=float, default=1e-5, help="the rate for SFT")
    parser.add_argument("--max-completion", type=int, default=1024)
    options = parser.parse_args()

    masker = arc_train.Masker(options.model)
    sandbox = arc_train.Sandbox()
    model = AutoModelForCausalLM.from_pretrained(options.model)
    tokenizer = AutoTokenizer.from_pretrained(options.model, eos_token="<|im_end|>")
    tokenizer.chat_template = masker.chat_template
    has_gpu = torch.cuda.is_available()
    shared = {"use_cpu": not has_gpu, "bf16": has_gpu, "logging_steps": 1, "report_to": []}

    sft_config = SFTConfig(
        options.out / "sft",
        max_steps=options.sft_steps,
        learning_rate=options.learning_rate,
        max_length=None,
        **shared,
    )
    traces = sft_dataset(masker, arc_train.load_traces(options.traces))
    SFTTrainer(model, sft_config, train_dataset=traces, processing_class=tokenizer).train()

    def exact_match(completions: list[Any], task: list[str], **_: object) -> list[float]:
        """Runs each completion's program in the sandbox, and grades it on the task."""
        answers = [turns[-1]["content"].rpartition("</think>")[2] for turns in completions]
        return [
            sandbox.grade(answer, json.loads(task_json))["reward"]
            for answer, task_json in zip(answers, task, strict=True)
        ]

    grpo_config = GRPOConfig(
        options.out / "grpo",
        max_steps=options.grpo_steps,
        max_completion_length=options.max_completion,
        log_completions=True,
        **shared,
    )
    prompts = grpo_dataset(arc_train.load_tasks(options.tasks), options.prompt)
    GRPOTrainer(
        model, exact_match, grpo_config, train_dataset=prompts, processing_class=tokenizer
    ).train()


if __name__ == "__main__":
    main()
