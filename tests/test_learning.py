"""scripts/prove-learning in small: its config and its checks, with a tiny model."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from records import read_lines
from tiny_model import make

ROOT = Path(__file__).parents[1]
CONFIG = ROOT / "configs/smollm2-rl.toml"
SETTINGS = ["model.name=model", "model.dtype=fp32", "sft.epochs=10", "sft.learning_rate=3e-3"]
SETTINGS += ["rl.steps=16", "rl.learning_rate=1e-3", "rl.checkpoint_every=16"]


def phrases(traces):
    """What a trace always says. A tiny model can learn that only as a few tokens."""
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
    make(arc.folder / "model", phrases(read_lines(arc.folder / "runs/smollm2-rl/traces.jsonl")))
    command = [sys.executable, ROOT / "checks/prove_learning.py", CONFIG, "--seeds=0"]
    command += [f"--set={setting}" for setting in SETTINGS]
    done = subprocess.run(command, cwd=arc.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"(?m)^(.*): .* of 201 tasks", done.stdout) == ["seed 0", "control"]
    result = json.loads((arc.folder / "runs/proof/seed-0/eval/rl/result.json").read_text())
    assert result["sets"][0]["trained_on"] == 0

    # The control has the advantages of its rewards, on other episodes.
    groups = defaultdict(list)
    for path in arc.folder.glob("runs/proof/control/rl/episodes/*"):
        for episode in read_lines(path):
            groups[path, episode["group"]].append(episode)
    moved = 0
    for group in groups.values():
        due = [each["reward"] - sum(other["reward"] for other in group) / 4 for each in group]
        given = [each["advantage"] for each in group]
        assert sorted(given) == sorted(due)
        moved += given != due
    assert moved > len(groups) / 4
