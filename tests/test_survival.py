"""Runs that are killed, interrupted, changed, or out of disk."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from coin_flip import set_up, weights
from conftest import COMMAND, options, wait_for
from records import read_lines
from safetensors.torch import load_file, save_file


def reproducible_metrics(stage):
    """A stage's metrics, without those that depend on the machine's speed or memory."""
    lines = read_lines(stage / "metrics.jsonl")
    machine_suffixes = ("seconds", "bytes", "per_second", "mfu")
    return [
        {key: line[key] for key in line if not key.endswith(machine_suffixes)} for line in lines
    ]


def assert_survives(arc, command, stage, signals, steps_between, seconds):
    """Interrupts a command repeatedly, and checks that it ends as an unbroken run does.

    The signals come `steps_between` steps apart, each after a random delay of up to `seconds`.
    """
    folder = arc.folder / "run" / stage

    arc(*command)
    unbroken = weights(folder)
    metrics = reproducible_metrics(folder)
    kept = sorted(folder.glob("checkpoints/*"))
    shutil.rmtree(folder)

    delays = random.Random(0)
    for count, signal_number in enumerate(signals, 1):
        # Only a process that has begun to train has anything to save.
        least_steps = 0 if signal_number == signal.SIGKILL else arc.steps(stage) + 1
        goal = max(count * steps_between, least_steps)
        with arc.background(*command) as job:
            wait_for(lambda goal=goal: arc.steps(stage) >= goal, job)
            time.sleep(delays.uniform(0, seconds))
            job.send_signal(signal_number)
            text = job.communicate()[1]
        if signal_number != signal.SIGKILL:
            assert job.returncode == 128 + signal_number, text
            assert f"step {arc.steps(stage)} is saved" in text

    arc(*command)
    assert torch.equal(weights(folder), unbroken)
    assert reproducible_metrics(folder) == metrics
    assert not list(folder.rglob(".draft-*"))
    assert sorted(folder.glob("checkpoints/*")) == kept


def test_sft_ends_with_the_weights_of_an_unbroken_run(arc, tiny):
    set_up(arc.folder, tiny)
    command = ["sft", "run.toml", *options(sft={"batch_size": 3, "checkpoint_every": 2})]
    signals = [signal.SIGINT, signal.SIGTERM, *[signal.SIGKILL] * 6]
    assert_survives(arc, command, "sft", signals, 15, 0.05)


def test_nan_in_a_checkpoint_is_damage_and_is_not_read_as_null(arc, tiny):
    set_up(arc.folder, tiny)
    arc("sft", "run.toml", "--set=sft.steps=1")
    state = arc.folder / "run/sft/checkpoints/step-000001/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"curriculum": float("nan")}))

    assert "state.json" in arc.refusal("sft", "run.toml", "--set=sft.steps=2")


def test_deterministic_rl_ends_with_the_weights_of_an_unbroken_run(after_sft):
    # In bf16, an episode's rounding depends on which other episodes share its batch.
    command = ["rl", *options(model={"dtype": "bf16"}, rl={"learning_rate": 1e-4, "refills": 1})]
    command += options(sampler={"deterministic": True, "max_episodes": 9})
    assert_survives(after_sft, command, "rl", [signal.SIGINT, *[signal.SIGKILL] * 3], 1, 0.3)


def test_a_full_disk_loses_no_checkpoint(arc, tiny):
    set_up(arc.folder, tiny)
    settings = options(run={"keep_checkpoints": 1}, sft={"checkpoint_every": 1})

    arc("sft", "run.toml", *settings, *options(sft={"steps": 2}))
    stage = arc.folder / "run/sft"
    before = weights(stage)
    # The limit on file size allows an adapter, but not the optimiser's state.
    room = (stage / "adapter/adapter_model.safetensors").stat().st_size
    full = subprocess.run(
        [COMMAND, "sft", "run.toml", *settings],
        cwd=arc.folder,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )

    assert full.returncode == 1
    assert "cannot write" in full.stderr
    assert [path.name for path in stage.glob("checkpoints/*")] == ["step-000002"]
    assert torch.equal(weights(stage), before)
    assert "resuming after step 2" in arc("sft", "run.toml", *options(sft={"steps": 3})).stderr


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(arc, tiny):
    set_up(arc.folder, tiny)
    settings = options(run={"keep_checkpoints": 1}, sft={"checkpoint_every": 1})
    # Each step multiplies the adapter by -9, until it overflows.
    settings += options(optimizer={"weight_decay": 10}, sft={"learning_rate": 1, "warmup": 0})

    assert "not finite" in arc("sft", "run.toml", *settings, status=1).stderr

    good, newest = sorted((arc.folder / "run/sft/checkpoints").iterdir())
    assert good.name == f"step-{arc.steps('sft') - 1:06}"
    assert weights(good).isfinite().all()

    shutil.rmtree(newest)
    gentle = options(sft={"steps": arc.steps("sft"), "learning_rate": 0})
    assert "resuming after step" in arc("sft", "run.toml", *gentle).stderr


def test_a_second_trainer_cannot_open_a_live_run(after_sft):
    arc = after_sft
    with arc.background("sft", "run.toml", *options(sft={"steps": 10**6})) as job:
        wait_for(lambda: arc.steps("sft") > 150, job)
        for command in (["sft", "run.toml"], ["rl"], ["rl", "--pilot"]):
            assert "another process is training" in arc.refusal(*command)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("weights", "was trained on"),
        ("config", "its model's rms_norm_eps has changed"),
        ("quantization", 'its model\'s quantization has changed from "none" to "nf4"'),
        ("place", "resuming after step 150"),
    ],
)
def test_a_changed_model_is_refused_and_a_moved_one_is_not(after_sft, tiny, change, expected):
    model = shutil.copytree(tiny, after_sft.folder / "model")
    settings = {"name": "model"}
    if change == "quantization":
        settings["quantization"] = "nf4"
    if change == "weights":
        tensors = load_file(model / "model.safetensors")
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1.01
        save_file(tensors, model / "model.safetensors")
    if change == "config":
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps({**config, "rms_norm_eps": 0.1}))
    status = 0 if change == "place" else 2

    assert expected in after_sft("sft", "run.toml", *options(model=settings), status=status).stderr
