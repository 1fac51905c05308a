"""arc-train's side of the benchmark `sft_transformers`: SFT on the transformers back end.

    bench_backend.py MODEL ADAPTER

That back end needs Python, which the Rust program arc-bench lacks, so this script runs the `sft`
command. It reads one workload per line of JSON, and answers with one line. Every step trains on the
workload's first batch.
"""

import json
import sys
import tempfile
from pathlib import Path

from bench_work import Work
from command import ON_CPU, Runs
from workloads import GIB, metrics


def sft(work: Work, model: str, adapter: Path, folder: Path) -> Work:
    """Trains a new adapter with the rank and alpha of `adapter`."""
    batch = work["steps"][0]
    traces = folder / "traces.jsonl"
    traces.write_text("".join(trace["record"] + "\n" for trace in batch))

    adapter_config = json.loads((adapter / "adapter_config.json").read_text())
    settings = {
        "model.name": model,
        "model.backend": "transformers",
        "model.dtype": "bf16",
        "lora.rank": adapter_config["r"],
        "lora.alpha": adapter_config["lora_alpha"],
        "sft.data": traces,
        "sft.batch_size": len(batch),
        "sft.steps": len(work["steps"]),
        "sft.learning_rate": work["learning_rate"],
        "trainer.recompute": work["recompute"],
    }
    run = Runs(folder, settings, environment=ON_CPU).run("sft")

    steps = metrics(run, "sft")
    return {
        "seconds": sum(step["seconds"] for step in steps),
        "GiB": steps[-1]["peak_memory_bytes"] / GIB,
        "first_loss": steps[0]["loss"],
    }


if __name__ == "__main__":
    for request in sys.stdin:
        with tempfile.TemporaryDirectory() as scratch:
            answer = sft(json.loads(request), sys.argv[1], Path(sys.argv[2]), Path(scratch))
        print(json.dumps(answer), flush=True)
