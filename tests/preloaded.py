"""The command, forked from a process that has imported transformers, which takes seconds."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from conftest import Command

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["arc_train.backbone", "peft.tuners.lora.bnb", "torch._dynamo"])


def main(arguments, folder, env, outputs):
    from arc_train import launcher

    os.chdir(folder)
    os.environ.update(env)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = arguments
    sys.exit(launcher.main())


class Preloaded(Command):
    def run(self, line, env):
        with tempfile.TemporaryDirectory() as scratch:
            outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
            process = FORKS.Process(target=main, args=(line, self.folder, env, outputs))
            process.start()
            process.join()
            return subprocess.CompletedProcess(
                line, process.exitcode, *map(Path.read_text, outputs)
            )
