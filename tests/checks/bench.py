"""Runs arc-train and its peers in turn on the same work, and prints the ratios."""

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
from pathlib import Path

import bench_calls
import bench_work
from bench_work import Work

HERE = Path(__file__).resolve().parent
ROWS = ["sft", "sft_memory", "update", "update_long", "rollout", "sandbox", "step", "tool_calls"]
ROWS += ["sft_transformers"]
# What arc-train sets for itself: glibc then keeps freed memory for the next tensor.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
FOR_VLLM = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Side:
    """A process that does pieces of work. It waits for the next one while the other side works."""

    def __init__(self, name: str, process: "subprocess.Popen[str]", log: Path) -> None:
        self.name, self.process, self.log = name, process, log

    def __call__(self, work: Work) -> Work:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(work), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"error: {self.name} failed:\n{self.log.read_text()[-3000:]}")
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return {"GiB": int(status.split("VmHWM:")[1].split()[0]) / 2**20, **json.loads(line)}


class Bench:
    def __init__(self, folder: Path, repeats: int, vllm: str | None) -> None:
        self.folder, self.repeats = folder, repeats
        self.base = bench_work.prepare(folder)
        self.work = bench_work.describe(bench_work.tool_traces(folder, self.base))
        model = [self.base, str(folder / "adapter")]
        peers = [sys.executable, str(HERE / "peers.py"), *model]
        self.commands = {"arc-train": [str(HERE.parents[1] / "target/release/arc-bench"), *model]}
        self.commands |= {"peer": peers, "peer, keeping memory": peers}
        self.commands["transformers"] = [sys.executable, str(HERE / "bench_backend.py"), *model]
        if vllm:
            self.commands["vLLM"] = [vllm, str(HERE / "peer_vllm.py"), str(folder / "merged")]

    @contextlib.contextmanager
    def start(self, name: str) -> Iterator[Side]:
        env = os.environ | {"TRL_EXPERIMENTAL_SILENCE": "1"}
        env |= KEEP_MEMORY if "keeping" in name else {}
        if name == "vLLM":
            env = FOR_VLLM | {key: value for key, value in env.items() if key != "LD_LIBRARY_PATH"}
        log, pipe = self.folder / f"{name}.log", subprocess.PIPE
        with (
            log.open("w") as errors,
            subprocess.Popen(
                self.commands[name], stdin=pipe, stdout=pipe, stderr=errors, env=env, text=True
            ) as process,
        ):
            yield Side(name, process, log)

    def measure(
        self, name: str, sides: list[Side], unit: str = "seconds", repeats: int = 0
    ) -> list[float]:
        """Prints and returns each side's median. The first side is ours."""
        rounds = [[side(self.work[name]) for side in sides] for _ in range(repeats or self.repeats)]
        for ours, *others in rounds:
            for theirs in others:
                check_same(name, ours, theirs)
        medians = []
        for side, answers in zip(sides, zip(*rounds, strict=True), strict=True):
            values = [answer[unit] for answer in answers]
            medians.append(statistics.median(values))
            spread = f"{min(values):.4g} to {max(values):.4g}, {len(values)} runs"
            figure = f"{medians[-1]:.4g} {unit} ({spread})"
            say(f"{name}: {side.name}: {figure}, ratio {medians[-1] / medians[0]:.2f}")
        return medians

    def sft(self, ours: Side, peer: Side) -> float:
        with self.start("peer, keeping memory") as keeping:
            keeping(self.work["warm_up"])
            own, theirs, _ = self.measure("sft", [ours, peer, keeping])
        tokens = sum(len(trace["ids"]) for step in self.work["sft"]["steps"] for trace in step)
        config = json.loads(Path(self.base, "config.json").read_text())
        peak, needed = peer({"kind": "matmul"}), bench_work.flops(self.work["sft"], config)
        say(f"sft: {tokens} tokens, {tokens / own:.0f} a second against {tokens / theirs:.0f}")
        share = f"{needed / own / peak['flops']:.0%} of the matmul peak"
        say(f"sft: {share}, {peak['flops'] / 1e9:.0f} GFLOP/s on {peak['threads']} threads")
        return theirs / own

    def backend(self, name: str) -> float:
        """Each run is a new process, with a new adapter. Returns the worst of the four ratios."""

        def once(side: str, work: Work) -> Work:
            with self.start(side) as fresh:
                return fresh(work)

        ratios: list[float] = []
        for recompute in (False, True):
            work = self.work[name] | {"recompute": recompute, "is_new": True}
            runs = [(once("transformers", work), once("peer", work)) for _ in range(self.repeats)]
            for ours, theirs in runs:
                if not math.isclose(ours["first_loss"], theirs["steps"][0]["loss"], rel_tol=0.02):
                    sys.exit(f"error: {name}: our loss differs: {ours}, and the peer {theirs}")
            for unit in ("seconds", "GiB"):
                own, peer = ([run[side][unit] for run in runs] for side in (0, 1))
                ratios.append(statistics.median(peer) / statistics.median(own))
                figures = " against ".join(", ".join(f"{x:.3g}" for x in it) for it in (own, peer))
                say(f"{name}: recompute={recompute}: {figures} {unit}, ratio {ratios[-1]:.2f}")
        return min(ratios)

    def row(self, name: str, ours: Side, peer: Side) -> float:
        if name == "sft":
            return self.sft(ours, peer)
        if name == "sft_transformers":
            return self.backend(name)
        if name == "tool_calls":
            return bench_calls.measure(ours, self.repeats)
        if name == "step":
            names = ("sampling", "tools", "step_update")
            parts = [self.measure(part, [ours, peer], repeats=1) for part in names]
            own, theirs = map(math.fsum, zip(*parts, strict=True))
            say(f"step: {own:.3g} seconds against {theirs:.3g}")
            return theirs / own
        with contextlib.ExitStack() as stack:
            if name == "sft_memory":
                fresh = [stack.enter_context(self.start(each)) for each in ("arc-train", "peer")]
                own, theirs = self.measure(name, fresh, "GiB", repeats=1)
                return theirs / own
            # `generate` has no batch for episodes of unequal lengths, and vLLM is the one to beat.
            with_vllm = name.startswith("rollout") and "vLLM" in self.commands
            sides = [ours] if with_vllm else [ours, peer]
            if with_vllm:
                sides.append(stack.enter_context(self.start("vLLM")))
                sides[-1](self.work["sampling"] | {"turns": 1})
            own, *others = self.measure(name, sides)
            return min(others) / own


