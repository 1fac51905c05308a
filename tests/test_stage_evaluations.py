"""`eval_every`: a training stage scores its own checkpoints, on its own ranks."""

import json
import shutil

import pytest
import torch
from coin_flip import weights
from conftest import options
from records import read_lines
from sampling_server import SamplingServer

pytestmark = pytest.mark.slow
FEW_SAMPLES = options(eval={"samples": 4})


def scored(arc):
    return [line["checkpoint"] for line in read_lines(arc.folder / "run/eval/metrics.jsonl")]


def stored_episodes(arc, checkpoint):
    (folder,) = [
        path.parent
        for path in arc.folder.glob("run/eval/*/result.json")
        if json.loads(path.read_text())["checkpoint"] == checkpoint
    ]
    episodes = read_lines(folder / "episodes.jsonl")
    return sorted(json.dumps(episode["messages"]) for episode in episodes)


def test_rl_scores_as_eval_does_and_trains_as_without_it(after_sft):
    arc = after_sft
    common = ["run.toml", *options(sampler={"deterministic": True}, devices={"cpu_ranks": 2})]
    # At another temperature than RL's, a rank that kept the wrong sampler would show.
    common += options(rl={"steps": 3, "checkpoint_every": 100}, eval={"temperature": 0.7})
    common += FEW_SAMPLES

    text = arc("rl", *common, "--set=rl.eval_every=2").stderr
    assert scored(arc) == ["rl/step-000002", "rl/step-000003"]
    assert "rl/step-000002: score" in text
    with_evaluations = weights(arc.folder / "run/rl")
    in_stage = stored_episodes(arc, "rl/step-000003")

    # `eval` finds the stage's result, and so loads no model.
    assert "parameters" not in arc("eval", *common, "--checkpoint=rl/step-000002").stderr

    shutil.rmtree(arc.folder / "run/eval")
    shutil.rmtree(arc.folder / "run/rl")
    arc("rl", *common)
    arc("eval", *common, "--checkpoint=rl/step-000003")
    assert torch.equal(weights(arc.folder / "run/rl"), with_evaluations)
    assert stored_episodes(arc, "rl/step-000003") == in_stage
    assert len(in_stage) == 8


def test_episodes_that_are_under_way_outlast_an_evaluation(after_sft):
    settings = {"steps": 4, "eval_every": 1, "learning_rate": 0, "patience": 9}
    after_sft("rl", *options(rl=settings, sampler={"staleness": 2}), *FEW_SAMPLES)

    lines = read_lines(after_sft.folder / "run/rl/metrics.jsonl")
    assert max(line["staleness"] for line in lines) > 0
    assert all(line["sampler_gap"] < 1e-4 for line in lines)
    assert len(scored(after_sft)) == 4


def test_sft_scores_the_checkpoint_that_it_resumes_from_once(after_sft):
    for steps in (150, 152, 152):
        after_sft("sft", "run.toml", *options(sft={"steps": steps, "eval_every": 75}), *FEW_SAMPLES)
    assert scored(after_sft) == ["sft/step-000150", "sft/step-000152"]


def test_rls_servers_evaluate_at_the_temperature_of_eval(after_sft, tiny):
    with SamplingServer(tiny) as server:
        settings = options(servers={"api": "vllm", "urls": server.url, "staleness": 1})
        settings += options(eval={"sampler": "servers", "samples": 1, "temperature": 0.5})
        after_sft("rl", *settings, *options(rl={"steps": 2, "groups": 1, "eval_every": 1}))

    assert scored(after_sft) == ["rl/step-000001", "rl/step-000002"]
    adapters_at = {0.5: set(), 1.0: set()}
    for body in server.bodies("completions"):
        if body["max_tokens"] > 8:
            adapters_at[body["temperature"]].add(body["model"])
    assert len(adapters_at[0.5]) == 2
    assert not adapters_at[0.5] & adapters_at[1.0]


def test_missing_episodes_stop_the_stage_and_are_played_when_it_resumes(after_sft, tiny):
    class Picky(SamplingServer):
        """Refuses the evaluation's episode on one of the two tasks, until it is mended."""

        refused_prompt = None
        is_mended = False

        def route(self, path, body):
            if path == "/completions" and body["temperature"] == 0.5 and not self.is_mended:
                self.refused_prompt = self.refused_prompt or body["prompt"]
                if body["prompt"] == self.refused_prompt:
                    return 500, {"error": {"message": "not this one"}}
            return super().route(path, body)

    with Picky(tiny) as server:
        command = ["rl", *options(servers={"api": "vllm", "urls": server.url, "staleness": 0})]
        command += options(eval={"sampler": "servers", "samples": 1, "temperature": 0.5})
        command += options(rl={"steps": 2, "groups": 1, "eval_every": 1})

        text = after_sft(*command, status=1).stderr
        assert "rl/step-000001 is incomplete" in text
        assert "rl/step-000001: score" not in text
        assert after_sft.steps("rl") == 1

        server.is_mended = True
        assert "rl/step-000001: score" in after_sft(*command).stderr
    assert len(stored_episodes(after_sft, "rl/step-000001")) == 2
    assert after_sft.steps("rl") == 2


def test_an_evaluation_that_cannot_work_is_refused_before_any_step(after_sft):
    on_servers = options(servers={"api": "vllm"}, eval={"sampler": "servers"})
    refusal = after_sft.refusal("sft", "run.toml", "--set=sft.eval_every=1", *on_servers)
    assert "sft starts none" in refusal

    refusal = after_sft.refusal("rl", "--set=rl.eval_every=1", "--set=eval.strategies=ttt")
    assert "test-time training" in refusal
    assert after_sft.steps("rl") == 0
