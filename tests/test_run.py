"""`arc_train.Run`, against what the command does and prints."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import arc_train
import numpy as np
import psutil
import pytest
import torch
from arc_train import Run
from coin_flip import set_up, weights
from conftest import options, wait_for
from records import flip_task, read_lines, task, write_lines

SWEEP = Path(__file__).parents[1] / "examples/sweep.py"


@pytest.fixture
def arc(arc, tiny, monkeypatch):
    set_up(arc.folder, tiny)
    monkeypatch.chdir(arc.folder)
    return arc


def test_sft_gives_the_commands_weights_and_each_step_once_across_a_resume(arc, capsys):
    seen = []
    constant_rate = {"decay": "none", "warmup": 0}
    Run("run.toml", sft={"steps": 2, **constant_rate}).sft(on_step=seen.append)
    last = Run("run.toml", sft={"steps": 5, **constant_rate}).sft(on_step=seen.append)

    assert seen == read_lines(arc.folder / "run/sft/metrics.jsonl")
    assert last == seen[4]

    shown = capsys.readouterr().err
    assert "5/5" in shown
    assert "resuming after step 2" in shown
    assert "\x1e" not in shown

    (printed,) = arc.json(
        "sft", "run.toml", *options(sft={"steps": 5, **constant_rate}, run={"dir": "b"})
    )

    assert printed == read_lines(arc.folder / "b/sft/metrics.jsonl")[4]
    assert torch.equal(weights(arc.folder / "run/sft"), weights(arc.folder / "b/sft"))


def test_the_later_stages_return_what_the_commands_print(after_sft):
    arc = after_sft
    overrides = {
        "rl": {"steps": 2, "groups": 1},
        "eval": {"samples": 2},
        "distill": {"tasks": "tasks.jsonl"},
    }
    run = Run(arc.folder / "run.toml", **overrides)

    assert run.rl() == read_lines(arc.folder / "run/rl/metrics.jsonl")[1]

    again = []
    run.rl(from_step=1, on_step=again.append)
    assert [line["step"] for line in again] == [2]

    results = run.eval("sft", Path("rl"))
    assert results == arc.json("eval", "--checkpoint=sft", "--checkpoint=rl", *options(**overrides))

    plan = run.plan(gpu=80)
    distilled = Run("run.toml", **overrides, episode={"max_tokens": 2000}).distill()
    assert plan["device_bytes"] == 80 << 30
    assert distilled["solved"] == 2
    for value, kind in [(results[0], "Evaluation"), (plan, "Plan"), (distilled, "Yield")]:
        assert set(value) == set(getattr(arc_train, kind).__required_keys__)

    run.export("-merged", checkpoint="sft", merge=True)
    assert (arc.folder / "-merged/config.json").exists()

    flip = {"id": "t", **flip_task()}
    episode = run.solve(flip, checkpoint="sft")
    write_lines(arc.folder / "task.json", [flip])

    assert [episode] == arc.json("solve", "task.json", "--checkpoint=sft")
    assert episode["messages"][2]["content"] == "42"


def test_overrides_reach_the_config_as_they_are(arc):
    awkward_text = 'a "b" \\ c = {é😀}\x7f, [d]'
    tasks = [{"source": "tasks.jsonl", "ids": np.array(["tasks-1"])}]
    sft = {"steps": 1, "learning_rate": np.float64(1e-7), "data": (Path("traces.jsonl"),)}
    Run(
        "run.toml", sft=sft, eval={"tasks": tasks}, teacher={"extra": {"a": {"b": [awkward_text]}}}
    ).sft()
    resolved = tomllib.loads((arc.folder / "run/config.toml").read_text())

    assert resolved["teacher"]["extra"] == {"a": {"b": [awkward_text]}}
    assert resolved["eval"]["tasks"][0]["ids"] == ["tasks-1"]
    assert resolved["sft"]["learning_rate"] == 1e-7
    assert resolved["sft"]["batch_size"] == 4


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda: Run("run.toml", rl={"step": 1}).rl(), "unknown key `rl.step`.*`steps`"),
        (lambda: Run("-gone.toml").sft(), "-gone.toml"),
        (lambda: Run("run.toml", sft={"steps": None}), "`sft.steps` cannot be None"),
        (lambda: Run("run.toml", sft={"data": print}), "cannot be written as JSON"),
        (lambda: Run("run.toml").eval("rl"), "holds no adapter"),
        (lambda: Run("run.toml").plan(gpu=0), "--gpu"),
        (lambda: Run("run.toml").solve({"train": []}), "`train` is empty"),
    ],
)
def test_bad_input_is_named(arc, use, expected):
    with pytest.raises(arc_train.BadInput, match=f"(?s){expected}"):
        use()


def test_any_other_failure_is_a_runtime_error(arc):
    def kill(metrics):
        if metrics["step"] != 1:
            return
        for child in psutil.Process().children():
            if "run.toml" in child.cmdline():
                child.kill()

    with pytest.raises(RuntimeError, match="ended with status -9"):
        Run("run.toml", sft={"steps": 10**6}).sft(on_step=kill)

    unsolvable = task([([[1]], [[2]]), ([[1]], [[3]])], [([[1]], [[4]])])
    write_lines(arc.folder / "hard.jsonl", [unsolvable])
    with pytest.raises(RuntimeError, match="the teacher solved no task\nhint: "):
        Run("run.toml", teacher={"api": "search"}, distill={"tasks": "hard.jsonl"}).distill()


def test_an_exception_in_the_callback_stops_two_ranks_with_their_steps_saved(arc):
    def stop_at_step_3(metrics):
        if metrics["step"] == 3:
            raise StopIteration("enough")

    endless = {"steps": 10**6, "checkpoint_every": 10**6}
    with pytest.raises(StopIteration, match="enough"):
        Run("run.toml", sft=endless, devices={"cpu_ranks": 2}).sft(on_step=stop_at_step_3)
    assert arc.steps("sft") >= 3
    assert (arc.folder / f"run/sft/checkpoints/step-{arc.steps('sft'):06}").exists()


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_the_run_is_saved_on_ctrl_c_and_when_the_calling_process_dies(arc, blow):
    code = "import arc_train; arc_train.Run('run.toml', sft={'steps': 10**6}).sft()"
    command_line = [sys.executable, "-c", code]

    with subprocess.Popen(
        command_line, stderr=subprocess.PIPE, text=True, process_group=0
    ) as caller:
        wait_for(lambda: arc.steps("sft") >= 3, caller)
        (command,) = psutil.Process(caller.pid).children()
        os.killpg(caller.pid, blow)
        text = caller.communicate()[1]

    wait_for(lambda: not command.is_running() or command.status() == psutil.STATUS_ZOMBIE)
    assert (arc.folder / f"run/sft/checkpoints/step-{arc.steps('sft'):06}").exists()

    if blow != signal.SIGKILL:
        assert "is saved" in text
        assert text.endswith("KeyboardInterrupt\n")


def test_the_sweep_trains_and_scores_a_run_for_each_rate(after_sft):
    folder = after_sft.folder
    shutil.copytree(folder / "run", folder / "sweep/cold-start")
    config = (folder / "run.toml").read_text().replace("steps = 8", "steps = 1")
    (folder / "run.toml").write_text(config.replace("samples = 32", "samples = 2"))
    command = [sys.executable, SWEEP, "run.toml", "--out=sweep"]
    printed = subprocess.check_output(command, cwd=folder, text=True).splitlines()
    for rate, row in zip([3e-6, 1e-5, 3e-5], printed, strict=True):
        run = folder / f"sweep/rate-{rate:g}"
        assert tomllib.loads((run / "config.toml").read_text())["rl"]["learning_rate"] == rate

        score = json.loads((run / "eval/rl/result.json").read_text())["pass_at_1"]
        assert row.startswith(f"rate {rate:g}:")
        assert row.endswith(f"pass@1 {score:.2f}")
