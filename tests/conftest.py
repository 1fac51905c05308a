"""Fixtures for tests that run the installed command as a user would."""

import contextlib
import fcntl
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import coin_flip
import letters
import psutil
import pytest

TESTS = Path(__file__).parent
SHARED = TESTS.parents[1] / "shared" / "data"
COMMAND = Path(sys.executable).with_name("arc-train")
# `checks` has the stand-in servers and environments that a command starts as programs.
os.environ["PYTHONPATH"] = os.pathsep.join(str(TESTS / name) for name in ("startup", "checks"))
# This process imports torch too.
runpy.run_path(str(TESTS / "startup/sitecustomize.py"))

# Under `nohup` or `&` these signals are ignored, and a command that a test sends them to would
# inherit that. A handler, unlike "ignore", is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Starts the slow files first. One that started last would leave the other workers idle."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def options(**sections):
    """`options(rl={"steps": 1})` is `--set rl.steps=1`."""
    arguments = []
    for section, values in sections.items():
        for key, value in values.items():
            arguments += ["--set", f"{section}.{key}={json.dumps(value)}"]
    return arguments


def wait_for(condition, process=None):
    """Polls `condition`. Fails if `process` ends first, or after so long that the test hangs."""
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None or condition(), process.communicate()[1]
        time.sleep(0.005)


def ranks_of(process):
    family = psutil.Process(process.pid).children()
    return sorted(family, key=lambda child: child.environ()["RANK"])


class Command:
    """Runs `arc-train` in a folder, and checks its exit status."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *arguments, status=0, env=None):
        done = self.run([str(COMMAND), *map(str, arguments)], env or {})
        assert done.returncode == status, done.stderr
        assert "internal error" not in done.stderr
        return done

    def run(self, line, env):
        env = os.environ | env
        return subprocess.run(line, cwd=self.folder, env=env, capture_output=True, text=True)

    @contextlib.contextmanager
    def background(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([COMMAND, *map(str, arguments)], cwd=self.folder, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def steps(self, stage):
        """How many steps the run has logged, while it may be writing the next."""
        path = self.folder / f"run/{stage}/metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0

    def json(self, *arguments):
        """Runs the command with --json, and parses the lines that it prints."""
        return [json.loads(line) for line in self(*arguments, "--json").stdout.split("\n") if line]

    def refusal(self, *arguments):
        """Runs a command that must be refused as bad input, and returns its stderr."""
        text = self(*arguments, status=2).stderr
        assert "error: " in text and "\nhint: " in text
        return text


@pytest.fixture
def arc(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="module")
def module_arc(tmp_path_factory):
    return Command(tmp_path_factory.mktemp("module"))


def required(folder):
    if not folder.is_dir():
        assert "CI" not in os.environ, f"CI needs {folder}"
        pytest.skip(f"{folder} is missing")
    return folder


@pytest.fixture(scope="session")
def shared():
    return required(SHARED)


@pytest.fixture(scope="session")
def qwen3(shared):
    return shared / "qwen3"


@pytest.fixture(scope="session")
def qwen3_tokenizer(qwen3):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(qwen3)


def built_once(tmp_path_factory, name, build):
    """A folder that `build` fills once, for all of pytest's worker processes."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    folder = root / name
    is_built = root / f"{name}.built"

    with (root / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_built.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            is_built.touch()
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tiny_model import make

    return built_once(tmp_path_factory, "tiny", make)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny):
    """The command, in a folder where the coin-flip run has been through SFT and RL."""

    def train(folder):
        coin_flip.set_up(folder, tiny)
        Command(folder)("sft", "run.toml")
        Command(folder)("rl")

    # Tests evaluate this run, which writes to it, so each worker gets its own copy.
    copy = tmp_path_factory.mktemp("trained")
    shutil.copytree(built_once(tmp_path_factory, "coin-flip", train), copy, dirs_exist_ok=True)
    return Command(copy)


@pytest.fixture
def after_sft(arc, trained):
    """The command, in a copy of that run without its RL stage."""
    later = shutil.ignore_patterns("rl", "eval")
    shutil.copytree(trained.folder, arc.folder, dirs_exist_ok=True, ignore=later)
    return arc


@pytest.fixture(scope="session")
def letters_after_sft(tmp_path_factory, tiny):
    def train(folder):
        letters.set_up(folder, tiny)
        Command(folder)("sft", "run.toml")

    return built_once(tmp_path_factory, "letters", train)


@pytest.fixture
def guesser(arc, letters_after_sft):
    """The command, in a copy of the letters run after its SFT."""
    shutil.copytree(letters_after_sft, arc.folder, dirs_exist_ok=True)
    return arc
