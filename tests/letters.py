"""A run on dataset rows that takes seconds.

SFT teaches a tiny model to answer A, B or C at random, and only A is rewarded. The traces, the
training rows and the evaluation rows have no prompt in common.
"""

import hashlib
import json
import textwrap

from coin_flip import SEED
from records import assistant, trace, user, write_lines

CONFIG = """
[run]
dir = "run"
seed = {seed}

[model]
name = "{model}"
dtype = "fp32"

[episode]
max_tokens = 64
answer_tokens = 12

[env]
kind = "python"
rewards = "mine.py:reward"

[distill]
tasks = "train.jsonl"

[sft]
data = "traces.jsonl"
steps = 120
batch_size = 12
learning_rate = 3e-3

[rl]
tasks = "train.jsonl"
steps = 4
groups = 2
learning_rate = 1e-4
checkpoint_every = 2

[eval]
tasks = "test.jsonl"
samples = 4
temperature = 1.0

[lora]
rank = 8
"""


def set_up(folder, model):
    (folder / "run.toml").write_text(CONFIG.format(model=model, seed=SEED))
    write_reward(folder, "is_right")
    write_lines(folder / "train.jsonl", rows(range(100, 200)))
    write_lines(folder / "test.jsonl", rows(range(200, 225)))

    prompts = [user(f"Q{n}") for n in range(300, 900, 7)]
    traces = [trace(prompt, assistant(letter)) for prompt in prompts for letter in "ABC"]
    write_lines(folder / "traces.jsonl", traces)


def rows(numbers):
    return [{"id": f"q{n}", "prompt": f"Q{n}", "n": n} for n in numbers]


def write_reward(folder, expression, before=""):
    """Writes a reward function that runs the statements in `before` and returns `expression`.

    Both may use `answer`, `is_right`, the row's `n`, and `step`, the number of steps taken.
    """
    (folder / "mine.py").write_text(f"""
import os, pathlib, time

def reward(completions, n, trainer_state, **_):
    return [of_one(*each, trainer_state.global_step) for each in zip(completions, n)]

def of_one(answer, n, step):
    is_right = float(answer == "A")
{textwrap.indent(textwrap.dedent(before), "    ")}
    return {expression}
""")


def edit_config(folder, old, new):
    config = (folder / "run.toml").read_text()
    assert old in config
    (folder / "run.toml").write_text(config.replace(old, new))


def checksum(adapter):
    return hashlib.sha256((adapter / "adapter_model.safetensors").read_bytes()).hexdigest()


def result_of(folder, name):
    return json.loads((folder / "run/eval" / name / "result.json").read_text())
