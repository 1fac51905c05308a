"""Tries `submit` and the strategies with the adapter that scripts/quickstart has trained.

deadline: without a network, on Kaggle's tasks and on some that the adapter can solve, it ends in
time with a file that `score` accepts. kills: the right answers survive `kill -9` at ten random
moments. strategies: on unseen puzzles, adaptive scores within the interval of eight episodes a
task, at no more than half of their tokens; test-time training is reported beside it. small:
the same with a model of half a million parameters, which takes minutes and not hours.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

from small_student import write_small_student
from workloads import COMMAND

CONFIG = Path(__file__).parents[2] / "configs/smollm2-cpu.toml"
FAMILIES = tomllib.loads(CONFIG.read_text())["rl"]["tasks"]["generate"]["families"]
OFFLINE = ["unshare", "--map-root-user", "--net"]
MINUTES, KILLS = 3, 10
# What two cores can afford.
TRAINING = ["submit.ttt.after=4", "submit.ttt.steps=2", "submit.ttt.groups=2"]
TRAINING += ["submit.ttt.group_size=4"]


def arc_train(*arguments: object) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([*COMMAND, *map(str, arguments), "--json"])))


def generate(out: Path, count: int, seed: int) -> Path:
    flags = [f"--count={count}", f"--seed={seed}", "--max-side=3", f"--out={out}"]
    flags += [f"--family={name}" for name in FAMILIES]
    subprocess.run([*COMMAND, "puzzles", "generate", *flags], check=True)
    return out


def mix(kaggle: Path, out: Path) -> Path:
    """Kaggle's two files, with generated tasks among the real ones."""
    challenges = json.loads(kaggle.read_text())
    beside = kaggle.with_name(kaggle.name.replace("challenges", "solutions"))
    solutions = json.loads(beside.read_text())
    for line in generate(out / "solvable.jsonl", 26, seed=21).read_text().splitlines():
        task = json.loads(line)
        solutions[task["id"]] = [pair.pop("output") for pair in task["test"]]
        challenges[task["id"]] = {"train": task["train"], "test": task["test"]}
    (out / "mixed_solutions.json").write_text(json.dumps(solutions))
    (path := out / "mixed_challenges.json").write_text(json.dumps(challenges))
    return path


def solved(submission: Path, tasks: Path) -> set[str]:
    """Fails unless the file has both attempts at every test input."""
    entries = json.loads(submission.read_text())
    solutions = json.loads(tasks.with_name("mixed_solutions.json").read_text())
    return {
        name
        for name, grids in solutions.items()
        if all(
            [
                grid in (entry["attempt_1"], entry["attempt_2"])
                for grid, entry in zip(grids, entries[name], strict=True)
            ]
        )
    }


def submit(folder: Path, adapter: Path, tasks: Path, *settings: str) -> list[str]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    # With so many tokens, the shortest of the real tasks are played too.
    settings += (f"run.dir={folder}", "episode.max_tokens=4096", "eval.temperature=0.6")
    flags = [f"--tasks={tasks}", f"--out={folder}/submission.json", f"--checkpoint={adapter}"]
    flags += [f"--minutes={MINUTES}", "--json", *(f"--set={each}" for each in settings)]
    return [*OFFLINE, *COMMAND, "submit", str(CONFIG), *flags]


def deadline(adapter: Path, tasks: Path, folder: Path) -> bool:
    line, file = submit(folder, adapter, tasks), folder / "submission.json"
    started = time.monotonic()
    with subprocess.Popen(line) as process:
        while process.poll() is None and not file.exists():
            time.sleep(0.01)
        first = time.monotonic() - started
    seconds, score = time.monotonic() - started, arc_train("score", file, f"--tasks={tasks}")
    print(f"deadline: a file after {first:.1f} s, the end after {seconds:.1f} s of {60 * MINUTES}")
    print(f"deadline: {score['solved']} of {score['tasks']} tasks are solved", flush=True)
    is_whole = not score["missing"] + score["unknown"] + score["miscounted"]
    return process.returncode == 0 and seconds < 60 * MINUTES and is_whole and score["solved"] > 0


