"""Runs each stage on a tiny model unbroken, and through seeded faults. Both must end alike."""

import argparse
import contextlib
import hashlib
import json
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

RANKS = options(devices={"cpu_ranks": 2, "patience_seconds": 5})
IN_TURN = options(sampler={"deterministic": True, "max_episodes": 4})
OF_PROCESSES = ["kill", "kill a rank", "terminate", "pause", "full disk", "zeros in a log"]
OF_TRAINING = [*OF_PROCESSES, "freeze a rank", "damage a checkpoint"]
OF_SERVERS = ["stall the server", "kill the server"]


class Faulty:
    """Makes a server stall, or cut every connection, for a while."""

    stalled_until = dead_until = 0.0

    def answer(self, path, body):
        time.sleep(max(0.02, self.stalled_until - time.monotonic()))
        if time.monotonic() < self.dead_until:
            # A server that comes back has lost its adapters.
            getattr(self, "models", {}).clear()
            raise CutConnectionError
        return super().answer(path, body)


class Teacher(Faulty, ScriptedTeacher):
    pass


class Sampler(Faulty, SamplingServer):
    pass


@dataclass
class Stage:
    name: str
    arguments: list
    # It gains a line for each piece of work.
    log: str
    faults: list
    server: Faulty | None = None


def stages(teacher, sampler, each):
    """Each has several pieces of work for each of its faults."""
    distill = options(
        distill={"tasks": "many.jsonl", "out": "run/distilled.jsonl"}, episode={"max_tokens": 4000}
    )
    distill += options(
        teacher={
            "api": "chat",
            "url": f"{teacher.url}/v1",
            "probe": False,
            "concurrency": 2,
            "timeout_seconds": 2,
        }
    )
    sft = options(sft={"steps": max(150, 40 * each), "checkpoint_every": 5})
    rl = options(
        rl={"steps": 3 * each, "groups": 1, "group_size": 4, "learning_rate": 1e-5, "patience": 99}
    )
    remote = options(
        servers={
            "api": "vllm",
            "urls": sampler.url,
            "staleness": 0,
            "timeout_seconds": 2,
            "episodes_each": 2,
        }
    )
    remote += options(run={"dir": "remote"}, rl={"start_from": "run/sft/adapter"})
    evaluate = ["--checkpoint=rl", *options(eval={"samples": 16 * each})]
    alone = [fault for fault in OF_PROCESSES if fault != "kill a rank"]
    return [
        Stage("distill", distill, "run/distilled.jsonl", alone + OF_SERVERS, teacher),
        Stage("sft", sft + RANKS, "run/sft/metrics.jsonl", OF_TRAINING),
        Stage("rl", rl + RANKS + IN_TURN, "run/rl/metrics.jsonl", OF_TRAINING),
        Stage(
            "rl",
            rl + RANKS + remote,
            "remote/rl/metrics.jsonl",
            OF_TRAINING + 2 * OF_SERVERS,
            sampler,
        ),
        Stage(
            "eval",
            evaluate + RANKS + IN_TURN,
            "run/eval/rl/episodes.jsonl",
            [*OF_PROCESSES, "freeze a rank"],
        ),
    ]


def outcome(folder, stage):
    log = folder / stage.log
    if stage.name == "distill":
        return sorted(log.read_text().splitlines())
    if stage.name == "eval":
        return json.loads(log.with_name("result.json").read_text())["sets"]
    digest = hashlib.sha256((log.parent / "adapter/adapter_model.safetensors").read_bytes())
    return digest.hexdigest(), [(line["step"], line["loss"]) for line in read_lines(log)]


