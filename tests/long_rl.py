"""Checks that RL is stable over a long run, and that it reports a collapse.

On each seed, a tiny model must keep its reward for 300 steps of RL with the default settings. The
run then continues with a learning rate that is far too high. It must stop and name the collapse,
and its best checkpoint must still play well.
"""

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
# The training reward is averaged over windows of this many steps.
WINDOW = 25


def set_up(folder):
    """Writes the model, the SFT traces and the tasks for the game in examples/doors.py."""
    traces = door_traces()
    write_lines(folder / "traces.jsonl", traces)
    fitted_model(folder / "model", tiny_model.make(folder), traces[:30])

    for stage, rooms in [("rl", range(100, 700)), ("eval", range(700, 1000))]:
        rows = [
            {"prompt": f"Find the clock in room {room}.", "prize": DOORS["DOORS"][room % 3]}
            for room in rooms
        ]
        write_lines(folder / f"{stage}.jsonl", rows)
    (folder / "run.toml").write_text(CONFIG)
    return Command(folder)


def config_arguments(seed):
    return ["run.toml", *options(run={"dir": f"seed-{seed}", "seed": seed})]


def held_out_rewards(arc, seed, *checkpoints):
    flags = [f"--checkpoint={name}" for name in checkpoints]
    results = arc.json("eval", *config_arguments(seed), *flags)
    return [round(result["reward"]["mean"], 3) for result in results]


def check_reward_holds(arc, seed, steps):
    """Runs SFT and RL, and returns the held-out reward after RL."""
    arc("sft", *config_arguments(seed))
    stderr = arc("rl", *config_arguments(seed), f"--set=rl.steps={steps}").stderr
    warnings = [line for line in stderr.split("\n") if "warning" in line]

    curve = [line["reward"] for line in read_lines(arc.folder / f"seed-{seed}/rl/metrics.jsonl")]
    windows = [curve[start : start + WINDOW] for start in range(0, steps, WINDOW)]
    means = [round(statistics.mean(window), 2) for window in windows]
    before, after = held_out_rewards(arc, seed, "sft", "rl")
    summary = f"seed {seed}: held-out reward {before} to {after}; in training {means}"
    print(summary, *warnings, sep="\n", flush=True)

    assert after >= before
    for index, mean in enumerate(means):
        best_so_far = max(means[: index + 1])
        assert mean > best_so_far - 0.05
    return after


def check_collapse_is_reported(arc, seed, steps, reward_before):
    too_fast = options(rl={"steps": steps + 50, "learning_rate": 0.03, "checkpoint_every": 1})
    stderr = arc("rl", *config_arguments(seed), *too_fast, status=1).stderr

    best, adapter = held_out_rewards(arc, seed, "best", "rl")
    print(stderr[stderr.index("error: ") :], f"held-out reward: best {best}, rl/adapter {adapter}")
    assert "rl collapsed after step" in stderr
    assert best > reward_before - 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        arc = set_up(Path(folder))
        for seed in arguments.seeds:
            reward = check_reward_holds(arc, seed, arguments.steps)
            check_collapse_is_reported(arc, seed, arguments.steps, reward)


if __name__ == "__main__":
    main()
