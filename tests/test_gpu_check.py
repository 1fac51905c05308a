"""scripts/gpu-check and scripts/count-work, as far as a CPU can run them."""

import json
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parents[1] / "scripts"


def script(name, *arguments):
    return subprocess.run([SCRIPTS / name, *arguments], capture_output=True, text=True)


def test_without_a_gpu_it_fails(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = script("gpu-check")
    assert done.returncode == 1 and "no CUDA device" in done.stderr


@pytest.mark.long
def test_a_dry_run_takes_every_step():
    done = script("gpu-check", "--dry-run")
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = re.findall(r"(?m)^(ok|measured|NOT CHECKED): (\w+)", done.stdout)
    assert verdicts.count(("ok", "gradients")) == 14 and verdicts.count(("ok", "sampler")) == 2
    assert verdicts.count(("ok", "graphs")) == 1 and verdicts.count(("measured", "decoding")) == 3
    assert verdicts.count(("measured", "memory")) == 4
    assert "FP8 against TRL" in done.stdout
    left_out = re.findall(r"(?m)^NOT CHECKED: (.*?):", done.stdout)
    assert set(left_out) <= {"Unsloth", "TRL with Liger", "vLLM"}


def test_what_the_time_does_not_reach_fails():
    done = script("gpu-check", "--dry-run", "--only=parity", "--minutes=0.0001")
    assert done.returncode == 1 and "FAILED: parity: the time is up" in done.stdout


@pytest.mark.long
def test_a_step_does_no_more_arithmetic_than_it_must_unless_it_is_told_to_recompute():
    done = script("count-work")
    assert done.returncode == 0, done.stdout + done.stderr
    *_, recomputing = map(json.loads, done.stdout.splitlines())
    assert recomputing["matmul"] > 1.3 and recomputing["attention forward"] == 2
