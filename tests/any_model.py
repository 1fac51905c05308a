"""A small run that works with any random model, and a way to read the command's gradient."""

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
    """Writes the run. The first three traces are similar in length, so they share a batch."""
    (folder / "run.toml").write_text(CONFIG.format(model=model))
    (folder / "rewards.py").write_text(REWARDS)

    tool_turn = [assistant("", "Look.", [call("6*7")]), tool("42")]
    traces = [trace(user("Q" + "?" * n), *tool_turn, assistant(f"It is {n}.")) for n in (1, 4, 7)]
    write_lines(folder / "traces.jsonl", [*traces, trace(user("Hi"), assistant("Hello."))])

    for name in ("train", "test"):
        write_lines(folder / f"{name}.jsonl", [{"prompt": name + " 7" * n} for n in (12, 22)])


def next_gradient(arc, name, *settings):
    """Takes the second SFT step in a copy of `run` called `name`. Returns its gradient and log."""
    shutil.copytree(arc.folder / "run", arc.folder / name)
    overrides = REVEALING | {"sft.steps": 2, "run.dir": name}
    flags = [f"--set={key}={value}" for key, value in overrides.items()]
    done = arc("sft", "run.toml", *flags, *settings)

    # With the `REVEALING` settings, a step replaces each weight by -g / (1 + |g|).
    weights = load_file(arc.folder / name / "sft/adapter/adapter_model.safetensors")
    gradient = {key: -weight / (1 - weight.abs()) for key, weight in weights.items()}
    return gradient, done.stderr
