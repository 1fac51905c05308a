"""A tiny model must hold its reward for 300 steps of RL with the defaults, on each seed.
With a ruinous rate, the run must name the collapse, and its best checkpoint must still play."""

import argparse
import statistics
import tempfile
from pathlib import Path

import tiny_model
from conftest import Command, options
from own_envs import fitted_model
from records import read_lines, write_lines
from test_env_training import DOORS, EXAMPLES, door_traces

CONFIG = f"""
model = {{ name = "model", dtype = "fp32" }}
lora.rank = 16
episode = {{ max_tokens = 200, answer_tokens = 20, max_calls = 3 }}
env = {{ kind = "python", class = "{EXAMPLES}/doors.py:Doors" }}
sft = {{ data = "traces.jsonl", steps = 250, batch_size = 8, learning_rate = 4e-3 }}
rl.tasks = "rl.jsonl"
eval = {{ tasks = "eval.jsonl", samples = 1, temperature = 1.0 }}
"""
WINDOW = 25


def set_up(folder):
    traces = door_traces()
    write_lines(folder / "traces.jsonl", traces)
    fitted_model(folder / "model", tiny_model.make(folder), traces[:30])
    for stage, rooms in [("rl", range(100, 700)), ("eval", range(700, 1000))]:
        rows = [
            {"prompt": f"Find the clock in room {n}.", "prize": DOORS["DOORS"][n % 3]}
            for n in rooms
        ]
        write_lines(folder / f"{stage}.jsonl", rows)
    (folder / "run.toml").write_text(CONFIG)
    return Command(folder)


def rewards(arc, config, *checkpoints):
    results = arc.json("eval", *config, *(f"--checkpoint={name}" for name in checkpoints))
    return [round(result["reward"]["mean"], 3) for result in results]


def hold(arc, seed, steps):
    config = ["run.toml", *options(run={"dir": f"seed-{seed}", "seed": seed})]
    arc("sft", *config)
    warnings = [
        each
        for each in arc("rl", *config, f"--set=rl.steps={steps}").stderr.split("\n")
        if "warning" in each
    ]
    curve = [line["reward"] for line in read_lines(arc.folder / f"seed-{seed}/rl/metrics.jsonl")]
    means = [round(statistics.mean(curve[at : at + WINDOW]), 2) for at in range(0, steps, WINDOW)]
    before, after = rewards(arc, config, "sft", "rl")
    print(
        f"seed {seed}: held-out reward {before} to {after}; in training {means}",
        *warnings,
        sep="\n",
        flush=True,
    )
    assert after >= before and all(
        mean > max(means[: at + 1]) - 0.05 for at, mean in enumerate(means)
    )
    return config, after


def collapse(arc, config, steps, reward):
    ruinous = options(rl={"steps": steps + 50, "learning_rate": 0.03, "checkpoint_every": 1})
    text = arc("rl", *config, *ruinous, status=1).stderr
    best, adapter = rewards(arc, config, "best", "rl")
    print(text[text.index("error: ") :], f"held-out reward: best {best}, rl/adapter {adapter}")
    assert "rl collapsed after step" in text and best > reward - 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=300)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arc = set_up(Path(folder))
        for seed in given.seeds:
            config, reward = hold(arc, seed, given.steps)
            collapse(arc, config, given.steps, reward)


if __name__ == "__main__":
    main()
