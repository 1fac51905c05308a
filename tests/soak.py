"""Runs each stage on a tiny model twice: once undisturbed, and once with seeded faults injected.

Both runs must end with the same traces, weights or scores.
"""

import argparse
import contextlib
import hashlib
import json
import math
import os
import random
import resource
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import coin_flip
import psutil
import tiny_model
from conftest import Command, options, wait_for
from http_server import CutConnectionError
from records import flip_task, read_lines, write_lines
from sampling_server import SamplingServer
from scripted_teacher import ScriptedTeacher

TWO_RANKS = options(devices={"cpu_ranks": 2, "patience_seconds": 5})
DETERMINISTIC_SAMPLER = options(sampler={"deterministic": True, "max_episodes": 4})

PROCESS_FAULTS = ["kill", "kill a rank", "terminate", "pause", "full disk", "zeros in a log"]
TRAINING_FAULTS = [*PROCESS_FAULTS, "freeze a rank", "damage a checkpoint"]
SERVER_FAULTS = ["stall the server", "kill the server"]
SERVER_FAULT_SECONDS = 3
STAGE_COUNT = 5


class FaultyServer:
    """A mixin that makes a server stall, or cut every connection, until a given time."""

    stalled_until = 0.0
    dead_until = 0.0

    def answer(self, path, body):
        time.sleep(max(0.02, self.stalled_until - time.monotonic()))
        if time.monotonic() < self.dead_until:
            # A server that restarts has lost its adapters.
            getattr(self, "models", {}).clear()
            raise CutConnectionError
        return super().answer(path, body)


class FaultyTeacher(FaultyServer, ScriptedTeacher):
    pass


class FaultySampler(FaultyServer, SamplingServer):
    pass


@dataclass
class Stage:
    # The subcommand, and its flags.
    name: str
    arguments: list
    # A file that gains a line for each trace, step or episode, and so shows the stage's progress.
    log: str
    # The kinds of fault that apply to the stage.
    faults: list
    server: FaultyServer | None = None


def stages(teacher, sampler, faults_per_stage):
    """The five stages, each long enough to make some progress between its faults."""
    distill = options(
        distill={"tasks": "many.jsonl", "out": "run/distilled.jsonl"},
        episode={"max_tokens": 4000},
        teacher={
            "api": "chat",
            "url": f"{teacher.url}/v1",
            "probe": False,
            "concurrency": 2,
            "timeout_seconds": 2,
        },
    )
    sft = options(sft={"steps": max(150, 40 * faults_per_stage), "checkpoint_every": 5})
    rl = options(
        rl={
            "steps": 3 * faults_per_stage,
            "groups": 1,
            "group_size": 4,
            "learning_rate": 1e-5,
            "patience": 99,
        }
    )
    with_server = options(
        servers={
            "api": "vllm",
            "urls": sampler.url,
            "staleness": 0,
            "timeout_seconds": 2,
            "episodes_each": 2,
        },
        run={"dir": "remote"},
        rl={"start_from": "run/sft/adapter"},
    )
    evaluate = ["--checkpoint=rl", *options(eval={"samples": 16 * faults_per_stage})]

    single_process_faults = [fault for fault in PROCESS_FAULTS if fault != "kill a rank"]
    return [
        Stage(
            "distill",
            distill,
            "run/distilled.jsonl",
            single_process_faults + SERVER_FAULTS,
            teacher,
        ),
        Stage("sft", sft + TWO_RANKS, "run/sft/metrics.jsonl", TRAINING_FAULTS),
        Stage(
            "rl", rl + TWO_RANKS + DETERMINISTIC_SAMPLER, "run/rl/metrics.jsonl", TRAINING_FAULTS
        ),
        Stage(
            "rl",
            rl + TWO_RANKS + with_server,
            "remote/rl/metrics.jsonl",
            TRAINING_FAULTS + 2 * SERVER_FAULTS,
            sampler,
        ),
        Stage(
            "eval",
            evaluate + TWO_RANKS + DETERMINISTIC_SAMPLER,
            "run/eval/rl/episodes.jsonl",
            [*PROCESS_FAULTS, "freeze a rank"],
        ),
    ]


def outcome(folder, stage):
    """The part of a stage's output that faults must not change."""
    log = folder / stage.log
    if stage.name == "distill":
        return sorted(log.read_text().splitlines())
    if stage.name == "eval":
        return json.loads(log.with_name("result.json").read_text())["sets"]

    weights = (log.parent / "adapter/adapter_model.safetensors").read_bytes()
    losses = [(line["step"], line["loss"]) for line in read_lines(log)]
    return hashlib.sha256(weights).hexdigest(), losses


