"""Counts the FLOPs, launches, host waits and memory of one SFT step on a null H100.

The step has 8,192 tokens, and the model has Qwen3-14B's shape. Other trainers are counted too, if
they are installed. The counts are the same on any machine, and are not a measure of speed.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import gpu_peer
from command import CheckError, Runs
from null_runs import trace_command, trace_line
from nullgpu import NullGpu, Trace
from workloads import GIB, write_description, write_empty_model, write_traces

TOKENS = 8192
RANK = 32
# The first step also loads and compiles, so only the last step is counted.
STEPS = 2


def our_step(runs: Runs) -> tuple[Trace, int]:
    """The trace of arc-train's last step, and the run's peak memory in bytes."""
    done = trace_command(NullGpu(), runs | {"sft.steps": STEPS}, "sft").checked()
    return done.steps()[-1], done.traces[0].peak_bytes()


def peer_step(runs: Runs, peer: str) -> tuple[Trace, int]:
    """The same as `our_step`, for another trainer."""
    line = gpu_peer.command(peer, runs, runs.samples() * STEPS)
    (trace,) = trace_line(NullGpu(), runs, line, runs.scratch).checked().traces
    # gpu_peer.py ends each step with a wait and a marker kernel. Those two events are not counted.
    last_step = trace.split_after("spin_kernel")[-1]
    return Trace(None, last_step.events[:-2]), trace.peak_bytes()


def figures(step: Trace, peak_bytes: int, tokens: int) -> dict[str, Any]:
    return {
        "products, GFLOP a token": round(step.flops() / tokens / 1e9, 1),
        "launches and copies": step.launches(),
        "waits": len(step.waits()),
        "peak GiB": round(peak_bytes / GIB, 1),
    }


def one_sample(scratch: Path) -> Runs:
    """Settings for SFT on a single trace of `TOKENS` tokens."""
    model = write_empty_model(write_description(scratch / "description"), scratch / "model")
    traces = write_traces(scratch / "traces.jsonl", [TOKENS])
    return Runs(scratch, {"model.name": model, "sft.data": traces, "lora.rank": RANK})


def show(trainer: str, counts: dict[str, Any]) -> None:
    print(json.dumps({"trainer": trainer, **counts}), flush=True)


def main() -> None:
    argparse.ArgumentParser(prog="scripts/count-work", description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = one_sample(Path(scratch))
        tokens = len(runs.samples()[0]["input_ids"])

        show("arc-train", figures(*our_step(runs), tokens))
        recomputing = runs | {"trainer.recompute": True}
        show("arc-train, recomputing", figures(*our_step(recomputing), tokens))

        for peer in gpu_peer.PEERS:
            if not gpu_peer.is_installed(peer):
                show(peer, {"not counted": "it is not installed"})
                continue
            try:
                show(peer, figures(*peer_step(runs, peer), tokens))
            except CheckError as error:
                show(peer, {"not counted": str(error).strip().splitlines()[-1]})


if __name__ == "__main__":
    main()
