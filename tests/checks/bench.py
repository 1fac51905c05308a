"""Runs arc-train and other libraries in turn on the same workloads, and prints the ratios.

A ratio above 1 means that arc-train is faster, or uses less memory.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import bench_calls
import bench_work
from bench_work import Work

HERE = Path(__file__).resolve().parent
ARC_BENCH = HERE.parents[1] / "target/release/arc-bench"
BENCHMARKS = [
    "sft",
    "sft_memory",
    "update",
    "update_long",
    "rollout",
    "sandbox",
    "step",
    "tool_calls",
    "sft_transformers",
]

# arc-train sets these limits for itself, so that glibc keeps freed memory for the next tensor. The
# `sft` benchmark also runs the peer with them, to show how much of the gap they explain.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
PEER_KEEPING_MEMORY = "peer, keeping memory"
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# Relative tolerances. Two implementations round differently in bf16.
TOLERANCES = {"loss": 0.02, "grad_norm": 0.1}


@dataclass(frozen=True)
class Side:
    """One side of a comparison: a process that answers each workload with a line of JSON.

    The process stays idle while another side works, so the sides never compete for the CPU.
    """

    name: str
    process: "subprocess.Popen[str]"
    log: Path

    def run(self, work: Work) -> Work:
        """Returns the process's answer, plus its peak resident memory so far under `GiB`."""
        assert self.process.stdin and self.process.stdout
        print(json.dumps(work), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"error: {self.name} failed:\n{self.log.read_text()[-3000:]}")

        status = Path(f"/proc/{self.process.pid}/status").read_text()
        peak_kib = int(status.split("VmHWM:")[1].split()[0])
        return {"GiB": peak_kib / 2**20, **json.loads(line)}


