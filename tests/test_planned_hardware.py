"""`plan` for hardware that the user names."""

import re
from pathlib import Path

import pytest
from arc_train import Run
from conftest import options

PRESET = Path(__file__).parents[1] / "configs/qwen14b.toml"


@pytest.fixture
def plan_command(qwen3):
    """The arguments of `plan` for the preset, with a few generated tasks."""
    seeds = {"distill": 0, "rl": 1, "eval": 2}
    sets = [f"--set={key}.tasks={{generate={{count=64,seed={n}}}}}" for key, n in seeds.items()]
    sets += ["--set=eval.overlaps=exclude"]
    return ["plan", PRESET, *sets, *options(model={"name": str(qwen3)})]


def stages(plan):
    return {stage["stage"]: stage for stage in plan["time"]["stages"]}


def test_each_card_has_its_own_memory_and_its_data_sheets_speed(arc, plan_command):
    # From the data sheets: dense bf16 TFLOP/s, and memory bandwidth in GB/s.
    sheets = {"h100": (989, 3350), "H200": (989, 4800), "a100": (312, 2039), "l4": (121, 300)}
    plans = {card: arc.json(*plan_command, f"--gpu={card}")[0] for card in sheets}
    for card, (tflops, gigabytes) in sheets.items():
        time = plans[card]["time"]
        assert time["peak_flops"] == pytest.approx(798e12 * tflops / 989)
        assert time["bandwidth"] == pytest.approx(3e12 * gigabytes / 3350)
        assert f"as an {card.upper()} has" in time["assumes"]

    assert [plan["device_bytes"] // 10**9 for plan in plans.values()] == [85, 150, 85, 23]
    assert "nf4" in plans["l4"]["peaks"][0]["advice"]

    (sized,) = arc.json(*plan_command, "--gpu=80")
    assert sized["device_bytes"] == 80 << 30
    assert sized["time"]["peak_flops"] == pytest.approx(798e12)


@pytest.mark.parametrize(("gpus", "nodes"), [(1, 1), (4, 1), (8, 1), (16, 1), (8, 2)])
def test_the_preset_fits_and_uses_every_gpu_of_any_machine(arc, plan_command, gpus, nodes):
    (plan,) = arc.json(*plan_command, "--gpu=h100", f"--gpus={gpus}", f"--nodes={nodes}")

    count = gpus * nodes
    assert plan["gpus"] == {"all": count, "sft": count, "rl": count, "servers": 0, "eval": count}
    assert [peak["advice"] for peak in plan["peaks"]] == [None] * 3
    assert stages(plan)["rl"]["idle_share"] < 0.1


def test_with_servers_one_node_is_split_the_quickest_way_and_several_by_node(arc, plan_command):
    command = [*plan_command, "--gpu=h100", *options(servers={"api": "vllm", "staleness": 3})]

    def rl_hours(trainers):
        lists = {"rl": list(range(trainers)), "servers": list(range(trainers, 4))}
        return stages(*arc.json(*command, *options(devices=lists)))["rl"]["hours"]

    (chosen,) = arc.json(*command, "--gpus=4")
    assert stages(chosen)["rl"]["hours"] == min(rl_hours(trainers) for trainers in (1, 2, 3))

    (three_nodes,) = arc.json(*command, "--gpus=4", "--nodes=3")
    assert three_nodes["gpus"] == {"all": 12, "sft": 12, "rl": 4, "servers": 8, "eval": 12}


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"eval": [7]}, {"sft": 7, "rl": 7, "eval": 1}),
        ({"sft": [0, 1]}, {"sft": 2, "rl": 1, "eval": 1}),
        ({"rl": []}, {"sft": 1, "rl": 1, "eval": 1}),
    ],
)
def test_lists_of_gpus_keep_their_meaning(arc, plan_command, lists, expected):
    (plan,) = arc.json(*plan_command, "--gpu=h100", "--gpus=8", *options(devices=lists))
    assert plan["gpus"] == {"all": 8, "servers": 0, **expected}


def test_one_node_must_have_the_gpus_that_the_config_lists(arc, plan_command):
    refusal = arc.refusal(*plan_command, "--gpu=l4", "--gpus=4", "--set=devices.sft=[3,4]")
    assert "`devices.sft` names GPU 4, and there are 4" in refusal

    idle = arc(*plan_command, "--gpu=h100", "--gpus=8", "--set=devices.sft=[]").stderr
    assert "`devices.sft` lists no GPUs, so that stage uses 1 of the 8" in idle


def test_plan_shows_the_idle_share_and_advice_that_saves_what_it_says(arc, plan_command):
    command = [*plan_command, "--gpu=h100", "--gpus=8"]
    (plan,) = arc.json(*command, *options(sampler={"staleness": 0}))
    on_policy = stages(plan)["rl"]
    (advice,) = [each for each in on_policy["advice"] if "staleness" in each]
    setting, percent = re.fullmatch(r"`(.*)` would save (\d+)%", advice).groups()

    advised = stages(*arc.json(*command, "--set", setting))["rl"]
    assert advised["hours"] / on_policy["hours"] == pytest.approx(1 - int(percent) / 100, abs=0.01)
    assert advised["idle_share"] < 0.05 < 0.3 < on_policy["idle_share"]

    text = arc(*command, *options(devices={"rl": [0, 1]})).stdout
    assert "the GPUs are idle for 75% of the time" in text
    assert "sampling and training in turn on all 8 GPUs" in text
    for part in ("for held-out checks", "for evaluations", "on the first node"):
        assert part in text


def test_balancing_keeps_seven_ranks_busy_with_sixteen_traces_a_step(arc, plan_command):
    def sft_idle_share(balance_ranks):
        settings = options(sft={"balance_ranks": balance_ranks})
        (plan,) = arc.json(*plan_command, "--gpu=h100", "--gpus=7", "--spread=0", *settings)
        return stages(plan)["sft"]["idle_share"]

    # Without balancing, two of the ranks have three traces.
    assert sft_idle_share(1) == pytest.approx(1 - 16 / 21, abs=0.02)
    assert sft_idle_share(7) < 0.05


def test_planning_fp8_on_an_a100_warns_that_it_has_no_fp8_products(arc, plan_command):
    fp8 = [*plan_command, "--set=model.quantization=fp8"]
    assert "an A100 has no FP8 products" in arc(*fp8, "--gpu=a100").stderr
    assert "FP8 products" not in arc(*fp8, "--gpu=h100").stderr


@pytest.mark.parametrize(
    "flags", [["--gpu=t4"], ["--gpu=0"], ["--gpus=8"], ["--gpu=l4", "--nodes=0"], ["--spread=nan"]]
)
def test_unknown_hardware_is_refused(arc, plan_command, flags):
    assert flags[-1].partition("=")[0] in arc(*plan_command, *flags, status=2).stderr


def test_the_python_api_plans_for_named_hardware(qwen3):
    few = {"tasks": "arc-agi-2/evaluation"}
    run = Run(PRESET, model={"name": str(qwen3)}, distill=few, rl=few, eval={"overlaps": "allow"})
    assert stages(run.plan(gpu="a100", gpus=2, nodes=2))["sft"]["assumes"].endswith("on 4 devices")
