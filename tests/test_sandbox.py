"""Sandbox clean-up, as seen from outside the command. The sandbox crate tests the guards."""

import json
import os
import shutil
import time
from pathlib import Path

import psutil
import pytest
from records import flip_task


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("isolation", ["landlock", "bubblewrap", "none"])
def test_no_process_or_scratch_folder_outlives_a_killed_command(arc, isolation):
    if isolation == "bubblewrap" and not shutil.which("bwrap") and "CI" not in os.environ:
        pytest.skip("bubblewrap is missing")
    (arc.folder / "task.json").write_text(json.dumps(flip_task()))
    (arc.folder / "p.py").write_text("import time\nmark = open('running', 'w')\ntime.sleep(300)")
    sandbox = f'{{ isolation = "{isolation}", timeout_seconds = 300 }}'
    (arc.folder / "run.toml").write_text(f'model.name = "unused"\nsandbox = {sandbox}')

    with arc.background("grade", "p.py", "--task", "task.json", "--config", "run.toml") as command:

        def children():
            return psutil.Process(command.pid).children(recursive=True)

        def marks():
            return [Path(f"/proc/{child.pid}/cwd/running") for child in children()]

        wait_for(lambda: any(map(os.path.exists, marks())))
        (mark,) = (path.parent.readlink() / path.name for path in marks() if path.exists())
        processes = children()

    # Leaving the block has killed the command.
    wait_for(lambda: all(map(is_gone, processes)))
    assert len(processes) >= 2
    assert not mark.exists()
