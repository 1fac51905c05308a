"""Counts what an SFT step asks of libtorch: matmul work, attention work and operator launches. It
fails unless, with room for all activations, matmul work is within 5% of the least and no attention
is done twice. Counts are the same on any machine, and say nothing of speed."""

import argparse
import json
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

from arc_train import kernels, launcher
from command import Runs, Settings
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import write_description, write_random_model, write_traces

# An eighth of Qwen3-14B's widths, layers, rank and tokens. Each part keeps its share of the work.
SHAPE = {"hidden_size": 640, "intermediate_size": 2176, "num_hidden_layers": 5, "head_dim": 128}
SHAPE |= {"num_attention_heads": 5, "num_key_value_heads": 1, "vocab_size": 2374}
RANK = 4
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm"}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
ATTENTION_COUNTS = ("attention forward", "attention backward")
# The lengths of a step's samples, whether they share their prompt, and further settings.
CASES: dict[str, tuple[list[int], bool, Settings]] = {
    "one sample": ([1024], False, {}),
    "a shared prompt": ([660, 690, 720, 750], True, {}),
    "one sample, recomputing": ([1024], False, {"trainer.recompute": True}),
}


class Count(TorchDispatchMode):
    """Sees the operators that Rust calls, and a Triton kernel as one of them. It counts those
    between the first two lines of `metrics`: one step, without loading, trials or saving."""

    def __init__(self, metrics: Path) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.metrics = metrics
        self.totals: Counter[str] = Counter()

    def __torch_dispatch__(
        self,
        func: Any,  # noqa: ANN401
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if not self.metrics.exists() or self.metrics.read_text().count("\n") != 1:
            return func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        self.totals["launches"] += not (func.is_view or "empty" in name or name == "_unsafe_view")
        if name.removesuffix("_") in PRODUCTS:
            left, right = args[1:3] if "add" in name else args[:2]
            self.totals["matmul"] += 2 * math.prod(left.shape) * right.shape[-1]
        elif name.startswith(ATTENTION):
            is_backward = name.endswith("backward")
            queries, keys = (x.shape[2] for x in args[is_backward : is_backward + 2])
            is_causal = args[-1] is True
            pairs = queries * (queries + 1) // 2 if is_causal else queries * keys
            self.totals[ATTENTION_COUNTS[is_backward]] += pairs
        return func(*args, **(kwargs or {}))


def count_step(runs: Runs) -> Counter[str]:
    folder = runs.new_folder()
    sys.argv = ["arc-train", "sft", *(runs | {"sft.steps": 2}).arguments(folder)]
    count = Count(folder / "run/sft/metrics.jsonl")
    with chdir(folder), count:
        if launcher.main() != 0:
            sys.exit(1)
    return count.totals


def least(samples: list[dict[str, Any]], is_shared: bool) -> tuple[int, int]:
    """The least matmul work, and the pairs of a query and a key that each head must see."""
    hidden, inner = SHAPE["hidden_size"], SHAPE["intermediate_size"]
    layers = SHAPE["num_hidden_layers"]
    queries = SHAPE["head_dim"] * SHAPE["num_attention_heads"]
    keys = SHAPE["head_dim"] * SHAPE["num_key_value_heads"]
    sizes = [(hidden, queries)] * 2 + [(hidden, keys)] * 2 + [(hidden, inner)] * 3
    # A frozen matrix is used twice, and a trained one three times.
    per_token = layers * sum(2 * a * b + 3 * RANK * (a + b) for a, b in sizes)
    # The last token of a prompt predicts a target, and so is each sample's own.
    prompt = samples[0]["trained"].index(1) - 1 if is_shared else 0
    # What follows the last target is not computed.
    lengths = [len(bytes(sample["trained"]).rstrip(b"\0")) for sample in samples]

    def once(cost: Callable[[int], int]) -> int:
        return cost(prompt) + sum(cost(length) - cost(prompt) for length in lengths)

    head = 2 * hidden * SHAPE["vocab_size"] * sum(sum(sample["trained"]) for sample in samples)
    return 2 * (once(lambda n: n * per_token) + head), layers * once(lambda n: n * (n + 1) // 2)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/count-work", description=__doc__)
    parser.add_argument("--triton", action="store_true", help="its kernels, on shorter samples")
    options = parser.parse_args()
    # Before a dispatch mode imports Triton for a GPU.
    kernels.load(interpret=True)
    is_met = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_random_model(write_description(folder / "description"), folder / "model", **SHAPE)
        common = {"model.name": folder / "model", "model.kernels": "plain"}
        common |= {"model.dtype": "fp32", "lora.rank": RANK, "devices.peak_tflops": 1}
        for name, (lengths, is_shared, settings) in CASES.items():
            if options.triton:
                # The interpreter is slow, and launches do not depend on lengths.
                common["model.kernels"], lengths = "triton", [length // 6 for length in lengths]
            traces = write_traces(folder / "traces.jsonl", lengths, is_shared)
            runs = Runs(folder, common | settings | {"sft.data": traces, "sft.batch_size": 8})
            counted, (matmul, pairs) = count_step(runs), least(runs.samples(), is_shared)
            ratios = {"matmul": counted["matmul"] / matmul}
            ratios |= {key: counted[key] / pairs for key in ATTENTION_COUNTS}
            launches = round(counted["launches"] / SHAPE["num_hidden_layers"])
            rounded = {key: round(ratio, 3) for key, ratio in ratios.items()}
            print(json.dumps({"case": name, **rounded, "launches a layer": launches}), flush=True)
            bounds = [1.05, 1.0, 1.0]
            is_met &= bool(settings) or all(
                1 <= ratio <= bound for ratio, bound in zip(ratios.values(), bounds, strict=True)
            )
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
