"""`plan`'s peaks. scripts/rehearse holds them to measured memory at real sizes."""

import re
import subprocess
from pathlib import Path

from conftest import options

ROOT = Path(__file__).parents[1]
GIB = 1 << 30


def peaks(arc, qwen3, config, card, *settings):
    few = options(**{stage: {"tasks": "arc-agi-2/evaluation"} for stage in ("distill", "rl")})
    few += options(model={"name": str(qwen3)}, eval={"overlaps": "allow"})
    (plan,) = arc.json("plan", ROOT / "configs" / config, "--gpu", card, *few, *settings)
    return {peak["work"]: peak for peak in plan["peaks"]}


def test_the_longest_episode_is_planned_to_fit_each_shipped_configs_card(arc, qwen3):
    longest = options(episode={"max_tokens": 40_960})
    large = peaks(arc, qwen3, "qwen14b.toml", 79, *longest)
    small = peaks(arc, qwen3, "qwen14b-24gb.toml", 23)
    assert [peak["advice"] for peak in [*large.values(), *small.values()]] == [None] * 6
    # 40 layers' inputs of 5,120 numbers in two bytes.
    assert large["sft"]["parts"]["kept"] == 40 * 5120 * 2 * 40_960
    # Half a byte a weight and a scale for every 64, beside the two tables in bf16.
    linear = 40 * 5120 * (2 * 5120 + 2 * 1024 + 3 * 17408)
    expected = linear / 2 + linear / 64 * 2 + 2 * 151_936 * 5120 * 2
    assert 0 <= small["sft"]["parts"]["weights"] - expected < 1e6


def test_the_settings_that_plan_names_make_it_fit(arc, qwen3):
    before = peaks(arc, qwen3, "qwen14b.toml", 24)
    assert 'model.quantization = "nf4"' in before["sft"]["advice"]
    for work, peak in before.items():
        named = [part for each in re.findall("`(.*?)`", peak["advice"]) for part in ("--set", each)]
        named += options(episode={"answer_tokens": 100})
        after = peaks(arc, qwen3, "qwen14b.toml", 24, *named)[work]
        assert peak["bytes"] > 24 * GIB >= after["bytes"] and after["advice"] is None


def test_the_gpu_check_fails_on_a_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([ROOT / "scripts/gpu-check"], capture_output=True, text=True)
    assert done.returncode == 1 and "no CUDA device" in done.stderr
