"""A run on puzzles that takes seconds.

SFT teaches a tiny model to be right half of the time, and RL can teach it to be right always. The
run is evaluated on the tasks that it trains on.
"""

import os

from records import FLIP, KEEP, assistant, call, flip_task, tool, trace, user, write_lines

# Different rounding on another CPU has the effect of a new seed, so tests must pass with any seed.
SEED = int(os.environ.get("TEST_SEED", 0))
CONFIG = """
run.dir = "run"
run.seed = {seed}
model = {{ name = "{model}", dtype = "fp32" }}
lora.rank = 16
harness.prompt = "brief"
episode = {{ max_tokens = 256, answer_tokens = 40 }}
sft = {{ data = "traces.jsonl", steps = 150, batch_size = 4, learning_rate = 3e-3 }}
rl = {{ tasks = "tasks.jsonl", steps = 8, groups = 2, learning_rate = 5e-4, checkpoint_every = 1 }}
eval = {{ tasks = "tasks.jsonl", samples = 32, temperature = 1.0, overlaps = "allow" }}
"""
PROMPT = (
    "Write transform(grid).\ntrain0_inp 1x2\n{0}{1}\ntrain0_out 1x2\n{1}{0}\ntest0_inp 1x3\n{0}{1}0"
)


def set_up(folder, model):
    """Writes the run. Every trace calls the tool, and half of them end with the right program."""
    (folder / "run.toml").write_text(CONFIG.format(model=model, seed=SEED))
    colours = [(1, 2), (3, 4)]
    write_lines(folder / "tasks.jsonl", [flip_task(*pair) for pair in colours])

    tool_turn = [assistant("", "Look.", [call("6*7")]), tool("42")]
    prompts = [user(PROMPT.format(*pair)) for pair in colours]
    traces = [
        trace(prompt, *tool_turn, assistant(answer))
        for prompt in prompts
        for answer in (FLIP, KEEP)
    ]
    write_lines(folder / "traces.jsonl", traces)


def flat(path):
    """A safetensors file as one vector."""
    import torch
    from safetensors.torch import load_file

    tensors = load_file(path)
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def weights(stage):
    """The adapter in a stage's folder, as one vector."""
    return flat(stage / "adapter" / "adapter_model.safetensors")
