"""`plan --simulate` on the Qwen3-14B preset, against arithmetic and against `plan`'s estimate."""

import pytest
from bench_node import FP8_CACHE, RESERVED_ON_SERVERS, model_rl, preset_runs

FLAGS = ["--gpus=8", "--stride=64"]


@pytest.fixture
def runs(tmp_path, qwen3):
    few = {"distill.tasks": {"generate": {"count": 1}}, "eval.overlaps": "allow"}
    few["eval.tasks"] = {"generate": {"count": 1, "seed": 1}}
    return preset_runs(tmp_path, qwen3) | few | {"rl.steps": 40}


def test_one_episode_at_a_time_takes_the_time_of_its_bytes_and_flops(runs):
    runs |= {"rl.steps": 1, "rl.groups": 1, "rl.group_size": 2, "rl.refills": 0}
    runs |= {"sampler.max_episodes": 1, "rl.tasks": {"generate": {"count": 1, "seed": 2}}}
    plan = runs.plan("--gpu=h100", "--simulate", "--spread=0", "--stride=1")
    simulated = plan["simulated_rl"]
    prompt = plan["tasks"][1]["prompt_tokens"]["median"]
    written = simulated["written_tokens"]
    assert written == (32_768 - prompt) // 2

    # Each token reads 14.0 billion weights of two bytes, and 160 KiB for each earlier token.
    context = prompt + written / 2
    traffic = 2 * written * (2 * 14.0e9 + 160 * 1024 * context) / 1.5e12
    # Sampling multiplies by each weight once. Training does so twice, and up to once more.
    forward = 2 * written * (2 * 14.0e9 + 4 * 5120 * 40 * context) / 399e12
    training = simulated["trained_groups_per_step"] * forward
    seconds = simulated["hours"] * 3600
    assert traffic + forward + 2 * training < seconds < 1.02 * (traffic + forward + 3 * training)


@pytest.mark.parametrize(
    "settings",
    [{}, RESERVED_ON_SERVERS, FP8_CACHE, {"sampler.staleness": 1}, {"rl.validation": 0.05}],
    ids=["preset", "servers", "fp8", "staleness-1", "held-out"],
)
def test_plans_estimate_is_within_15_percent_of_the_simulation(runs, settings):
    modelled = model_rl(runs | settings, *FLAGS)
    assert modelled.planned_hours == pytest.approx(modelled.hours, rel=0.15)


def test_the_preset_keeps_every_gpu_busy_and_its_cache_full_and_drops_no_long_episode(runs):
    plan = runs.plan("--gpu=h100", "--simulate", *FLAGS)
    simulated = plan["simulated_rl"]

    assert min(simulated["busy_shares"]) > 0.9
    assert simulated["cache_fill"] > 0.75
    assert simulated["staleness"] == 3
    assert 8 <= simulated["trained_groups_per_step"] < 9
    half_of_the_room = (32_768 - plan["tasks"][1]["prompt_tokens"]["median"]) / 2
    assert simulated["written_tokens"] == pytest.approx(half_of_the_room, rel=0.05)
