"""A run that any random model can go through, and its gradient as the command computes it."""

import shutil

from conftest import options
from gradients import REVEALING
from records import assistant, call, tool, trace, user, write_lines
from safetensors.torch import load_file

CONFIG = """
run.dir = "run"
model = {{ name = "{model}", dtype = "fp32" }}
lora = {{ rank = 4, alpha = 8 }}
env = {{ kind = "python", rewards = "rewards.py:high" }}
episode = {{ max_tokens = 400, answer_tokens = 8 }}
sft = {{ data = "traces.jsonl", steps = 1, learning_rate = 1e-2, warmup = 0, decay = "none" }}
rl = {{ tasks = "train.jsonl", steps = 2, groups = 2, group_size = 3, learning_rate = 1e-3 }}
eval = {{ tasks = "test.jsonl", samples = 2, temperature = 1.0, logprobs = true }}
"""
REWARDS = "def high(completion_ids, **_): return [sum(ids) / 1e4 for ids in completion_ids]"
SHORT = options(episode={"max_tokens": 130})


def set_up(folder, model):
    """The first three traces are near enough in length to be padded into one batch."""
    (folder / "run.toml").write_text(CONFIG.format(model=model))
    (folder / "rewards.py").write_text(REWARDS)
    step = [assistant("", "Look.", [call("6*7")]), tool("42")]
    traces = [trace(user("Q" + "?" * n), *step, assistant(f"It is {n}.")) for n in (1, 4, 7)]
    write_lines(folder / "traces.jsonl", [*traces, trace(user("Hi"), assistant("Hello."))])
    for name in ("train", "test"):
        write_lines(folder / f"{name}.jsonl", [{"prompt": name + " 7" * n} for n in (12, 22)])


def next_gradient(arc, name, *settings):
    """Of the step after those in `run`, which is copied to `name`. Also gives the command's log."""
    shutil.copytree(arc.folder / "run", arc.folder / name)
    own = REVEALING | {"sft.steps": 2, "run.dir": name}
    done = arc(
        "sft", "run.toml", *(f"--set={key}={value}" for key, value in own.items()), *settings
    )
    weights = load_file(arc.folder / name / "sft/adapter/adapter_model.safetensors")
    return {key: -weight / (1 - weight.abs()) for key, weight in weights.items()}, done.stderr