def check_same(name: str, ours: Work, theirs: Work) -> None:
    """In bf16, two implementations round differently."""
    for own, other in zip(ours.get("steps", []), theirs.get("steps", []), strict=True):
        for key, share in [("loss", 0.02), ("grad_norm", 0.1)]:
            if not abs(own[key] - other[key]) <= share * abs(other[key]) + 1e-4:
                sys.exit(f"error: {name}: our {key} is {own[key]}, and the peer's {other[key]}")
    for key in ("sampled", "printed"):
        if ours.get(key) != theirs.get(key):
            sys.exit(f"error: {name}: we {key} {ours.get(key)}, and the peer {theirs.get(key)}")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"[default: {' '.join(ROWS)}]")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side [default: 3]")
    parser.add_argument("--vllm", metavar="PYTHON", help="has vLLM for a CPU; adds rollout_uneven")
    parser.add_argument("--json", action="store_true", help='print {"name": ratio}')
    options = parser.parse_args()
    rows = [*ROWS, "rollout_uneven"] if options.vllm else ROWS
    if options.repeats < 1 or not set(options.rows) <= set(rows):
        parser.error(f"run each at least once, and choose from {', '.join(rows)}")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.repeats, options.vllm)
        with bench.start("arc-train") as ours, bench.start("peer") as peer:
            check_same("warm_up", ours(bench.work["warm_up"]), peer(bench.work["warm_up"]))
            ratios = {name: bench.row(name, ours, peer) for name in options.rows or rows}
    table = "\n".join(f"{name:18}{ratio:7.2f}" for name, ratio in ratios.items())
    print(json.dumps(ratios) if options.json else table)


if __name__ == "__main__":
    main()
