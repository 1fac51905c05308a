"""Parity, memory and speed of the installed arc-train on a CUDA machine, with random weights."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from workloads import (
    COMMAND,
    GIB,
    arguments,
    compare,
    description_of,
    metrics,
    write_random_model,
    write_traces,
)

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_window_layers": 3}
TASK = {"train": [{"input": [[1, 2]], "output": [[2, 1]]}], "test": [{"input": [[3, 4]]}]}


class Run:
    """A model, some traces, and the command on them."""

    def __init__(self, folder: Path, model: Path, tokens: int, batch_size: int) -> None:
        self.folder, self.model, self.run = folder, model, folder / "run"
        write_traces(folder / "traces.jsonl", tokens, batch_size)
        (folder / "task.json").write_text(json.dumps(TASK))
        (folder / "run.toml").write_text("")
        self.settings = {
            "run.dir": self.run,
            "model.name": model,
            "episode.max_tokens": tokens,
            "sft.data": folder / "traces.jsonl",
            "sft.steps": 3,
            "sft.batch_size": batch_size,
            "eval.tasks": folder / "task.json",
        }

    def __call__(self, *command: str, **settings: object) -> str:
        shutil.rmtree(self.run, ignore_errors=True)
        on_cpu = settings.pop("on_cpu", False)
        settings = self.settings | {key.replace("__", "."): v for key, v in settings.items()}
        line = [COMMAND, *command, *arguments(self.folder / "run.toml", settings)]
        env = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
        return subprocess.run(line, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    def gradients(self, **settings: object) -> torch.Tensor:
        """AdamW's running mean of three steps' gradients."""
        self("sft", **settings)
        return load_file(self.run / "sft/checkpoints/step-000003/optimizer.safetensors")["mean"]


def verdict(what: str, error: float, bound: float) -> bool:
    print(f"{'ok' if error < bound else 'FAILED'}: {what}: {error:.1e} (allowed {bound:.0e})")
    return error < bound


def check_parity(run: Run) -> list[bool]:
    """The CPU is the reference for gradients, as the test suite holds it to peft."""

    def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
        return float((ours - theirs).norm() / theirs.norm())

    exact: dict[str, object] = {"model__dtype": "fp32"}
    nf4 = exact | {"model__quantization": "nf4", "model__yarn__factor": 2}
    on_cpu, nf4_on_cpu = (run.gradients(on_cpu=True, **each) for each in (exact, nf4))
    cases: list[tuple[str, dict[str, object], torch.Tensor, float]] = [
        ("fp32", exact, on_cpu, 1e-3),
        ("fp32, offloaded", exact | {"trainer__offload": True}, on_cpu, 1e-3),
        ("fp32, not recomputed", exact | {"trainer__recompute": False}, on_cpu, 1e-3),
        ("NF4 and YaRN", nf4, nf4_on_cpu, 1e-3),
        ("bf16", {"model__dtype": "bf16"}, on_cpu, 1e-1),
    ]
    if torch.cuda.device_count() > 1:
        cases.append(("two ranks over NCCL", exact | {"devices__sft": [0, 1]}, on_cpu, 1e-3))
    else:
        print("NOT CHECKED: NCCL needs two GPUs")
    results = [
        verdict(f"gradients, {name}", distance(run.gradients(**settings), expected), bound)
        for name, settings, expected, bound in cases
    ]

    run("eval", eval__temperature=0, episode__max_tokens=700, **exact)
    model = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32)
    episode = json.loads((run.run / "eval/base/episodes.jsonl").read_text().split("\n")[0])
    ids, (start, end) = torch.tensor(episode["input_ids"]), episode["trained_spans"][0]
    with torch.no_grad():
        logits = model(ids[None]).logits[0, start - 1 : end - 1]
    regret = (logits.amax(1) - logits.gather(1, ids[start:end, None])[:, 0]).max()
    return [*results, verdict("greedy tokens against transformers' logits", float(regret), 1e-3)]


def check_size(run: Run, what: str, card_gib: int, **settings: object) -> bool:
    peak = json.loads(run("plan", "--json", **settings))["peaks"][0]
    run("sft", **settings)
    last = metrics(run.run, "sft")[-1]
    print(f"{what}: {last['tokens'] / last['seconds']:.0f} tokens a second")
    # torch counts its own allocations, and not CUDA's context.
    measured = last["peak_memory_bytes"] + peak["parts"]["process"]
    return compare(what, peak["bytes"], measured) and measured < card_gib * GIB


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "--model", default="Qwen/Qwen3-14B", help="has the 14B config and tokenizer"
    )
    parser.add_argument("--scratch", default=tempfile.gettempdir(), help="for 28 GiB of weights")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: there is no CUDA device here, and a CPU would prove nothing")

    description = description_of(options.model)
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder = Path(scratch).resolve()
        write_random_model(description, folder / "small", **SMALL)
        small = Run(folder, folder / "small", 1500, 3)
        if "GPU" not in json.loads(small("plan", "--json"))["runtime"]:
            sys.exit("error: torch sees a GPU, but arc-train runs on the CPU")
        print(torch.cuda.get_device_name(), "with torch", torch.__version__)
        results = check_parity(small)

        write_random_model(description, folder / "14b")
        run = Run(folder, folder / "14b", 8192, 1)
        results.append(check_size(run, "8,192 tokens in NF4", 24, model__quantization="nf4"))
        if torch.cuda.get_device_properties(0).total_memory > 75 * GIB:
            run = Run(folder, folder / "14b", 40_960, 1)
            results.append(check_size(run, "40,960 tokens in bf16", 79))
        else:
            print("NOT CHECKED: 40,960 tokens need an 80 GB card")
    print(f"{sum(results)} of {len(results)} checks passed")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
