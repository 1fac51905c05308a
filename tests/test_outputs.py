"""A command overwrites only its own earlier output, and exposes no keys or ports."""

import contextlib
import ipaddress
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import letters
import psutil
import pytest
from conftest import options, ranks_of, wait_for
from own_envs import RuledTeacher, calling, in_turn, set_up
from records import flip_task, write_lines

NOTEBOOK = Path(__file__).parents[1] / "examples/kaggle.ipynb"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_export_does_not_replace_its_own_base_model(guesser):
    guesser("export", "run.toml", "--out=merged", "--merge")
    second = options(model={"name": "merged"}, run={"dir": "second"})
    guesser("rl", "run.toml", *second, *options(rl={"start_from": "base", "steps": 1}))
    before = contents(guesser.folder / "merged")

    assert "would replace" in guesser.refusal("export", "run.toml", "--out=merged", *second)
    assert contents(guesser.folder / "merged") == before


def test_an_output_is_written_through_a_link(guesser):
    (guesser.folder / "disk").mkdir()
    (guesser.folder / "link").symlink_to("disk")

    guesser("export", "run.toml", "--out=link")
    assert (guesser.folder / "link").is_symlink()
    assert (guesser.folder / "disk/README.md").exists()

    (guesser.folder / "link.jsonl").symlink_to("disk/tasks.jsonl")
    guesser("puzzles", "generate", "--count=1", "--out=link.jsonl")
    assert (guesser.folder / "link.jsonl").is_symlink()
    assert (guesser.folder / "disk/tasks.jsonl").stat().st_size > 0


@pytest.mark.parametrize(
    "command",
    [
        ["puzzles", "generate", "--count=1"],
        ["puzzles", "describe", "--count=1"],
        ["puzzles", "augment", "tasks.jsonl", "--copies=1"],
    ],
    ids=lambda command: command[1],
)
def test_an_unrelated_file_is_replaced_only_by_force(arc, command):
    write_lines(arc.folder / "tasks.jsonl", [flip_task()])
    (arc.folder / "mine.jsonl").write_text("years of work\n")

    assert "--force" in arc.refusal(*command, "--out=mine.jsonl")
    assert (arc.folder / "mine.jsonl").read_text() == "years of work\n"

    arc(*command, "--out=mine.jsonl", "--force")
    assert "years" not in (arc.folder / "mine.jsonl").read_text()


def test_not_even_force_replaces_an_input(arc):
    write_lines(arc.folder / "tasks.jsonl", [flip_task()])
    command = ["puzzles", "augment", "tasks.jsonl", "--out=tasks.jsonl", "--force"]

    assert "among the files to read" in arc.refusal(*command)


@pytest.mark.parametrize("mistake", ["--set=run.dir=rnu", "--checkpoint=typo"])
def test_submit_checks_its_arguments_before_it_touches_the_submission(after_sft, mistake):
    submit = ["submit", "run.toml", "--tasks=tasks.jsonl", "--minutes=5"]
    after_sft(*submit, "--set=submit.max_episodes=2")
    before = (after_sft.folder / "submission.json").read_text()
    write_lines(after_sft.folder / "tasks.jsonl", [flip_task(5, 6) | {"id": "other"}])

    assert "adapter" in after_sft.refusal(*submit, mistake)
    assert (after_sft.folder / "submission.json").read_text() == before


def test_ranks_on_one_node_listen_only_on_loopback_and_a_dead_rank_fails_the_job(after_sft):
    settings = options(
        sft={"steps": 100_000},
        devices={"cpu_ranks": 2},
        model={"backend": "transformers", "shard": True},
    )

    with after_sft.background("sft", "run.toml", "--set=run.dir=ranks", *settings) as process:
        log = after_sft.folder / "ranks/sft/metrics.jsonl"
        wait_for(lambda: log.exists() and log.stat().st_size, process)
        processes = [psutil.Process(process.pid), *ranks_of(process)]
        sockets = [each for member in processes for each in member.net_connections("tcp")]
        addresses = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)

        processes[-1].kill()
        assert process.wait() != 0
        assert "internal error" not in process.stderr.read()


def test_a_server_that_we_start_gets_a_key(after_sft):
    script = "import os, sys; print(os.environ.get('VLLM_API_KEY'), *sys.argv, file=open('s', 'w'))"
    servers = {"api": "vllm", "command": [sys.executable, "-c", script]}

    after_sft("rl", "run.toml", *options(servers=servers), status=1)
    key = after_sft.folder / "run/servers/key"
    assert len(key.read_text()) >= 16
    assert key.read_text().strip() in (after_sft.folder / "s").read_text()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600


def test_a_filesystem_without_locks_stops_a_command_unless_that_is_allowed(after_sft):
    source = after_sft.folder / "no_locks.c"
    source.write_text(
        "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }"
    )
    library = source.with_suffix(".so")

    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    command = ["rl", "run.toml", "--set=rl.steps=1"]
    env = {"LD_PRELOAD": str(library)}

    assert "`run.allow_unlocked`" in after_sft(*command, env=env, status=2).stderr

    after_sft(*command, "--set=run.allow_unlocked=true", env=env)


CONSTANT_REWARD = "def one(): return [1]"


