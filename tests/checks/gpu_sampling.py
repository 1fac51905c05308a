"""Decoding speed at Qwen3-14B's shape: 64 episodes in 8 groups, beside vLLM."""

import json
import random
from pathlib import Path

from command import Settings
from gpu_machine import Bench
from report import Report
from sampling import BARE, results
from workloads import write_empty_adapter

GROUPS = 8
GROUP_SIZE = 8
# A cell is a token, so an example of each of these sides and a test input make about as many.
SIDES = [30, 11]
SHARED_TOKENS = 3072
# Each episode writes this many, so on average it has half of them.
SAMPLED_TOKENS = 1024


def check_decoding(report: Report, bench: Bench, settings: Settings) -> None:
    if bench.skips(report, settings, is_whole_model=True):
        return
    what = f"decoding with {settings or 'defaults'}"
    runs = bench.qwen3_14b() | BARE | settings
    runs |= {"eval.tasks": _write_tasks(bench.scratch / "groups.json"), "eval.temperature": 1}
    runs |= {"eval.samples": GROUP_SIZE, "sampler.max_episodes": GROUPS * GROUP_SIZE}
    runs |= {"episode.max_tokens": SHARED_TOKENS + SAMPLED_TOKENS, "episode.answer_tokens": 20}
    # An adapter of zeros costs what a trained one does.
    adapter = write_empty_adapter(runs.settings["model.name"], bench.scratch / "adapter", rank=32)

    _, stats = results(runs.run("eval", arguments=[f"--checkpoint={adapter}"]))
    speed = stats["decode_tokens"] / stats["decode_seconds"]
    text = f"{speed:.0f} tokens a second, {stats['peak_episodes']} episodes at once"
    report.say("measured", what, text, {"tokens_per_second": speed})
    if settings.get("sampler.graphs", True):
        replayed = f"{stats['replayed_steps']} of {stats['steps']} steps replayed"
        report.judge(f"graphs in {what}", stats["replayed_steps"] > 0, replayed)


def check_vllm(report: Report, bench: Bench) -> None:
    """Without an adapter. The time of a run that only prefills is subtracted."""
    if not bench.machine.vllm:
        return report.say("NOT CHECKED", "vLLM", "--vllm names an interpreter that has it")
    digits = random.Random(0)
    prompts = [digits.choices(range(15, 25), k=SHARED_TOKENS) for _ in range(GROUPS)] * GROUP_SIZE
    rollout = {"prompts": prompts, "turns": 1, "result": []}
    # The first work only warms it up.
    works = [rollout | {"sampled": [count] * len(prompts)} for count in (2, 1, SAMPLED_TOKENS)]

    runs = bench.qwen3_14b()
    peer = Path(__file__).with_name("peer_vllm.py")
    line = [bench.machine.vllm, str(peer), str(runs.settings["model.name"])]
    printed = runs.output(line, "".join(json.dumps(work) + "\n" for work in works))
    _, prefill, whole = map(json.loads, printed.splitlines())
    speed = (whole["sampled"] - prefill["sampled"]) / (whole["seconds"] - prefill["seconds"])
    text = f"{speed:.0f} tokens a second, without an adapter"
    report.say("measured", "decoding in vLLM", text, {"tokens_per_second": speed})


def _write_tasks(path: Path) -> Path:
    """One for each group, with nothing in common."""
    colours = random.Random(0)

    def grid(side: int) -> list[list[int]]:
        return [colours.choices(range(10), k=side) for _ in range(side)]

    def task() -> dict[str, object]:
        train = [{"input": grid(side), "output": grid(side)} for side in SIDES]
        return {"train": train, "test": [{"input": grid(SIDES[0])}]}

    path.write_text(json.dumps({f"t{n}": task() for n in range(GROUPS)}))
    return path
