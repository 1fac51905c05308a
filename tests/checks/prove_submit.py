"""Checks `submit` and the inference strategies, with an adapter of configs/smollm2-cpu.toml.

deadline     Without a network, on Kaggle's tasks plus some that the adapter can solve, `submit`
             ends in time with a file that `score` accepts.
kills        Right answers survive `kill -9` at ten random moments.
strategies   On unseen puzzles, the adaptive strategy scores within the confidence interval of eight
             episodes a task, with at most half of the tokens. Test-time training is only reported.
small        The same as `strategies` with a model of half a million parameters, which takes minutes
             and not hours.
"""

import argparse
import json
import random
import shutil
import subprocess
import time
import tomllib
from pathlib import Path
from typing import Any

from small_student import write_small_student
from workloads import COMMAND

CONFIG = Path(__file__).parents[2] / "configs/smollm2-cpu.toml"
FAMILIES = tomllib.loads(CONFIG.read_text())["rl"]["tasks"]["generate"]["families"]
WITHOUT_NETWORK = ["unshare", "--map-root-user", "--net"]
MINUTES = 3
KILLS = 10
# As much test-time training as two cores can afford.
TEST_TIME_TRAINING = [
    "submit.ttt.after=4",
    "submit.ttt.steps=2",
    "submit.ttt.groups=2",
    "submit.ttt.group_size=4",
]


def arc_train(*arguments: object) -> dict[str, Any]:
    """Runs the command with --json, and returns the object that it prints."""
    return dict(json.loads(subprocess.check_output([*COMMAND, *map(str, arguments), "--json"])))


def set_flags(settings: list[str]) -> list[str]:
    return [f"--set={setting}" for setting in settings]


def generate_puzzles(out: Path, count: int, seed: int) -> Path:
    flags = [f"--count={count}", f"--seed={seed}", "--max-side=3", f"--out={out}"]
    flags += [f"--family={name}" for name in FAMILIES]
    subprocess.run([*COMMAND, "puzzles", "generate", *flags], check=True)
    return out


def write_mixed_tasks(kaggle_challenges: Path, out: Path) -> Path:
    """Copies Kaggle's challenges and solutions, and adds generated tasks that the adapter solves.

    Returns the new challenges file."""
    solutions_name = kaggle_challenges.name.replace("challenges", "solutions")
    challenges = json.loads(kaggle_challenges.read_text())
    solutions = json.loads(kaggle_challenges.with_name(solutions_name).read_text())

    solvable = generate_puzzles(out / "solvable.jsonl", 26, seed=21)
    for line in solvable.read_text().splitlines():
        task = json.loads(line)
        solutions[task["id"]] = [pair.pop("output") for pair in task["test"]]
        challenges[task["id"]] = {"train": task["train"], "test": task["test"]}

    (out / "mixed_solutions.json").write_text(json.dumps(solutions))
    path = out / "mixed_challenges.json"
    path.write_text(json.dumps(challenges))
    return path


def solved_tasks(submission: Path, tasks: Path) -> set[str]:
    """The ids of the solved tasks. Raises unless every test input has both attempts."""
    entries = json.loads(submission.read_text())
    solutions = json.loads(tasks.with_name("mixed_solutions.json").read_text())

    solved = set()
    for task_id, outputs in solutions.items():
        # A list, and not a generator, so that every entry is read even after a wrong one.
        are_right = [
            output in (entry["attempt_1"], entry["attempt_2"])
            for output, entry in zip(outputs, entries[task_id], strict=True)
        ]
        if all(are_right):
            solved.add(task_id)
    return solved


