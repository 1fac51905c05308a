"""The config and the checks of `scripts/prove quickstart`, run with a tiny model."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from coin_flip import SEED
from records import read_lines
from tiny_model import make

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
CONFIG = ROOT / "configs/smollm2-rl.toml"
SETTINGS = ["model.name=model", "model.dtype=fp32"]
# With fewer traces, a tiny model memorises each puzzle instead of reading the tool's result.
SETTINGS += ["distill.tasks.generate.count=480", "sft.epochs=4", "sft.batch_size=4"]
# Many small steps with little momentum: the gain adds up, and the control's noise does not.
SETTINGS += ["sft.learning_rate=5e-3", "rl.learning_rate=3e-4", "optimizer.beta1=0.5"]
SETTINGS += ["rl.steps=20", "rl.groups=10", "rl.checkpoint_every=20"]
SETTINGS += ["eval.tasks.generate.count=201"]


def phrases(traces):
    """The traces' recurring phrases. A tiny model learns them only if each is a single token."""
    found = ["Write transform(grid).", "train", "_inp ", "_out ", "user\n", "assistant\n"]
    for _, first, result, last in (trace["messages"] for trace in traces):
        function = first["tool_calls"][0]["function"]
        found += [f'\n{{"name": "python", "arguments": {function["arguments"]}}}\n']
        found += [f"\n{first['reasoning_content']}\n", f"\n{last['reasoning_content']}\n"]
        found += [f"\n{result['content']}\n", f"\n\n{last['content']}"]
    return found


def test_rl_raises_pass_at_1_on_unseen_puzzles_and_shuffled_rewards_do_not(arc, tiny):
    arc("distill", CONFIG, f"--set=model.name={tiny}", "--set=episode.max_tokens=2000")
    (arc.folder / "model").mkdir()
    traces = read_lines(arc.folder / "runs/smollm2-rl/traces.jsonl")
    make(arc.folder / "model", phrases(traces))

    command = [sys.executable, ROOT / "tests/checks/prove.py", "quickstart", f"--seeds={SEED}"]
    command += [f"--set={setting}" for setting in SETTINGS]
    done = subprocess.run(command, cwd=arc.folder, capture_output=True, text=True)

    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(?m)^(.*): .* of 201 tasks", done.stdout) == [f"seed {SEED}", "control"]

    result = json.loads((arc.folder / f"runs/proof/seed-{SEED}/eval/rl/result.json").read_text())
    assert result["sets"][0]["trained_on"] == 0

    # In the control, each group has the usual advantages, but shuffled among its episodes.
    groups = defaultdict(list)
    for path in arc.folder.glob("runs/proof/control/rl/episodes/*"):
        for episode in read_lines(path):
            groups[path, episode["group"]].append(episode)

    moved = 0
    mixed = 0
    for group in groups.values():
        unshuffled = [
            each["reward"] - sum(other["reward"] for other in group) / 4 for each in group
        ]
        given = [each["advantage"] for each in group]
        assert sorted(given) == sorted(unshuffled)
        moved += given != unshuffled
        mixed += any(unshuffled)

    # A shuffle leaves a mixed group of four unchanged with a probability of 1/4 or 1/6.
    assert moved > mixed / 2 > 20
