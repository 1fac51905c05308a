"""The checks of `gpu-check` for decoding speed, in arc-train and in vLLM.

The model has Qwen3-14B's shape, and samples 64 episodes in 8 groups.
"""

import json
import random
from pathlib import Path

from command import Settings
from gpu_machine import CheckContext
from report import Report
from sampling import BARE, results
from workloads import write_empty_adapter

GROUPS = 8
GROUP_SIZE = 8
# The length of the prompt that a group shares.
SHARED_TOKENS = 3072
# A cell is one token. One example with each of these side lengths, plus a test input, gives a
# prompt of about `SHARED_TOKENS`.
SIDES = [30, 11]
# The tokens that each episode samples. On average, half of them are in the episode's context.
SAMPLED_TOKENS = 1024
# The ids of the ten digits in the byte-level tokenizer.
DIGIT_IDS = range(15, 25)


def check_decoding(report: Report, context: CheckContext, settings: Settings) -> None:
    if context.skips(report, settings, is_whole_model=True):
        return

    what = f"decoding with {settings or 'defaults'}"
    runs = context.qwen3_14b() | BARE | settings
    runs |= {
        "eval.tasks": _write_tasks(context.scratch / "groups.json"),
        "eval.temperature": 1,
        "eval.samples": GROUP_SIZE,
        "sampler.max_episodes": GROUPS * GROUP_SIZE,
        "episode.max_tokens": SHARED_TOKENS + SAMPLED_TOKENS,
        "episode.answer_tokens": 20,
    }
    # An adapter of zeros takes as long to apply as a trained adapter.
    adapter = write_empty_adapter(runs.settings["model.name"], context.scratch / "adapter", rank=32)

    runs = runs.with_model_from_the_hub()
    _, stats = results(runs.run("eval", arguments=[f"--checkpoint={adapter}"]))
    speed = stats["decode_tokens"] / stats["decode_seconds"]
    text = f"{speed:.0f} tokens a second, {stats['peak_episodes']} episodes at once"
    report.say("measured", what, text, {"tokens_per_second": speed})

    if settings.get("sampler.graphs", True):
        replayed = f"{stats['replayed_steps']} of {stats['steps']} steps replayed"
        report.judge(f"graphs in {what}", stats["replayed_steps"] > 0, replayed)


def check_vllm(report: Report, context: CheckContext, options: dict[str, str]) -> None:
    """Times vLLM without an adapter, and subtracts the time of a run that only prefills.

    `options` are further arguments of `vllm.LLM`.
    """
    if not context.machine.vllm:
        report.say("NOT CHECKED", "vLLM", "vLLM is not installed; see --vllm")
        return
    runs = context.qwen3_14b()
    if options.get("quantization") == "bitsandbytes":
        has_package = runs.complete([context.machine.vllm, "-c", "import bitsandbytes"])
        if has_package.returncode != 0:
            report.say("NOT CHECKED", "vLLM in NF4", "bitsandbytes is not installed beside vLLM")
            return

    rng = random.Random(0)
    prompts = [rng.choices(DIGIT_IDS, k=SHARED_TOKENS) for _ in range(GROUPS)] * GROUP_SIZE
    rollout = {"prompts": prompts, "turns": 1, "result": []}
    # A warm-up, a run that only prefills, and the whole rollout.
    workloads = [rollout | {"sampled": [count] * len(prompts)} for count in (2, 1, SAMPLED_TOKENS)]

    peer = Path(__file__).with_name("peer_vllm.py")
    line = [context.machine.vllm, str(peer), str(runs.settings["model.name"]), json.dumps(options)]
    printed = runs.output(line, "".join(json.dumps(work) + "\n" for work in workloads))

    _, prefill, whole = map(json.loads, printed.splitlines())
    speed = (whole["sampled"] - prefill["sampled"]) / (whole["seconds"] - prefill["seconds"])
    text = f"{speed:.0f} tokens a second, without an adapter"
    what = f"decoding in vLLM with {options or 'defaults'}"
    report.say("measured", what, text, {"tokens_per_second": speed})


def _write_tasks(path: Path) -> Path:
    """Writes a random task for each group, so that the groups share no grids."""
    rng = random.Random(0)

    def grid(side: int) -> list[list[int]]:
        return [rng.choices(range(10), k=side) for _ in range(side)]

    def task() -> dict[str, object]:
        train = [{"input": grid(side), "output": grid(side)} for side in SIDES]
        return {"train": train, "test": [{"input": grid(SIDES[0])}]}

    path.write_text(json.dumps({f"t{n}": task() for n in range(GROUPS)}))
    return path
