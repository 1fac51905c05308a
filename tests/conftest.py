"""Fixtures for tests that run the installed command as a user would."""

import contextlib
import json
import os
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

SHARED = Path(__file__).parents[2] / "shared" / "data"
COMMAND = Path(sys.executable).with_name("arc-train")
# For the stand-in servers and environments that a command starts as programs.
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "checks")

# Under `nohup` or `&` these are ignored, and commands that tests send them to would inherit that.
# A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """A long file that started last would keep one worker busy while the others idle."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def options(**sections):
    """`options(rl={"steps": 1})` is `--set rl.steps=1`."""
    keys = [
        (f"{name}.{key}", value) for name, keys in sections.items() for key, value in keys.items()
    ]
    return [part for key, value in keys for part in ("--set", f"{key}={json.dumps(value)}")]


def wait_for(condition, process=None):
    """The deadline only ends a test that would hang."""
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
        """The lines that it prints with --json."""
        return [json.loads(line) for line in self(*arguments, "--json").stdout.split("\n") if line]

    def refusal(self, *arguments):
        """What it says of bad input."""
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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tiny_model import make

    return make(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny):
    """The command, in a folder where the coin-flip run has been through SFT and RL."""
    arc = Command(tmp_path_factory.mktemp("trained"))
    coin_flip.set_up(arc.folder, tiny)
    arc("sft", "run.toml")
    arc("rl")
    return arc


@pytest.fixture
def after_sft(arc, trained):
    """The command, in a copy of that run without its RL stage."""
    later = shutil.ignore_patterns("rl", "eval")
    shutil.copytree(trained.folder, arc.folder, dirs_exist_ok=True, ignore=later)
    return arc


@pytest.fixture(scope="session")
def letters_after_sft(tmp_path_factory, tiny):
    arc = Command(tmp_path_factory.mktemp("letters"))
    letters.set_up(arc.folder, tiny)
    arc("sft", "run.toml")
    return arc.folder


@pytest.fixture
def guesser(arc, letters_after_sft):
    """The command, in a copy of the letters run after its SFT."""
    shutil.copytree(letters_after_sft, arc.folder, dirs_exist_ok=True)
    return arc
