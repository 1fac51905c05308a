"""scripts/gpu-check on null GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from conftest import wait_for
from gpu_checklist import CHECKS
from gpu_references import write_references
from nullgpu import NullGpu
from workloads import TINY

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[1] / "scripts/gpu-check"
# A time limit that no machine reaches.
AMPLE_TIME = "--seconds=3000"


def gpu_check(folder, machine, *arguments):
    env = os.environ | machine.environment()
    return subprocess.run([SCRIPT, *arguments], cwd=folder, env=env, capture_output=True, text=True)


def stored_lines(folder):
    path = folder / "gpu-check/results.jsonl"
    lines = path.read_text().split("\n")[1:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def verdicts(folder):
    return [(line["check"], line["verdict"]) for line in stored_lines(folder) if "verdict" in line]


def started_checks(folder):
    return [line["check"] for line in stored_lines(folder) if line.get("event") == "started"]


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references") / "tiny"
    write_references(folder, TINY, [101, 110, 131])
    return f"--references={folder}"


def test_gpu_check_fails_without_a_gpu(tmp_path):
    done = gpu_check(tmp_path, NullGpu(count=0))

    assert done.returncode == 1
    assert "no CUDA device" in done.stderr


def test_with_data_every_check_of_a_small_model_passes(tmp_path, references):
    names = [check.name for check in CHECKS if check.name.startswith(("tiny", "sft", "rl"))]
    machine = NullGpu(count=2, with_data=True)

    done = gpu_check(tmp_path, machine, references, AMPLE_TIME, "--only", *names)

    assert done.returncode == 0, done.stdout + done.stderr
    assert set(verdicts(tmp_path)) == {(name, "ok") for name in names}
    assert len(names) == 13


def test_a_wrong_gradient_fails_and_the_next_check_still_runs(tmp_path, references):
    # Without data, every gradient is zero.
    done = gpu_check(tmp_path, NullGpu(), references, AMPLE_TIME, "--only", "tiny-sft", "vllm")

    assert done.returncode == 1
    assert verdicts(tmp_path) == [("tiny-sft", "FAILED"), ("vllm", "NOT CHECKED")]


def test_after_a_kill_the_results_so_far_are_stored_and_the_next_call_goes_on(tmp_path):
    chosen = [AMPLE_TIME, "--only", "kernels", "layers", "training", "decoding"]
    machine = NullGpu(stop_token=258, turn_tokens=2000)
    env = os.environ | machine.environment()

    with subprocess.Popen([SCRIPT, *chosen], cwd=tmp_path, env=env) as first:
        log = tmp_path / "gpu-check/layers.log"
        wait_for(lambda: log.exists() and "back end" in log.read_text(), first)
        children = psutil.Process(first.pid).children(recursive=True)
        first.kill()

    assert verdicts(tmp_path) == [("kernels", "ok")]

    wait_for(lambda: not any(is_alive(process) for process in children))

    done = gpu_check(tmp_path, machine, *chosen)
    assert done.returncode == 0, done.stdout + done.stderr
    assert started_checks(tmp_path) == ["kernels", "layers", "layers", "training", "decoding"]
    assert verdicts(tmp_path)[1:] == [
        ("layers", "measured"),
        ("training", "measured"),
        ("training", "ok"),
        ("decoding", "measured"),
        ("decoding", "ok"),
    ]

    other_card = gpu_check(tmp_path, NullGpu("l4"), *chosen)
    assert other_card.returncode == 1
    assert "name another folder" in other_card.stderr


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_call_without_time_for_a_check_says_what_is_left(tmp_path):
    done = gpu_check(tmp_path, NullGpu(), "--seconds=1")

    assert done.returncode == 3
    assert "Run it again for: kernels, tiny-sft, tiny-rl" in done.stdout
    assert started_checks(tmp_path) == []


HANGING = """
import sys, time, gpu_check
from gpu_checklist import Check

def hang(report, bench):
    report.say("measured", "something", "before it hangs")
    time.sleep(3000)

gpu_check.CHECKS[:] = [
    Check("timed-out", hang, seconds=3),
    Check("cut-off", hang, seconds=3000),
    Check("last", lambda report, bench: report.say("ok", "it", "ran")),
]
gpu_check.LEAST_SECONDS = 0.5
gpu_check.NULL_GPU_SLOWDOWN = 1
gpu_check._seconds_since_start = lambda: 0
sys.exit(gpu_check.main())
"""


def test_a_hanging_check_fails_or_is_postponed_and_keeps_its_findings(tmp_path):
    env = os.environ | NullGpu().environment()

    for _ in range(3):
        subprocess.run([sys.executable, "-c", HANGING, "--seconds=12"], cwd=tmp_path, env=env)

    assert started_checks(tmp_path)[:4] == ["timed-out", "cut-off", "cut-off", "last"]
    assert verdicts(tmp_path)[:2] == [("timed-out", "measured"), ("timed-out", "FAILED")]
    assert ("cut-off", "FAILED") not in verdicts(tmp_path)
