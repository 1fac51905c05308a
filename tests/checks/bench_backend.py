"""The benchmark's SFT through the transformers back end, which only the command has a Python for.

    bench_backend.py MODEL ADAPTER

It takes a piece of work as a line of JSON and answers with a line. Each step has the same batch.
"""

import json
import sys
import tempfile
from pathlib import Path

from bench_work import Work
from command import ON_CPU, Runs


def sft(work: Work, model: str, adapter: Path, folder: Path) -> Work:
    batch, peft = work["steps"][0], json.loads((adapter / "adapter_config.json").read_text())
    (folder / "traces.jsonl").write_text("".join(trace["record"] + "\n" for trace in batch))
    runs = Runs(folder, {"model.name": model, "model.backend": "transformers"}, environment=ON_CPU)
    runs |= {"model.dtype": "bf16", "lora.rank": peft["r"], "lora.alpha": peft["lora_alpha"]}
    runs |= {"sft.data": folder / "traces.jsonl", "sft.batch_size": len(batch)}
    runs |= {"sft.steps": len(work["steps"]), "sft.learning_rate": work["learning_rate"]}
    runs |= {"trainer.recompute": work["recompute"]}
    lines = (runs.run("sft") / "sft/metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line) for line in lines]
    return {
        "seconds": sum(step["seconds"] for step in steps),
        "GiB": steps[-1]["peak_memory_bytes"] / 2**30,
        "first_loss": steps[0]["loss"],
    }


if __name__ == "__main__":
    for request in sys.stdin:
        with tempfile.TemporaryDirectory() as scratch:
            answer = sft(json.loads(request), sys.argv[1], Path(sys.argv[2]), Path(scratch))
        print(json.dumps(answer), flush=True)