def inject(fault, job, stage, log, rng):
    """Injects a fault into a running job. Returns whether the fault ends the job."""
    launcher = psutil.Process(job.pid)
    ranks = [child for child in launcher.children() if "RANK" in child.environ()]
    ranks = sorted(ranks, key=lambda rank: rank.environ()["RANK"]) or [launcher]
    victim = rng.choice(ranks)

    if fault == "stall the server":
        stage.server.stalled_until = time.monotonic() + SERVER_FAULT_SECONDS
        time.sleep(SERVER_FAULT_SECONDS)
    elif fault == "kill the server":
        stage.server.dead_until = time.monotonic() + SERVER_FAULT_SECONDS
        time.sleep(SERVER_FAULT_SECONDS)
    elif fault == "pause":
        victim.suspend()
        time.sleep(2)
        victim.resume()
    elif fault == "freeze a rank":
        victim.suspend()
        # Once the other rank gives up, torchrun would take half a minute to kill the frozen one.
        wait_for(lambda: not all(rank.is_running() for rank in ranks))
        victim.kill()
    elif fault == "kill a rank":
        victim.kill()
    elif fault == "terminate":
        launcher.terminate()
    elif fault == "full disk":
        max_file_bytes = log.stat().st_size + 99
        ranks[0].rlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    else:
        # "kill", and the two faults that `damage_files` completes after the job has died.
        for process in {launcher, *ranks}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    return fault not in [*SERVER_FAULTS, "pause"]


def damage_files(fault, log, rng):
    """Leaves the damage that a crash of the machine could, if the fault is of that kind."""
    if fault == "zeros in a log":
        os.truncate(log, log.stat().st_size + 4096)
    elif fault == "damage a checkpoint":
        newest = checkpoints(log)[-1]
        path = rng.choice(sorted(path for path in newest.rglob("*") if path.is_file()))
        with path.open("r+b") as file:
            file.seek(rng.randrange(path.stat().st_size))
            file.write(bytes(16))


def checkpoints(log):
    return sorted(log.parent.glob("checkpoints/step-*"))


def line_count(log):
    return log.read_bytes().count(b"\n") if log.exists() else 0


def wait_for_progress(job, log, fault):
    """Waits until the job has ended, or has logged another line and is ready for the fault."""
    lines_before = line_count(log)

    def is_ready():
        # After its newest checkpoint is damaged, a run needs an older one to resume from.
        if fault == "damage a checkpoint" and len(checkpoints(log)) < 2:
            return False
        return line_count(log) > lines_before

    wait_for(lambda: job.poll() is not None or is_ready())


def run_with_faults(arc, stage, faults, rng):
    """Runs a stage to its end, and restarts it after each fatal fault.

    Returns the faults that were injected, which are fewer than `faults` if the stage ends first.
    """
    command = [stage.name, "run.toml", *stage.arguments]
    log = arc.folder / stage.log
    injected = []

    while faults:
        with arc.background(*command) as job:
            is_fatal = False
            while faults and not is_fatal:
                fault = faults.pop()
                wait_for_progress(job, log, fault)
                time.sleep(rng.uniform(0, 0.1))
                if job.poll() is not None:
                    assert job.returncode == 0, job.communicate()[1]
                    return injected
                is_fatal = inject(fault, job, stage, log, rng)
                injected.append(fault)
            _, stderr = job.communicate(timeout=600)
        assert "internal error" not in stderr, stderr
        damage_files(fault, log, rng)

    arc(*command)
    return injected


def draw_faults(kinds, count, rng):
    """`count` faults in random order, with all the kinds about equally often."""
    faults = (rng.sample(kinds, len(kinds)) * count)[:count]
    rng.shuffle(faults)
    return faults


def set_up(folder, model, faults_per_stage):
    folder.mkdir()
    coin_flip.set_up(folder, model)
    tasks = [{"id": f"t{number}", **flip_task(5, 6)} for number in range(12 * faults_per_stage)]
    write_lines(folder / "many.jsonl", tasks)
    return Command(folder)


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="the total over all five stages")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    faults_per_stage = math.ceil(arguments.faults / STAGE_COUNT)

    folder = Path(tempfile.mkdtemp(prefix="arc-soak-"))
    print(f"working in {folder}, which is kept after a failure", flush=True)
    model = folder / "model"
    model.mkdir()
    tiny_model.make(model)
    unbroken = set_up(folder / "unbroken", model, faults_per_stage)
    broken = set_up(folder / "broken", model, faults_per_stage)

    total = 0
    with FaultyTeacher() as teacher, FaultySampler(model) as sampler:
        for stage in stages(teacher, sampler, faults_per_stage):
            unbroken(stage.name, "run.toml", *stage.arguments)
            faults = draw_faults(stage.faults, faults_per_stage, rng)
            injected = run_with_faults(broken, stage, faults, rng)

            if outcome(broken.folder, stage) != outcome(unbroken.folder, stage):
                sys.exit(f"error: {stage.log} differs from the unbroken run's, after {injected}")
            total += len(injected)
            counts = dict(Counter(injected))
            print(f"{stage.log} matches the unbroken run's, after {counts}", flush=True)

    if total < arguments.faults:
        sys.exit(f"error: only {total} faults were injected before the stages ended")
    shutil.rmtree(folder)
    print(f"{total} faults changed nothing")


if __name__ == "__main__":
    main()