class Bench:
    """The workloads, and the command that starts each side."""

    def __init__(self, folder: Path, repeats: int, vllm_python: str | None) -> None:
        self.folder = folder
        self.repeats = repeats
        self.base_model = bench_work.write_adapter(folder)
        self.workloads = bench_work.workloads(bench_work.tool_traces(folder, self.base_model))

        model = [self.base_model, str(folder / "adapter")]
        peer = [sys.executable, str(HERE / "peers.py"), *model]
        self.commands = {
            "arc-train": [str(ARC_BENCH), *model],
            "transformers": [sys.executable, str(HERE / "bench_backend.py"), *model],
            "peer": peer,
            PEER_KEEPING_MEMORY: peer,
        }
        if vllm_python:
            self.commands["vLLM"] = [
                vllm_python,
                str(HERE / "peer_vllm.py"),
                str(folder / "merged"),
            ]

    @contextlib.contextmanager
    def start(self, name: str) -> Iterator[Side]:
        env = os.environ | {"TRL_EXPERIMENTAL_SILENCE": "1"}
        if name == PEER_KEEPING_MEMORY:
            env |= KEEP_MEMORY
        if name == "vLLM":
            # vLLM has its own torch, and must not load ours.
            env.pop("LD_LIBRARY_PATH", None)
            env = VLLM_ENVIRONMENT | env

        log = self.folder / f"{name}.log"
        with (
            log.open("w") as stderr,
            subprocess.Popen(
                self.commands[name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=env,
                text=True,
            ) as process,
        ):
            yield Side(name, process, log)

    def ratio(self, name: str, ours: Side, peer: Side) -> float:
        """Runs one benchmark, and returns the peer's time or memory divided by ours."""
        if name == "sft":
            return self._sft(ours, peer)
        if name == "sft_transformers":
            return self._sft_transformers()
        if name == "sft_memory":
            return self._sft_memory()
        if name == "tool_calls":
            return bench_calls.measure(ours.run, self.repeats)
        if name == "step":
            return self._rl_step(ours, peer)
        # vLLM is the faster peer, and `generate` cannot batch episodes of unequal lengths.
        if name.startswith("rollout") and "vLLM" in self.commands:
            return self._rollout_against_vllm(name, ours)

        our_seconds, peer_seconds = self._measure(name, [ours, peer])
        return peer_seconds / our_seconds

    def _measure(
        self, name: str, sides: list[Side], unit: str = "seconds", repeats: int | None = None
    ) -> list[float]:
        """Runs the sides in turn, and prints and returns their medians. Our side must be first."""
        work = self.workloads[name]
        rounds = [[side.run(work) for side in sides] for _ in range(repeats or self.repeats)]
        for our_answer, *peer_answers in rounds:
            for peer_answer in peer_answers:
                check_same_result(name, our_answer, peer_answer)

        medians = []
        for index, side in enumerate(sides):
            values = [answers[index][unit] for answers in rounds]
            median = statistics.median(values)
            medians.append(median)
            spread = f"{min(values):.4g} to {max(values):.4g}, {len(values)} runs"
            ratio = median / medians[0]
            progress(f"{name}: {side.name}: {median:.4g} {unit} ({spread}), ratio {ratio:.2f}")
        return medians

    def _sft(self, ours: Side, peer: Side) -> float:
        """Also prints tokens per second, and our share of the machine's peak FLOP/s."""
        with self.start(PEER_KEEPING_MEMORY) as peer_keeping_memory:
            peer_keeping_memory.run(self.workloads["warm_up"])
            our_seconds, peer_seconds, _ = self._measure("sft", [ours, peer, peer_keeping_memory])

        work = self.workloads["sft"]
        tokens = sum(len(trace["ids"]) for batch in work["steps"] for trace in batch)
        speeds = f"{tokens / our_seconds:.0f} a second against {tokens / peer_seconds:.0f}"
        progress(f"sft: {tokens} tokens, {speeds}")

        config = json.loads(Path(self.base_model, "config.json").read_text())
        peak = peer.run({"kind": "matmul"})
        utilisation = bench_work.flops(work, config) / our_seconds / peak["flops"]
        progress(
            f"sft: {utilisation:.0%} of the matmul peak, "
            f"{peak['flops'] / 1e9:.0f} GFLOP/s on {peak['threads']} threads"
        )
        return peer_seconds / our_seconds

    def _sft_transformers(self) -> float:
        """Returns the worst of four ratios: time and memory, with and without recomputation.

        Each run is a new process with a new adapter, so only the first losses are comparable.
        """
        name = "sft_transformers"
        ratios = []
        for recompute in (False, True):
            work = self.workloads[name] | {"recompute": recompute, "is_new": True}
            our_answers = []
            peer_answers = []
            for _ in range(self.repeats):
                ours = self._run_in_new_process("transformers", work)
                peer = self._run_in_new_process("peer", work)
                peer_loss = peer["steps"][0]["loss"]
                if not math.isclose(ours["first_loss"], peer_loss, rel_tol=TOLERANCES["loss"]):
                    sys.exit(f"error: {name}: the first losses differ: ours {ours}, peer {peer}")
                our_answers.append(ours)
                peer_answers.append(peer)

            for unit in ("seconds", "GiB"):
                our_values = [answer[unit] for answer in our_answers]
                peer_values = [answer[unit] for answer in peer_answers]
                ratio = statistics.median(peer_values) / statistics.median(our_values)
                ratios.append(ratio)
                figures = f"{_listed(our_values)} against {_listed(peer_values)} {unit}"
                progress(f"{name}: recompute={recompute}: {figures}, ratio {ratio:.2f}")
        return float(min(ratios))

    def _run_in_new_process(self, side_name: str, work: Work) -> Work:
        with self.start(side_name) as side:
            return side.run(work)

    def _sft_memory(self) -> float:
        """Uses new processes, because a process's peak memory includes its earlier workloads."""
        with self.start("arc-train") as ours, self.start("peer") as peer:
            our_gib, peer_gib = self._measure("sft_memory", [ours, peer], "GiB", repeats=1)
        return peer_gib / our_gib

    def _rl_step(self, ours: Side, peer: Side) -> float:
        """Adds up the three parts of one RL step."""
        parts = [
            self._measure(part, [ours, peer], repeats=1)
            for part in ("sampling", "tools", "step_update")
        ]
        our_seconds = math.fsum(seconds for seconds, _ in parts)
        peer_seconds = math.fsum(seconds for _, seconds in parts)
        progress(f"step: {our_seconds:.3g} seconds against {peer_seconds:.3g}")
        return peer_seconds / our_seconds

    def _rollout_against_vllm(self, name: str, ours: Side) -> float:
        with self.start("vLLM") as vllm:
            warm_up = self.workloads["sampling"] | {"turns": 1}
            vllm.run(warm_up)
            our_seconds, vllm_seconds = self._measure(name, [ours, vllm])
        return vllm_seconds / our_seconds


def check_same_result(name: str, ours: Work, peer: Work) -> None:
    """Exits unless the two answers show that both sides did the same work."""
    for our_step, peer_step in zip(ours.get("steps", []), peer.get("steps", []), strict=True):
        for key, tolerance in TOLERANCES.items():
            allowed = tolerance * abs(peer_step[key]) + 1e-4
            # Negated so that NaN fails.
            if not abs(our_step[key] - peer_step[key]) <= allowed:
                sys.exit(
                    f"error: {name}: our {key} is {our_step[key]}, and the peer's {peer_step[key]}"
                )

    for key in ("sampled", "printed"):
        if ours.get(key) != peer.get(key):
            sys.exit(f"error: {name}: we {key} {ours.get(key)}, and the peer {peer.get(key)}")


def _listed(values: list[float]) -> str:
    return ", ".join(f"{value:.3g}" for value in values)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "benchmarks", nargs="*", metavar="BENCHMARK", help=f"[default: {' '.join(BENCHMARKS)}]"
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side [default: 3]")
    parser.add_argument(
        "--vllm",
        metavar="PYTHON",
        help="an interpreter that has vLLM's CPU build; adds the benchmark rollout_uneven",
    )
    parser.add_argument("--json", action="store_true", help='print {"name": ratio}')
    options = parser.parse_args()

    available = [*BENCHMARKS, "rollout_uneven"] if options.vllm else BENCHMARKS
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not set(options.benchmarks) <= set(available):
        parser.error(f"unknown benchmark; choose from {', '.join(available)}")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.repeats, options.vllm)
        with bench.start("arc-train") as ours, bench.start("peer") as peer:
            warm_up = bench.workloads["warm_up"]
            check_same_result("warm_up", ours.run(warm_up), peer.run(warm_up))
            chosen = options.benchmarks or available
            ratios = {name: bench.ratio(name, ours, peer) for name in chosen}

    if options.json:
        print(json.dumps(ratios))
    else:
        for name, ratio in ratios.items():
            print(f"{name:18}{ratio:7.2f}")


if __name__ == "__main__":
    main()
