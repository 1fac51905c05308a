"""The peak memory that `plan` predicts. scripts/rehearse checks it against real measurements."""

import re
from pathlib import Path

import psutil
import pytest
from arc_train.libtorch import host_memory
from conftest import options
from workloads import write_traces

ROOT = Path(__file__).parents[1]
GIB = 1 << 30
ONE_CARD = "qwen14b-1gpu.toml"


def peaks(arc, qwen3, config, card, *settings):
    """The planned peak of each kind of work, for a shipped config on that card."""
    overrides = options(**{stage: {"tasks": "arc-agi-2/evaluation"} for stage in ("distill", "rl")})
    overrides += options(model={"name": str(qwen3)}, eval={"overlaps": "allow"})
    (plan,) = arc.json("plan", ROOT / "configs" / config, "--gpu", card, *overrides, *settings)
    return {peak["work"]: peak for peak in plan["peaks"]}


def test_the_longest_episode_is_planned_to_fit_each_shipped_configs_card(arc, qwen3):
    longest = options(episode={"max_tokens": 40_960}, trainer={"recompute": True})
    large = peaks(arc, qwen3, "qwen14b.toml", 79, *longest)
    small = peaks(arc, qwen3, "qwen14b-24gb.toml", 23)

    assert [peak["advice"] for peak in [*large.values(), *small.values()]] == [None] * 6
    # The input of each of the 40 layers is kept: 5,120 numbers of two bytes for each token.
    assert large["sft"]["parts"]["kept"] == 40 * 5120 * 2 * 40_960

    # NF4 takes half a byte for each weight and a scale for every 64. The embedding and the output
    # layer stay in bf16.
    linear_weights = 40 * 5120 * (2 * 5120 + 2 * 1024 + 3 * 17408)
    expected = linear_weights / 2 + linear_weights / 64 * 2 + 2 * 151_936 * 5120 * 2
    assert 0 <= small["sft"]["parts"]["weights"] - expected < 1e6


def test_the_settings_that_plan_advises_make_the_work_fit(arc, qwen3):
    before = peaks(arc, qwen3, "qwen14b.toml", 24)
    assert 'model.quantization = "nf4"' in before["sft"]["advice"]

    for work, peak in before.items():
        advised = re.findall("`(.*?)`", peak["advice"])
        flags = [part for setting in advised for part in ("--set", setting)]
        flags += options(episode={"answer_tokens": 100})
        after = peaks(arc, qwen3, "qwen14b.toml", 24, *flags)[work]
        assert peak["bytes"] > 24 * GIB >= after["bytes"]
        assert after["advice"] is None


def test_by_default_the_plan_keeps_all_that_fits_and_never_recomputes_attention(arc, qwen3):
    def sft(tokens):
        settings = options(episode={"max_tokens": tokens}, sft={"max_tokens": tokens})
        return peaks(arc, qwen3, "qwen14b.toml", 79, *settings)["sft"]

    short = sft(8192)
    long = sft(40_960)
    assert short["layers"] == {"without_products": 0, "without_attention": 0, "on_host": 0}
    assert long["layers"]["without_products"] > 30
    assert long["layers"]["without_attention"] == 0
    assert 0.85 * 79 * GIB < long["bytes"] <= 0.92 * 79 * GIB


def test_the_peak_follows_the_fullest_micro_batch_and_not_the_longest_trace(arc, qwen3):
    def kept_bytes(lengths, share_prompt=False):
        write_traces(arc.folder / "traces.jsonl", lengths, share_prompt)
        data = options(sft={"data": "traces.jsonl"}, trainer={"recompute": False})
        return peaks(arc, qwen3, ONE_CARD, "h100", *data)["sft"]["parts"]["kept"]

    # A pass takes 8,192 tokens, so only the two shorter traces share one.
    assert kept_bytes([5000, 4000, 4000]) == pytest.approx(8 / 5 * kept_bytes([5000]), rel=0.02)
    # Each trace has 2,000 tokens after a shared prompt of 4,000, so all four fit in one pass.
    assert kept_bytes([6000] * 4, share_prompt=True) > 12 / 5 * kept_bytes([5000])


def test_fp8_halves_the_weights_so_that_sampling_fits_24_gb(arc, qwen3):
    fp8 = options(model={"quantization": "fp8"}, sampler={"memory_gb": 2.5})
    sampling = peaks(arc, qwen3, "qwen14b-24gb.toml", 23, *fp8)["sampling"]
    linear_weights = 40 * 5120 * (2 * 5120 + 2 * 1024 + 3 * 17408)

    assert 0 <= sampling["parts"]["weights"] - linear_weights - 2 * 151_936 * 5120 * 2 < 1e7
    assert sampling["bytes"] < 23 * GIB
    assert sampling["advice"] is None


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max"}),
        ("3:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "5000"}),
    ],
)
def test_the_hosts_memory_is_what_its_control_group_allows(tmp_path, listing, files):
    assert host_memory(tmp_path) == psutil.virtual_memory().total

    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    assert host_memory(tmp_path) == 5000


def test_one_card_holds_the_whole_recipe_and_64_episodes_of_4000_tokens(arc, qwen3):
    assert all(peak["advice"] is None for peak in peaks(arc, qwen3, ONE_CARD, 79).values())

    plan = ["plan", ROOT / "configs" / ONE_CARD, "--gpu=79", *options(model={"name": str(qwen3)})]
    printed = arc(*plan).stdout
    tokens, episodes = re.search(r"for (\d+) tokens: .* or (\d+) of 4000", printed).groups()

    assert int(episodes) >= 64
    # The KV cache takes 160 KiB a token, and must fit beside the weights and the optimiser.
    assert int(tokens) * 160 * 1024 < (0.92 * 79 - 27.5 - 2) * GIB