def prepare_submit(folder: Path, adapter: Path, tasks: Path, *settings: str) -> list[str]:
    """Empties `folder`, and returns the command line that writes a submission into it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()

    # A budget of 4,096 tokens lets the model play the shortest of the real tasks too.
    fixed_settings = [f"run.dir={folder}", "episode.max_tokens=4096", "eval.temperature=0.6"]
    flags = [
        f"--tasks={tasks}",
        f"--out={folder}/submission.json",
        f"--checkpoint={adapter}",
        f"--minutes={MINUTES}",
        "--json",
        *set_flags([*settings, *fixed_settings]),
    ]
    return [*WITHOUT_NETWORK, *COMMAND, "submit", str(CONFIG), *flags]


def check_deadline(adapter: Path, tasks: Path, folder: Path) -> bool:
    line = prepare_submit(folder, adapter, tasks)
    submission = folder / "submission.json"
    limit = 60 * MINUTES

    started = time.monotonic()
    with subprocess.Popen(line) as process:
        while process.poll() is None and not submission.exists():
            time.sleep(0.01)
        seconds_to_file = time.monotonic() - started
    seconds = time.monotonic() - started

    score = arc_train("score", submission, f"--tasks={tasks}")
    print(
        f"deadline: a file after {seconds_to_file:.1f} s, the end after {seconds:.1f} s of {limit}"
    )
    print(f"deadline: {score['solved']} of {score['tasks']} tasks are solved", flush=True)
    is_complete = score["missing"] + score["unknown"] + score["miscounted"] == 0
    return process.returncode == 0 and seconds < limit and is_complete and score["solved"] > 0


def check_kills(adapter: Path, tasks: Path, folder: Path) -> bool:
    # With the program search off, every answer comes from the adapter. With only two episodes at a
    # time, some episodes end within seconds.
    line = prepare_submit(folder, adapter, tasks, "submit.search=false", "sampler.max_episodes=2")
    rng = random.Random(0)

    holds = True
    solved_before: set[str] = set()
    for _ in range(KILLS):
        seconds = rng.uniform(1, 45)
        with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
            time.sleep(seconds)
            was_running = process.poll() is None
            process.kill()

        solved = solved_tasks(folder / "submission.json", tasks)
        lost = solved_before - solved
        print(f"kills: after {seconds:.1f} s, {len(solved)} solved, {len(lost)} lost")
        if lost or not was_running:
            holds = False
        solved_before = solved
    return holds and bool(solved_before)


def train_small_student(folder: Path) -> tuple[Path, list[str]]:
    """Runs the config's distillation, with ten times the traces, and SFT on a small model.

    Returns the adapter, and the settings that select the small model.
    """
    settings = [
        f"run.dir={folder}",
        "distill.tasks.generate.count=1040",
        "eval.overlaps=exclude",
        f"eval.tasks={folder}/unseen.jsonl",
    ]
    arc_train("distill", CONFIG, *set_flags(settings))

    model = folder / "model"
    if not model.exists():
        write_small_student(folder / "traces.jsonl", model)

    model_settings = [f"model.name={model}", "model.dtype=fp32", "lora.rank=32"]
    settings += [*model_settings, "sft.learning_rate=3e-3", "sft.checkpoint_every=1000"]
    arc_train("sft", CONFIG, *set_flags(settings))
    return folder / "sft/adapter", model_settings


def check_strategies(adapter: Path | None, count: int, folder: Path) -> bool:
    """Without an adapter, first trains a small student."""
    folder.mkdir(exist_ok=True)
    tasks = generate_puzzles(folder / "unseen.jsonl", count, seed=20)
    settings: list[str] = []
    if adapter is None:
        adapter, settings = train_small_student(folder)

    settings += [
        f"run.dir={folder}",
        f"eval.tasks={tasks}",
        "eval.samples=8",
        "eval.temperature=0.6",
        "submit.search=false",
        *TEST_TIME_TRAINING,
    ]
    flags = [f"--checkpoint={adapter}", "--strategy=fixed", "--strategy=adaptive", "--strategy=ttt"]
    strategies = arc_train("eval", CONFIG, *flags, *set_flags(settings))["sets"][0]["strategies"]
    fixed, adaptive, _ttt = strategies
    for strategy in strategies:
        print_strategy(strategy, fixed["tokens"])

    lowest_score, _ = fixed["score_interval"]
    is_cheap = all(2 * adaptive[key] <= fixed[key] for key in ("tokens", "written_tokens"))
    return bool(adaptive["score"] >= lowest_score) and is_cheap


def print_strategy(result: dict[str, Any], baseline_tokens: int) -> None:
    low, high = result["score_interval"]
    print(
        f"{result['strategy']}: {result['score']:.1%} ({low:.1%} to {high:.1%}), "
        f"{result['episodes']} episodes, {result['tokens']} tokens "
        f"({result['tokens'] / baseline_tokens:.0%}), {result['written_tokens']} written, "
        f"{result['tuned']} tasks trained on"
    )
    if versus := result["versus"]:
        change = "{mean:+.1%} ({low:+.1%} to {high:+.1%})".format(**versus["score"])
        print(f"  minus {versus['strategy']}: {change}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    names = ["deadline", "kills", "strategies", "small"]
    parser.add_argument(
        "challenges", type=Path, help="Kaggle's challenges file, with the solutions file beside it"
    )
    parser.add_argument("--adapter", type=Path, default=Path("runs/smollm2-cpu/rl/adapter"))
    parser.add_argument("--out", type=Path, default=Path("runs/prove-submit"))
    parser.add_argument("--count", type=int, default=200, help="the number of unseen puzzles")
    parser.add_argument("--only", choices=names, nargs="+", default=names)


def holds(options: argparse.Namespace) -> bool:
    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    tasks = write_mixed_tasks(options.challenges, out)
    checks = {
        "deadline": lambda: check_deadline(options.adapter, tasks, out / "deadline"),
        "kills": lambda: check_kills(options.adapter, tasks, out / "kills"),
        "strategies": lambda: check_strategies(options.adapter, options.count, out / "strategies"),
        "small": lambda: check_strategies(None, options.count, out / "small"),
    }

    failed = [name for name in options.only if not checks[name]()]
    print(f"failed: {', '.join(failed)}" if failed else "all checks passed")
    return not failed
