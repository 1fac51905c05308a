"""`plan` for hardware that the user names."""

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


def test_several_nodes_train_on_all_gpus_and_rl_serves_on_all_but_the_first_node(arc, plan_command):
    (one_gpu_plan,) = arc.json(*plan_command, "--gpu=h100", "--set=devices.sft=[]")
    (three_node_plan,) = arc.json(*plan_command, "--gpu=h100", "--gpus=4", "--nodes=3")
    one_gpu = stages(one_gpu_plan)
    three_nodes = stages(three_node_plan)

    assert one_gpu["sft"]["assumes"].endswith("on 1 device")
    assert three_nodes["sft"]["hours"] == pytest.approx(one_gpu["sft"]["hours"] / 12)
    assert "to sample on 8 devices" in three_nodes["rl"]["assumes"]
    assert three_nodes["rl"]["assumes"].endswith("to update on 4 devices")
    assert three_nodes["eval"]["assumes"].endswith("on 12 devices")

    # The command from docs/gpus.md. Without --gpus, a node has as many as the preset's lists need.
    (two_node_plan,) = arc.json(*plan_command, "--gpu=h100", "--nodes=2", "--set=devices.sft=[]")
    assert stages(two_node_plan)["sft"]["assumes"].endswith("on 16 devices")


def test_one_node_must_have_the_gpus_that_the_config_lists(arc, plan_command):
    refusal = arc.refusal(*plan_command, "--gpu=l4", "--gpus=4")
    assert "`devices.sft` names GPU 4, and there are 4" in refusal

    idle = arc(*plan_command, "--gpu=h100", "--gpus=8", "--set=devices.sft=[]").stderr
    assert "`devices.sft` lists no GPUs, so that stage uses 1 of the 8" in idle


def test_planning_fp8_on_an_a100_warns_that_it_has_no_fp8_products(arc, plan_command):
    fp8 = [*plan_command, "--set=model.quantization=fp8"]
    assert "an A100 has no FP8 products" in arc(*fp8, "--gpu=a100").stderr
    assert "FP8 products" not in arc(*fp8, "--gpu=h100").stderr


@pytest.mark.parametrize(
    "flags", [["--gpu=t4"], ["--gpu=0"], ["--gpus=8"], ["--gpu=l4", "--nodes=0"]]
)
def test_unknown_hardware_is_refused(arc, plan_command, flags):
    assert flags[-1].partition("=")[0] in arc(*plan_command, *flags, status=2).stderr


def test_the_python_api_plans_for_named_hardware(qwen3):
    few = {"tasks": "arc-agi-2/evaluation"}
    run = Run(PRESET, model={"name": str(qwen3)}, distill=few, rl=few, eval={"overlaps": "allow"})
    assert stages(run.plan(gpu="a100", gpus=2, nodes=2))["sft"]["assumes"].endswith("on 4 devices")
