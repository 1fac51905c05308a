"""Runs the installed command on null GPUs, and collects the traces of its CUDA calls."""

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
    """A finished program, with the traces of its processes."""

    # The run folder.
    run: Path
    status: int
    stdout: str
    stderr: str
    # A trace for each process that used a GPU, ordered by rank.
    traces: list[Trace]

    def checked(self) -> "Traced":
        """Raises `CheckError` if the program failed, fell back, or had a CUDA call rejected."""
        check_log(self.status, self.stderr)
        rejected = [event["cause"] for trace in self.traces for event in trace.of("rejected")]
        if rejected:
            raise CheckError(f"the null GPU rejected: {rejected}")
        return self

    def contexts(self) -> list[list[int]]:
        """The GPUs on which each process held a CUDA context."""
        return [trace.contexts() for trace in self.traces]

    def steps(self) -> list[Trace]:
        """Rank 0's trace, split into training steps. The first includes loading the model."""
        return self.traces[0].after_trials().split_after(END_OF_STEP)


def trace_command(
    gpu: NullGpu,
    runs: Runs,
    command: str,
    folder: Path | None = None,
    arguments: Iterable[str] = (),
) -> Traced:
    """Like `Runs.run` on null GPUs, except that a failure is returned and not raised."""
    folder = folder or runs.new_folder()
    return trace_line(gpu, runs, [*COMMAND, command, *runs.arguments(folder), *arguments], folder)


def trace_line(gpu: NullGpu, runs: Runs, line: list[str], folder: Path) -> Traced:
    """Runs any command line on null GPUs."""
    with tempfile.TemporaryDirectory(dir=folder) as trace_folder:
        environment = runs.environment | gpu.environment(Path(trace_folder))
        done = replace(runs, environment=environment).complete(line)
        traces = read_traces(Path(trace_folder))
    return Traced(folder / "run", done.returncode, done.stdout, done.stderr, traces)


def stand_in_servers(turn_tokens: int) -> Settings:
    """Settings for mock servers in place of vLLM, whose turns average `turn_tokens` tokens."""
    program = Path(__file__).with_name("stand_in_server.py")
    command = [sys.executable, str(program), str(turn_tokens)]
    return {"servers.api": "vllm", "servers.command": command}
