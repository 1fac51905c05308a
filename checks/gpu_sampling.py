"""Decoding speed at the model's full size: 64 episodes in 8 groups, beside vLLM."""

import json
import random
import subprocess
from pathlib import Path

from command import CheckError, Runs, Settings
from report import Report
from sampling import BARE, Episode, cache_gib, results
from workloads import GIB, write_traces

GROUPS, GROUP_SIZE = 8, 8


def write_prompts(path: Path, sides: list[int]) -> Path:
    """Tasks with nothing in common. A cell is a token, so sides of 30 and 11 make about 3,072."""
    colours = random.Random(0)

    def grid(side: int) -> list[list[int]]:
        return [colours.choices(range(10), k=side) for _ in range(side)]

    def task() -> dict[str, object]:
        train = [{"input": grid(side), "output": grid(side)} for side in sides]
        return {"train": train, "test": [{"input": grid(sides[0])}]}

    path.write_text(json.dumps({f"t{n}": task() for n in range(GROUPS)}))
    return path


def vllm_speed(python: str, model: Path, prompts: list[list[int]], sampled: int) -> float:
    """Without an adapter. The time of a run that only prefills is subtracted."""
    rollout = {"prompts": prompts, "turns": 1, "result": []}
    works = [rollout | {"sampled": [count] * len(prompts)} for count in (2, 1, sampled)]
    line = [python, str(Path(__file__).with_name("peer_vllm.py")), str(model)]
    lines = "".join(json.dumps(work) + "\n" for work in works)
    done = subprocess.run(line, input=lines, capture_output=True, text=True)
    if done.returncode != 0:
        raise CheckError(done.stderr[-2000:])
    _, prefill, whole = map(json.loads, done.stdout.splitlines())
    return float((whole["sampled"] - prefill["sampled"]) / (whole["seconds"] - prefill["seconds"]))


def check_sampling(report: Report, runs: Runs, vllm: str | None) -> None:
    # Each episode writes twice its mean number of own tokens.
    sides, own = ([6], 16) if runs.on_cpu else ([30, 11], 512)
    model, tasks = runs.settings["model.name"], write_prompts(runs.scratch / "groups.json", sides)
    runs |= BARE | {"eval.tasks": tasks, "eval.samples": GROUP_SIZE, "eval.temperature": 1}
    runs |= {"sampler.max_episodes": GROUPS * GROUP_SIZE, "episode.answer_tokens": 20}
    plan = runs.plan()
    shared = next(each for each in plan["tasks"] if each["stage"] == "eval")["prompt_tokens"]["max"]
    runs |= {"episode.max_tokens": shared + 2 * own + 20}
    cache = GIB * cache_gib(model, GROUPS * (shared + GROUP_SIZE * own), 2)
    ceiling = GROUPS * GROUP_SIZE * plan["time"]["bandwidth"] / (plan["weights_bytes"] + cache)

    # The adapter is new, and costs what a trained one does.
    folder = runs.new_folder()
    traces = write_traces(folder / "short.jsonl", [100])
    (runs | {"sft.data": traces, "sft.steps": 1}).run("sft", folder)
    adapter = folder / "run/sft/adapter"
    episodes: list[Episode] = []
    variants: dict[str, Settings] = {"": {}, " without graphs": {"sampler.graphs": False}}
    variants |= {" with drafts that fail": {"sampler.draft_tokens": 8}}
    for name, settings in variants.items():
        with report.step(what := f"decoding{name}, {shared} shared and {own} own tokens"):
            run = (runs | settings).run("eval", arguments=[f"--checkpoint={adapter}"])
            episodes, stats = results(run)
            speed = stats["decode_tokens"] / stats["decode_seconds"]
            text = f"{speed:.0f} tokens a second, {speed / ceiling:.0%} of what bandwidth allows"
            report.say("measured", what, f"{text}, {stats['peak_episodes']} episodes at once")
    if not (vllm and episodes):
        return report.say("NOT CHECKED", "vLLM", "--vllm names an interpreter that has it")
    with report.step(what := "decoding in vLLM"):
        prompts = [episode["input_ids"][:shared] for episode in episodes]
        speed = vllm_speed(vllm, model, prompts, 2 * own)
        report.say("measured", what, f"{speed:.0f} tokens a second, without an adapter")
