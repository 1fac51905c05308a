"""Measures how well RL keeps its samplers busy when a few episodes take far longer than the rest.

The servers are mocks that sleep for as long as an episode would take. The trainer is real, with a
tiny model. A step has as many episodes as the servers have slots.
"""

import argparse
import json
import math
import random
import shlex
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from http_server import Body, JsonServer
from workloads import COMMAND, metrics, write_description, write_random_model

SERVERS = 2
SLOTS_PER_SERVER = 32
# Episode lengths are log-normal, and the token budget cuts off the longest. Half of the variance
# comes from the task, and half from the attempt.
MEDIAN_TOKENS = 25
SIGMA = 1.0
MAX_TOKENS = 400
SECONDS_PER_TOKEN = 0.02
# A request for at most this many tokens is arc-train probing the server, and not an episode.
PROBE_TOKENS = 64

CONFIG = """
model = {{ name = "model", dtype = "fp32" }}
lora.rank = 4
episode = {{ max_tokens = 512, answer_tokens = 16 }}
env = {{ kind = "python", rewards = "reward.py:won" }}
servers = {{ api = "vllm", urls = {urls}, episodes_each = {slots} }}
rl = {{ tasks = "rows.jsonl", start_from = "base", learning_rate = 0, max_sampler_gap = inf }}
"""
REWARD = """
def won(completions, **_):
    return [float("1" in str(completion)) for completion in completions]
"""
TINY_MODEL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "head_dim": 16,
    "vocab_size": 272,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
HEADER = "| Staleness | Steps an hour | Slots busy | Long, of played | Long, of trained | Dropped |"


@dataclass(frozen=True)
class Played:
    """An episode as the server saw it."""

    started: float
    tokens: int


class SleepingServer(JsonServer):
    """A mock of vLLM. An episode is a run of zeros or of ones, and only the ones are rewarded."""

    def __init__(self, digit_ids: list[int]) -> None:
        super().__init__()
        self.digit_ids = digit_ids
        self.adapters: set[str] = set()
        self.played: list[Played] = []

    def answer(self, path: str, body: Body) -> tuple[int, Any]:
        if path.endswith("/models"):
            adapters = [{"id": name, "parent": "base"} for name in list(self.adapters)]
            return 200, {"data": [{"id": "base", "root": "model"}, *adapters]}
        if path.endswith("_adapter"):
            # Loading adds the name, and unloading removes it.
            self.adapters ^= {body["lora_name"]}
            return 200, "Success"
        return 200, {"choices": [self._complete(body)]}

    def _complete(self, body: Body) -> dict[str, Any]:
        task_rng = random.Random(str(body["prompt"]))
        attempt_rng = random.Random(body["seed"])

        tokens = 2
        if body["max_tokens"] > PROBE_TOKENS:
            noise = sum(rng.gauss(0, SIGMA / math.sqrt(2)) for rng in (task_rng, attempt_rng))
            tokens = max(2, min(round(MEDIAN_TOKENS * math.exp(noise)), MAX_TOKENS))
            self.played.append(Played(time.monotonic(), tokens))
            time.sleep(tokens * SECONDS_PER_TOKEN)

        # Each task has its own chance of success.
        wins = attempt_rng.random() < task_rng.random()
        return {
            "token_ids": [self.digit_ids[wins]] * (tokens - 1) + body["stop_token_ids"][:1],
            "logprobs": {"token_logprobs": [-5.5] * tokens},
            "finish_reason": "stop",
        }


def write_inputs(folder: Path) -> list[int]:
    """Writes the model, the tasks and the reward. Returns the token ids of the digits 0 and 1."""
    write_random_model(write_description(folder / "description"), folder / "model", **TINY_MODEL)
    rows = (json.dumps({"prompt": f"Task {number}."}) + "\n" for number in range(2000))
    (folder / "rows.jsonl").write_text("".join(rows))
    (folder / "reward.py").write_text(REWARD)

    vocabulary = json.loads((folder / "model/tokenizer.json").read_text())["model"]["vocab"]
    return [vocabulary[digit] for digit in "01"]


def measure(
    folder: Path, command: list[str], digit_ids: list[int], staleness: int, steps: int
) -> str:
    """Runs RL at one staleness, and returns a row of the table."""
    run = Path(tempfile.mkdtemp(dir=folder))
    with SleepingServer(digit_ids) as first, SleepingServer(digit_ids) as second:
        urls = json.dumps([first.url, second.url])
        (folder / "run.toml").write_text(CONFIG.format(urls=urls, slots=SLOTS_PER_SERVER))
        settings = [f"run.dir={run}", f"servers.staleness={staleness}", f"rl.steps={steps}"]
        flags = [f"--set={setting}" for setting in settings]
        subprocess.run([*command, "rl", "run.toml", *flags], cwd=folder, check=True)
    played = first.played + second.played

    step_seconds = [step["seconds"] for step in metrics(run, "rl")]
    steps_per_hour = 3600 * steps / sum(step_seconds)
    # Leave out the last steps. They only empty the queue, which a long run does just once.
    busy = busy_share(played, sum(step_seconds[: -staleness - 1]))

    # If slow episodes were dropped more often, the trained episodes would have fewer long ones.
    stored = stored_episodes(run)
    trained_spans = [episode["trained_spans"][0] for episode in stored if episode["trained"]]
    ninetieth_percentile = statistics.quantiles([episode.tokens for episode in played], n=10)[-1]
    long_of_played = statistics.mean(episode.tokens > ninetieth_percentile for episode in played)
    long_of_trained = statistics.mean(
        end - start > ninetieth_percentile for start, end in trained_spans
    )

    return (
        f"| {staleness} | {steps_per_hour:.0f} | {busy:.0%} "
        f"| {long_of_played:.1%} | {long_of_trained:.1%} "
        f"| {len(played) - len(stored)} of {len(played)} |"
    )


def busy_share(played: list[Played], seconds: float) -> float:
    """The share of slot time spent sampling, during the `seconds` after the first episode began."""
    start = min(episode.started for episode in played)
    end = start + seconds
    busy_seconds = sum(
        max(0, min(episode.tokens * SECONDS_PER_TOKEN, end - episode.started)) for episode in played
    )
    return busy_seconds / (end - start) / SERVERS / SLOTS_PER_SERVER


def stored_episodes(run: Path) -> list[dict[str, Any]]:
    paths = run.glob("rl/episodes/*")
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument(
        "--command",
        type=shlex.split,
        default=COMMAND,
        help="the command that starts another build of arc-train",
    )
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        digit_ids = write_inputs(folder)
        rows = [
            measure(folder, options.command, digit_ids, staleness, options.steps)
            for staleness in options.staleness
        ]
    print(HEADER, "|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
