"""`doctor` finds each fault that a test sets up, and says how to fix it."""

import json
import sys

import pytest
from conftest import options
from http_server import JsonServer


@pytest.fixture
def doctor(arc, tiny):
    """A function that runs `doctor --json` and returns the findings by the name of their check."""

    def examine(status=0, env=None, model=tiny, model_settings=None, **sections):
        settings = options(model={"name": str(model), **(model_settings or {})}, **sections)
        lines = arc("doctor", "--json", *settings, status=status, env=env).stdout.splitlines()
        findings = {each["check"]: each for each in map(json.loads, lines)}
        assert all((each["hint"] is None) == (each["status"] == "ok") for each in findings.values())
        return findings

    return examine


def failures(findings):
    return {name: each["detail"] for name, each in findings.items() if each["status"] == "failed"}


def write_script(folder, name, script):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_a_healthy_machine_passes_and_no_files_are_left_behind(arc, doctor):
    findings = doctor()

    assert list(findings) == ["gpu", "hub", "kernels", "sandbox", "servers", "disk"]
    assert all(findings[name]["status"] == "ok" for name in ("hub", "kernels", "sandbox"))
    assert not list(arc.folder.iterdir())


def test_doctor_runs_without_a_config(arc):
    offline = {"HF_HUB_CACHE": str(arc.folder / "cache"), "HF_HUB_OFFLINE": "1"}

    output = arc("doctor", status=1, env=offline).stdout

    assert "hub      failed   cannot download `Qwen/Qwen3-14B`" in output
    assert "sandbox  ok" in output


def test_every_fault_is_reported_in_one_go(arc, doctor):
    write_script(arc.folder, "nvidia-smi", "echo 470.57")
    broken = write_script(arc.folder, "vllm", "echo 'ImportError: libcudart.so.12' >&2; exit 1")

    findings = doctor(
        status=1,
        env={"PATH": str(arc.folder), "CUDA_VISIBLE_DEVICES": ""},
        model="./nowhere",
        sandbox={"python": "/nowhere/python"},
        servers={"api": "vllm", "command": [broken, "serve"]},
        run={"dir": "vllm/run"},
    )

    faults = failures(findings)
    assert set(faults) == {"gpu", "hub", "sandbox", "servers", "disk"}
    assert "libcudart.so.12" in faults["servers"]
    assert "/nowhere/python" in faults["sandbox"]
    assert "Qwen3-14B's widths" in findings["kernels"]["detail"]


def test_the_model_is_tried_in_the_chat_format_that_the_config_forces(doctor):
    findings = doctor(status=1, model_settings={"chat_format": "llama3"})
    assert "which llama3 needs" in failures(findings)["hub"]


def test_servers_are_tried_by_their_command_or_their_urls(doctor):
    class Serving(JsonServer):
        def answer(self, *_):
            return 200, {"data": [{"id": "base", "root": "base"}]}

    assert not failures(doctor(servers={"api": "vllm", "command": [sys.executable, "-c", "1"]}))

    missing = doctor(status=1, servers={"api": "vllm", "command": ["no-such-server"]})
    assert "not installed" in failures(missing)["servers"]

    with Serving() as server:
        at_url = {"api": "vllm", "urls": [server.url]}
        findings = doctor(servers=at_url, sandbox={"isolation": "none"})

    assert findings["servers"]["status"] == "ok"
    assert findings["sandbox"]["status"] == "warning"
    assert server.url in failures(doctor(status=1, servers=at_url))["servers"]


def test_the_hub_is_asked_for_the_weights_without_a_download(arc, doctor):
    cache = {"HF_HUB_CACHE": str(arc.folder / "cache")}
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"

    # The model has 134.5 million parameters of two bytes each.
    assert "can be downloaded (0.3 GiB)" in doctor(env=cache, model=name)["hub"]["detail"]
    assert not list(arc.folder.glob("cache/**/*.safetensors"))

    offline = doctor(status=1, env=cache | {"HF_HUB_OFFLINE": "1"}, model=name)
    assert set(failures(offline)) == {"hub"}