def kills(adapter: Path, tasks: Path, folder: Path) -> bool:
    """The search is off, so every answer is the adapter's. Few episodes at once end in seconds."""
    line = submit(folder, adapter, tasks, "submit.search=false", "sampler.max_episodes=2")
    file = folder / "submission.json"
    moments, holds = random.Random(0), True
    before: set[str] = set()
    for _ in range(KILLS):
        with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
            time.sleep(seconds := moments.uniform(1, 45))
            holds &= process.poll() is None
            process.kill()
        now = solved(file, tasks)
        print(f"kills: after {seconds:.1f} s, {len(now)} solved, {len(before - now)} lost")
        before, holds = now, holds and before <= now
    return holds and bool(before)


def small_student(folder: Path) -> tuple[Path, list[str]]:
    """The quickstart's cold start with ten times the traces. Returns its adapter and settings."""
    traces, model = folder / "traces.jsonl", folder / "model"
    settings = [f"run.dir={folder}", "distill.tasks.generate.count=1040", "eval.overlaps=exclude"]
    settings += [f"eval.tasks={folder}/unseen.jsonl"]
    arc_train("distill", CONFIG, *(f"--set={each}" for each in settings))
    if not model.exists():
        write_small_student(traces, model)
    own = [f"model.name={model}", "model.dtype=fp32", "lora.rank=32"]
    settings += [*own, "sft.learning_rate=3e-3", "sft.checkpoint_every=1000"]
    arc_train("sft", CONFIG, *(f"--set={each}" for each in settings))
    return folder / "sft/adapter", own


def strategies(adapter: Path | None, count: int, folder: Path) -> bool:
    """Without an adapter, a small student is trained for it."""
    folder.mkdir(exist_ok=True)
    tasks = generate(folder / "unseen.jsonl", count, seed=20)
    adapter, settings = (adapter, []) if adapter else small_student(folder)
    settings += [f"run.dir={folder}", f"eval.tasks={tasks}", "eval.samples=8"]
    settings += ["eval.temperature=0.6", "submit.search=false", *TRAINING]
    flags = [f"--checkpoint={adapter}", "--strategy=fixed", "--strategy=adaptive", "--strategy=ttt"]
    result = arc_train("eval", CONFIG, *flags, *(f"--set={each}" for each in settings))
    fixed, adaptive, _ = found = result["sets"][0]["strategies"]
    for each in found:
        low, high = each["score_interval"]
        print(
            f"{each['strategy']}: {each['score']:.1%} ({low:.1%} to {high:.1%}), "
            f"{each['episodes']} episodes, {each['tokens']} tokens "
            f"({each['tokens'] / fixed['tokens']:.0%}), {each['written_tokens']} written, "
            f"{each['tuned']} tasks trained on"
        )
        if versus := each["versus"]:
            change = "{mean:+.1%} ({low:+.1%} to {high:+.1%})".format(**versus["score"])
            print(f"  minus {versus['strategy']}: {change}")
    low, _ = fixed["score_interval"]
    is_cheap = all(2 * adaptive[key] <= fixed[key] for key in ("tokens", "written_tokens"))
    return bool(adaptive["score"] >= low) and is_cheap


def main() -> int:
    parts = ["deadline", "kills", "strategies", "small"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("challenges", type=Path, help="Kaggle's, with its solutions beside it")
    parser.add_argument("--adapter", type=Path, default=Path("runs/smollm2-cpu/rl/adapter"))
    parser.add_argument("--out", type=Path, default=Path("runs/prove-submit"))
    parser.add_argument("--count", type=int, default=200, help="unseen puzzles")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    options = parser.parse_args()
    (out := options.out).mkdir(parents=True, exist_ok=True)
    tasks, adapter = mix(options.challenges, out), options.adapter
    checks = {
        "deadline": lambda: deadline(adapter, tasks, out / "deadline"),
        "kills": lambda: kills(adapter, tasks, out / "kills"),
        "strategies": lambda: strategies(adapter, options.count, out / "strategies"),
        "small": lambda: strategies(None, options.count, out / "small"),
    }
    failed = [name for name in options.only if not checks[name]()]
    print(f"failed: {', '.join(failed)}" if failed else "all hold")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
