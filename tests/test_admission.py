"""Real runs admit episodes by the tokens that they need, on the built-in sampler and on servers."""

import json
import sys
import threading
import time

import pytest
import sampling_server
from conftest import options
from records import read_lines
from sampling_server import SamplingServer

pytestmark = pytest.mark.slow
# The coin-flip model's episodes take about 100 tokens, which is far less than this budget.
BUDGET = 2560
LONG_BUDGET = options(episode={"max_tokens": BUDGET})
# A token takes 2 layers x (key, value) x 32 numbers x 4 bytes of the KV cache.
GIB_PER_EPISODE = BUDGET * 512 / 2**30


def test_a_cache_for_one_whole_episode_runs_many_short_ones_and_drops_none(after_sft):
    sampler = {"memory_gb": GIB_PER_EPISODE, "staleness": 2}
    settings = {"steps": 6, "groups": 4, "group_size": 4, "refills": 0, "learning_rate": 0}
    after_sft("rl", *LONG_BUDGET, *options(sampler=sampler, rl=settings | {"patience": 9}))

    lines = read_lines(after_sft.folder / "run/rl/metrics.jsonl")
    assert sum(line["episodes"] for line in lines) == 6 * 4 * 4
    assert max(line.get("sampler_batch", 0) for line in lines) > 6
    assert all(line["sampler_gap"] < 1e-4 for line in lines)


class Crowded(SamplingServer):
    """Records the most turns that it has had at once."""

    counting = threading.Lock()
    turns = 0
    most_turns = 0

    def answer(self, path, body):
        is_turn = path.endswith(("completions", "generate"))
        with self.counting:
            self.turns += is_turn
            self.most_turns = max(self.most_turns, self.turns)
        try:
            # The episodes that were admitted together get time to arrive.
            time.sleep(0.05 * is_turn)
            return super().answer(path, body)
        finally:
            with self.counting:
                self.turns -= is_turn


@pytest.mark.parametrize("api", ["vllm", "sglang"])
def test_a_server_gets_as_many_episodes_as_the_cache_that_it_reports_has_room_for(
    after_sft, tiny, api
):
    with Crowded(tiny, cache_tokens=256) as small, Crowded(tiny, cache_tokens=1 << 20) as large:
        settings = options(servers={"api": api, "urls": [small.url, large.url]})
        settings += options(eval={"sampler": "servers", "samples": 1})
        tasks = ["--set=eval.tasks={generate={count=40,max_side=3}}"]
        after_sft("eval", "--checkpoint=base", *settings, *tasks)

    # 16 is the limit for a server that reports no size.
    assert small.most_turns <= 4 < 16 < large.most_turns


def test_a_groups_episodes_stay_on_one_server(after_sft, tiny):
    with SamplingServer(tiny) as first, SamplingServer(tiny) as second:
        servers = {"api": "vllm", "urls": [first.url, second.url], "staleness": 0}
        settings = {"steps": 2, "groups": 2, "group_size": 6, "refills": 0, "patience": 9}
        after_sft("rl", *options(servers=servers, rl=settings))

    for server in (first, second):
        turns = [body for body in server.bodies("completions") if body["max_tokens"] > 64]
        first_step = [body["prompt"] for body in turns if body["model"] == turns[0]["model"]]
        prompt = first_step[0]
        assert first_step.count(prompt) == 6
        assert all(each[: len(prompt)] == prompt for each in first_step)


def test_an_fp8_cache_is_asked_of_servers_and_recorded_with_a_score(after_sft):
    fp8 = options(sampler={"cache_dtype": "fp8"}, eval={"samples": 1})
    servers = {"api": "vllm", "command": [sys.executable, sampling_server.__file__]}
    on_servers = options(servers=servers, eval={"sampler": "servers"})
    after_sft("eval", "--checkpoint=base", *fp8, *on_servers)
    (start,) = read_lines(after_sft.folder / "starts.jsonl")
    assert "--kv-cache-dtype fp8_e4m3" in " ".join(start["flags"])

    # Episodes that were played with another cache do not count.
    after_sft("eval", "--checkpoint=sft", *options(eval={"samples": 1}))
    after_sft("eval", "--checkpoint=sft", *fp8)
    results = after_sft.folder / "run/eval/sft"
    assert len(read_lines(results / "episodes.jsonl")) == 4
    assert '"cache_dtype": "fp8"' in json.dumps(json.loads((results / "result.json").read_text()))

    refusal = after_sft.refusal("rl", *fp8, "--set=model.backend=transformers")
    assert "only on the native back end" in refusal


def test_deterministic_mode_implies_a_staleness_of_0(after_sft):
    sampler = {"deterministic": True, "staleness": 3}
    text = after_sft("rl", *options(sampler=sampler, rl={"steps": 3})).stderr
    assert "ignoring `sampler.staleness`" in text
    lines = read_lines(after_sft.folder / "run/rl/metrics.jsonl")
    assert [line["staleness"] for line in lines] == [0, 0, 0]
