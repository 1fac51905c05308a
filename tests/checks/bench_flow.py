"""How well RL keeps its samplers busy when a few episodes take far longer than the rest.

The servers are mocks that sleep for as long as an episode would take, and the trainer is real, on a
tiny model. A step has as many episodes as the servers have slots."""

import argparse
import json
import math
import random
import shlex
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from http_server import Body, JsonServer
from workloads import COMMAND, metrics, write_description, write_random_model

SERVERS, SLOTS_EACH = 2, 32
# Lengths are log-normal. Half of the variance is the task's, and the budget cuts off the longest.
MEDIAN_TOKENS, SIGMA, MOST_TOKENS = 25, 1.0, 400
SECONDS_A_TOKEN = 0.02
PROBE_TOKENS = 64
CONFIG = """
model = {{ name = "model", dtype = "fp32" }}
lora.rank = 4
episode = {{ max_tokens = 512, answer_tokens = 16 }}
env = {{ kind = "python", rewards = "reward.py:won" }}
servers = {{ api = "vllm", urls = {urls}, episodes_each = {slots} }}
rl = {{ tasks = "rows.jsonl", start_from = "base", learning_rate = 0, max_sampler_gap = inf }}
"""
REWARD = (
    "def won(completions, **_):\n    return [float('1' in str(each)) for each in completions]\n"
)


class Sleeper(JsonServer):
    def __init__(self, digits: list[int]) -> None:
        super().__init__()
        self.digits, self.adapters = digits, set[str]()
        # When each episode began, and its tokens.
        self.played: list[tuple[float, int]] = []

    def answer(self, path: str, body: Body) -> tuple[int, Any]:
        if path.endswith("/models"):
            adapters = [{"id": name, "parent": "base"} for name in list(self.adapters)]
            return 200, {"data": [{"id": "base", "root": "model"}, *adapters]}
        if path.endswith("_adapter"):
            self.adapters ^= {body["lora_name"]}
            return 200, "Success"
        task, own, count = random.Random(str(body["prompt"])), random.Random(body["seed"]), 2
        if body["max_tokens"] > PROBE_TOKENS:
            spread = sum(each.gauss(0, SIGMA / math.sqrt(2)) for each in (task, own))
            count = max(2, min(round(MEDIAN_TOKENS * math.exp(spread)), MOST_TOKENS))
            self.played.append((time.monotonic(), count))
            time.sleep(count * SECONDS_A_TOKEN)
        ids = [self.digits[own.random() < task.random()]] * (count - 1) + body["stop_token_ids"][:1]
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-5.5] * count}}
        return 200, {"choices": [{**choice, "finish_reason": "stop"}]}


def prepare(folder: Path) -> list[int]:
    """Returns the ids of the digits 0 and 1."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"vocab_size": 272, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_random_model(write_description(folder / "description"), folder / "model", **sizes)
    rows = (json.dumps({"prompt": f"Task {number}."}) + "\n" for number in range(2000))
    (folder / "rows.jsonl").write_text("".join(rows))
    (folder / "reward.py").write_text(REWARD)
    vocabulary = json.loads((folder / "model/tokenizer.json").read_text())["model"]["vocab"]
    return [vocabulary[digit] for digit in "01"]


def measure(folder: Path, command: list[str], digits: list[int], staleness: int, steps: int) -> str:
    run = Path(tempfile.mkdtemp(dir=folder))
    with Sleeper(digits) as first, Sleeper(digits) as second:
        urls = json.dumps([first.url, second.url])
        (folder / "run.toml").write_text(CONFIG.format(urls=urls, slots=SLOTS_EACH))
        settings = [f"run.dir={run}", f"servers.staleness={staleness}", f"rl.steps={steps}"]
        line = [*command, "rl", "run.toml", *(f"--set={each}" for each in settings)]
        subprocess.run(line, cwd=folder, check=True)
    played = first.played + second.played
    start = min(began for began, _ in played)
    seconds = sum(line["seconds"] for line in metrics(run, "rl"))
    # The last steps only empty the queue, which a long run does once.
    end = start + sum(line["seconds"] for line in metrics(run, "rl")[: -staleness - 1])
    busy = sum(max(0, min(count * SECONDS_A_TOKEN, end - began)) for began, count in played)

    lines = [line for path in run.glob("rl/episodes/*") for line in path.read_text().splitlines()]
    spans = [each["trained_spans"][0] for each in map(json.loads, lines) if each["trained"]]
    long = statistics.quantiles([count for _, count in played], n=10)[-1]
    of_played = statistics.mean(count > long for _, count in played)
    of_trained = statistics.mean(last - first > long for first, last in spans)
    return (
        f"| {staleness} | {3600 * steps / seconds:.0f} "
        f"| {busy / (end - start) / SERVERS / SLOTS_EACH:.0%} | {of_played:.1%} | {of_trained:.1%} "
        f"| {len(played) - len(lines)} of {len(played)} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--command", type=shlex.split, default=COMMAND, help="another arc-train")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        digits = prepare(folder := Path(name))
        rows = [
            measure(folder, options.command, digits, each, options.steps)
            for each in options.staleness
        ]
    print(
        "| Staleness | Steps an hour | Slots busy | Long, of played | Long, of trained | Dropped |"
    )
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
