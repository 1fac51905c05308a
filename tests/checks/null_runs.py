"""The installed command on null GPUs, with what it asked of them."""

import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from command import CheckError, Runs, Settings, check_log
from nullgpu import NullGpu, Trace, read_traces
from nullgpu.traces import END_OF_STEP
from workloads import COMMAND

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


@dataclass(frozen=True)
class Traced:
    # The run folder.
    run: Path
    status: int
    stdout: str
    stderr: str
    # One for each process that used a GPU, by rank.
    traces: list[Trace]

    def checked(self) -> "Traced":
        """Fails unless the command succeeded with no fallback, and no call was rejected."""
        check_log(self.status, self.stderr)
        rejected = [event["cause"] for trace in self.traces for event in trace.of("rejected")]
        if rejected:
            raise CheckError(f"the null GPU rejected: {rejected}")
        return self

    def contexts(self) -> list[list[int]]:
        """The GPUs on which each process held a context."""
        return [trace.contexts() for trace in self.traces]

    def steps(self) -> list[Trace]:
        """The leader's training steps. The first begins with loading the model."""
        return self.traces[0].after_trials().split_after(END_OF_STEP)


def trace_command(
    gpu: NullGpu,
    runs: Runs,
    command: str,
    folder: Path | None = None,
    arguments: Iterable[str] = (),
) -> Traced:
    """As `Runs.run`, but a failure is returned and not raised."""
    folder = folder or runs.new_folder()
    return trace_line(gpu, runs, [*COMMAND, command, *runs.arguments(folder), *arguments], folder)


def trace_line(gpu: NullGpu, runs: Runs, line: list[str], folder: Path) -> Traced:
    with tempfile.TemporaryDirectory(dir=folder) as traces:
        done = replace(runs, environment=gpu.environment(Path(traces))).complete(line)
        found = read_traces(Path(traces))
    return Traced(folder / "run", done.returncode, done.stdout, done.stderr, found)


def stand_in_servers(turn_tokens: int) -> Settings:
    """Servers that write turns of that mean length."""
    program = Path(__file__).with_name("stand_in_server.py")
    return {"servers.command": [sys.executable, str(program), str(turn_tokens)]}