def test_only_the_configured_key_is_sent_and_stored_secrets_are_owner_only(arc, tiny):
    set_up(arc, tiny, 'rewards = "mine.py:one"', CONSTANT_REWARD, [{"prompt": "Go."}])
    keys = {"OPENAI_API_KEY": "of-openai", "OWN_KEY": "of-this-one"}

    with RuledTeacher(in_turn("Done.")) as teacher:
        arc(*teacher.command("distill", "--set=teacher.extra.token=sesame"), env=keys)
        assert teacher.keys == {None}
        arc(*teacher.command("eval", "--set=teacher.key_variable=OWN_KEY"), env=keys)
        assert teacher.bearers[-1] == "Bearer of-this-one"

    arc("sft", "run.toml", "--set=teacher.extra.token=sesame", "--set=sft.steps=1")
    files_with_key = [path for path, data in contents(arc.folder).items() if b"sesame" in data]
    assert files_with_key
    assert all(stat.S_IMODE(path.stat().st_mode) == 0o600 for path in files_with_key)


def test_newlines_in_ids_and_escapes_in_labels_do_not_reach_errors_or_model_cards(guesser):
    forged = [{"id": "a\nerror: forged", "prompt": "Q1", "n": 1}] * 2
    write_lines(guesser.folder / "forged.jsonl", forged)

    text = guesser.refusal("plan", "run.toml", "--set=eval.tasks=forged.jsonl")
    assert "forged" in text
    assert "\nerror: forged" not in text

    label = json.dumps("\x1b[2Jlabel")
    letters.edit_config(guesser.folder, '"test.jsonl"', f'{{source="test.jsonl", label={label}}}')
    guesser("eval", "run.toml", "--checkpoint=sft", "--set=eval.samples=1")
    guesser("export", "run.toml", "--out=out")
    card = (guesser.folder / "out/README.md").read_text()

    assert "label" in card
    assert "\x1b" not in card


def test_a_tools_detached_child_ends_with_the_command(arc, tiny):
    code = '''
        import pathlib, subprocess

        def detach() -> str:
            """Starts a program of its own session."""
            child = subprocess.Popen(["sleep", "60"], start_new_session=True, stdout=-3, stderr=-3)
            pathlib.Path("pid").write_text(str(child.pid))
            return "started"

        def one(): return [1]
    '''
    set_up(arc, tiny, 'rewards = "mine.py:one"', code, [{"prompt": "Go."}])
    with RuledTeacher(in_turn([calling("detach")], "Done.")) as teacher:
        arc(*teacher.command("eval", "--set=harness.tools=mine.py:detach"))

    pid = int((arc.folder / "pid").read_text())
    # The child would run for a minute.
    deadline = time.monotonic() + 30
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture
def notebook(after_sft, tiny, monkeypatch):
    """Runs the notebook on a bundle of the coin-flip run, with this installation of arc-train."""
    kaggle = after_sft.folder / "kaggle"
    bundle = kaggle / "input/bundle"
    (bundle / "wheels").mkdir(parents=True)
    (kaggle / "working").mkdir()
    after_sft("export", "run.toml", "--out", bundle / "adapter")
    shutil.copytree(tiny, bundle / "model")
    shutil.copy(after_sft.folder / "run.toml", bundle / "config.toml")
    (kaggle / "input/arc-agi_test_challenges.json").write_text(json.dumps({"a": flip_task()}))
    monkeypatch.setenv("KAGGLE", str(kaggle))
    monkeypatch.setenv("TMPDIR", str(after_sft.folder))

    cells = json.loads(NOTEBOOK.read_text())["cells"]
    code_cells = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    setup, install, check, solve = code_cells
    # Skip the installation with pip, and keep the rest of that cell.
    without_pip = "python = sys.executable\n" + install.rpartition("check=True)")[2]

    def run(*settings, cells=(check, solve)):
        scope = {}
        exec(setup + "\n" + without_pip, scope)
        scope["SETTINGS"] += settings
        for cell in cells:
            exec(cell, scope)
        return scope

    run.check = check
    run.bundle = bundle
    return run


def test_the_notebook_runs_briefly_unless_scored_and_fails_when_submit_fails(notebook, monkeypatch):
    assert notebook("submit.max_episodes=2")["MINUTES"] == 20

    monkeypatch.setenv("KAGGLE_IS_COMPETITION_RERUN", "true")
    assert notebook(cells=[])["MINUTES"] == 700
    with pytest.raises(RuntimeError, match="no start of `arc-train submit` ended well"):
        notebook("model.name=nowhere/at/all")


def test_the_notebook_keeps_isolation_when_the_sandbox_has_another_fault(notebook):
    with pytest.raises(RuntimeError, match="/nowhere/python"):
        notebook("sandbox.python=/nowhere/python")


def test_the_notebook_holds_qwen3_14b_in_fp8_on_four_l4s(notebook, tmp_path, monkeypatch):
    program = tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\nprintf '23034\\n%.0s' 1 2 3 4\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")

    with (notebook.bundle / "model/rest.safetensors").open("wb") as sparse:
        sparse.truncate(29_500_000_000)
    # An adapter that came from another trainer is exported without the name of its base model.
    record = notebook.bundle / "adapter/arc_train.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"base": None}))
    chosen = notebook(cells=[notebook.check])["chosen"]

    assert chosen[2:] == ["devices.eval=[0, 1, 2, 3]", "model.quantization=fp8"]