def strike(fault, job, stage, log, chance):
    """Returns whether the job will end."""
    launcher = psutil.Process(job.pid)
    ranks = [each for each in launcher.children() if "RANK" in each.environ()]
    ranks = sorted(ranks, key=lambda rank: rank.environ()["RANK"]) or [launcher]
    victim = chance.choice(ranks)
    if fault in OF_SERVERS:
        setattr(
            stage.server,
            "stalled_until" if "stall" in fault else "dead_until",
            time.monotonic() + 3,
        )
        time.sleep(3)
    elif fault == "pause":
        victim.suspend()
        time.sleep(2)
        victim.resume()
    elif fault == "freeze a rank":
        victim.suspend()
        # torchrun would kill it half a minute after the other has given up.
        wait_for(lambda: not all(rank.is_running() for rank in ranks))
        victim.kill()
    elif fault == "kill a rank":
        victim.kill()
    elif fault == "terminate":
        launcher.terminate()
    elif fault == "full disk":
        ranks[0].rlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 99,) * 2)
    else:
        for process in {launcher, *ranks}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    return fault not in [*OF_SERVERS, "pause"]


def damage(fault, log, chance):
    if fault == "zeros in a log":
        os.truncate(log, log.stat().st_size + 4096)
    checkpoints = sorted(log.parent.glob("checkpoints/step-*"))
    if fault == "damage a checkpoint":
        path = chance.choice(sorted(path for path in checkpoints[-1].rglob("*") if path.is_file()))
        with path.open("r+b") as file:
            file.seek(chance.randrange(path.stat().st_size))
            file.write(bytes(16))


def run_through(arc, stage, faults, chance):
    """Returns the faults that struck before the stage had ended."""
    command, log, struck = [stage.name, "run.toml", *stage.arguments], arc.folder / stage.log, []

    def lines():
        return log.read_bytes().count(b"\n") if log.exists() else 0

    def is_ready(fault, goal):
        has_spare = len(list(log.parent.glob("checkpoints/step-*"))) > 1
        return lines() >= goal and (has_spare or fault != "damage a checkpoint")

    while faults:
        with arc.background(*command) as job:
            has_ended = False
            while faults and not has_ended:
                fault, goal = faults.pop(), lines() + 1
                wait_for(lambda: job.poll() is not None or is_ready(fault, goal))  # noqa: B023
                time.sleep(chance.uniform(0, 0.1))
                if job.poll() is not None:
                    assert job.returncode == 0, job.communicate()[1]
                    return struck
                has_ended = strike(fault, job, stage, log, chance)
                struck.append(fault)
            text = job.communicate(timeout=600)[1]
        assert "internal error" not in text, text
        damage(fault, log, chance)
    arc(*command)
    return struck


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="in all five stages")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, each, total = random.Random(arguments.seed), -(-arguments.faults // 5), 0
    folder = Path(tempfile.mkdtemp(prefix="arc-soak-"))
    print(f"working in {folder}, which stays after a failure", flush=True)
    unbroken, broken, model = (folder / name for name in ("unbroken", "broken", "model"))
    model.mkdir()
    tiny_model.make(model)
    for own in (unbroken, broken):
        own.mkdir()
        coin_flip.set_up(own, model)
        write_lines(
            own / "many.jsonl", [{"id": f"t{n}", **flip_task(5, 6)} for n in range(12 * each)]
        )
    with Teacher() as teacher, Sampler(model) as sampler:
        for stage in stages(teacher, sampler, each):
            Command(unbroken)(stage.name, "run.toml", *stage.arguments)
            faults = (chance.sample(stage.faults, len(stage.faults)) * each)[:each]
            chance.shuffle(faults)
            struck = run_through(Command(broken), stage, faults, chance)
            if outcome(broken, stage) != outcome(unbroken, stage):
                sys.exit(f"error: {stage.log} does not end as the unbroken run's, after {struck}")
            total += len(struck)
            print(
                f"{stage.log} ends as the unbroken run's, after {dict(Counter(struck))}", flush=True
            )
    if total < arguments.faults:
        sys.exit(f"error: only {total} faults struck before their stages had ended")
    shutil.rmtree(folder)
    print(f"{total} faults changed nothing")


if __name__ == "__main__":
    main()
