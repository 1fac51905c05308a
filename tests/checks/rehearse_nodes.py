"""`scripts/rehearse nodes`: RL under torchrun on two nodes of null H100s, scoring each checkpoint.

Both nodes are this machine, and meet over loopback.
"""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from command import STAND_IN_REWARD, Runs
from null_runs import CONFIGS, Traced, trace_line
from nullgpu import NullGpu
from nullgpu.traces import DRAW
from report import Report
from workloads import COMMAND, metrics

NODES = 2
STEPS = 3


def rehearse_nodes(report: Report, runs: Runs, gpus_per_node: int = 8) -> None:
    """Runs `configs/qwen14b.toml`. A failure or fallback raises `CheckError`."""
    folder = runs.new_folder()
    runs = replace(runs, config=CONFIGS / "qwen14b.toml").with_model_from_the_hub()
    runs |= STAND_IN_REWARD | {"rl.start_from": "base", "rl.steps": STEPS, "rl.eval_every": 1}
    runs = replace(runs, environment=runs.environment | {"GLOO_SOCKET_IFNAME": "lo"})

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", f"--nnodes={NODES}"]
    torchrun += [f"--nproc-per-node={gpus_per_node}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]

    def run_node(number: int) -> Traced:
        line = [*torchrun, f"--node-rank={number}", *COMMAND, "rl", *runs.arguments(folder)]
        return trace_line(NullGpu("h100", count=gpus_per_node), runs, line, folder)

    with ThreadPoolExecutor(NODES) as threads:
        nodes = [node.checked() for node in threads.map(run_node, range(NODES))]
    _judge_ranks(report, nodes, gpus_per_node)

    run = nodes[0].run
    trained = [step["trained_tokens"] for step in metrics(run, "rl")]
    report.judge("steps", len(trained) == STEPS and all(trained), f"trained tokens {trained}")

    results = [json.loads(path.read_text()) for path in sorted(run.glob("eval/*/result.json"))]
    scored = {result["checkpoint"]: result["episodes"] for result in results if result["complete"]}
    checkpoints = [f"rl/{path.name}" for path in sorted(run.glob("rl/checkpoints/step-*"))]
    is_all_scored = list(scored) == checkpoints and len(scored) == STEPS
    report.judge("checkpoints", is_all_scored, f"episodes scored: {scored}")


def _judge_ranks(report: Report, nodes: list[Traced], gpus_per_node: int) -> None:
    """Each rank must keep to a GPU of its own, and must both sample and train on it."""
    contexts = [node.contexts() for node in nodes]
    one_each = [[gpu] for gpu in range(gpus_per_node)]
    report.judge("GPUs", contexts == [one_each] * NODES, f"contexts on {contexts}")

    ranks = [rank.after_trials() for node in nodes for rank in node.traces]
    draws = [len(rank.kernels(DRAW)) for rank in ranks]
    report.judge("sampling", all(draws), f"passes on each rank: {draws}")
    backward = [len(rank.kernels("swiglu_backward")) for rank in ranks]
    report.judge("training", all(backward), f"backward layers on each rank: {backward}")
