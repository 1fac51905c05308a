"""What keeps a long run of RL going: masks, continuous groups, held-out checks and rollbacks."""

import shutil
import threading
import tomllib

import pytest
import torch
from coin_flip import weights
from conftest import options, wait_for
from peft import PeftModel
from records import flip_task, read_lines, task, write_lines
from sampling_server import SamplingServer
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.slow


def rl(**sections):
    return ["rl", "run.toml", *options(**sections)]


def metrics(arc):
    return read_lines(arc.folder / "run/rl/metrics.jsonl")


def episodes(arc, step):
    return read_lines(arc.folder / f"run/rl/episodes/step-{step:06}.jsonl")


def peft_scores(tiny, adapter, played):
    """Yields each episode's log-probabilities and entropies at its sampled tokens, from peft."""
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), adapter)
    for episode in played:
        ids = torch.tensor(episode["input_ids"])
        positions = torch.cat([torch.arange(*span) for span in episode["trained_spans"]])
        logits = model(ids[None]).logits[0, positions - 1].detach().double()
        policy = torch.distributions.Categorical(logits=logits)
        yield policy.log_prob(ids[positions]), policy.entropy()


def test_the_masks_sampler_gap_entropy_and_update_kl_match_values_computed_with_peft(
    after_sft, tiny
):
    class Drifted(SamplingServer):
        """Reports each log-probability after the first turn as 0.2 lower than it is."""

        def route(self, path, body):
            status, answer = super().route(path, body)
            if path == "/completions":
                # The first request has only the task's prompt, so a longer one is a later turn.
                self.first_length = getattr(self, "first_length", len(body["prompt"]))
                is_later_turn = len(body["prompt"]) > self.first_length
                logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
                logprobs[:] = [each - 0.2 * is_later_turn for each in logprobs]
            return status, answer

    arc = after_sft
    figures = {}

    with Drifted(tiny) as server:
        servers = {"api": "vllm", "urls": server.url, "staleness": 0}
        for name, mask in [("sequence", {"mask.sequence": 3}), ("token", {})]:
            shutil.rmtree(arc.folder / "run/rl", ignore_errors=True)
            (figures[name],) = arc.json(*rl(servers=servers, rl={"steps": 1, **mask}))

    played = [each for each in episodes(arc, 1) if each["trained"]]
    line = figures["token"]
    before, entropies = zip(*peft_scores(tiny, arc.folder / "run/sft/adapter", played), strict=True)
    first_spans = [each["trained_spans"][0] for each in played]
    gaps = [
        0.2 * (torch.arange(len(logprobs)) >= end - start)
        for logprobs, (start, end) in zip(before, first_spans, strict=True)
    ]

    token_losses = []
    masked = []
    for episode, logprobs, gap in zip(played, before, gaps, strict=True):
        is_masked = (logprobs.exp() - (logprobs - gap).exp() > 0.15) & (episode["advantage"] > 0)
        masked.append(is_masked)
        token_losses.append(-episode["advantage"] * gap.exp() * ~is_masked)
    assert line["masked_tokens"] == pytest.approx(torch.cat(masked).double().mean().item())
    assert line["masked_tokens"] > 0.1
    assert line["masked_episodes"] == 0
    assert line["loss"] == pytest.approx(torch.cat(token_losses).mean().item(), abs=1e-4)
    assert line["sampler_gap_p95"] == pytest.approx(0.2, abs=1e-4)
    assert line["sampler_gap"] < 0.19
    assert line["policy_entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-3)

    after = [
        logprobs for logprobs, _ in peft_scores(tiny, arc.folder / "run/rl/adapter", played[::8])
    ]
    change = torch.cat(after) - torch.cat(before[::8])
    assert line["update_kl"] == pytest.approx((change.expm1() - change).mean().item(), rel=1e-2)

    over_the_limit = sum(gap.sum().exp().item() > 3 for gap in gaps)
    assert figures["sequence"]["masked_episodes"] == over_the_limit / len(played) > 0.8


def test_the_entropy_floor_raises_the_entropy_and_resumes_with_its_coefficient(after_sft, trained):
    floor = {"entropy.target": 5, "entropy.coef_delta": 0.5, "entropy.coef_max": 1.2}

    for steps in (2, 4):
        after_sft(*rl(rl={"steps": steps, **floor}))

    lines = metrics(after_sft)
    without_floor = metrics(trained)
    assert [line["entropy_coef"] for line in lines] == pytest.approx([0, 0.5, 1, 1.2])
    assert lines[0]["policy_entropy"] == pytest.approx(without_floor[0]["policy_entropy"], rel=1e-3)
    assert lines[3]["policy_entropy"] > 1.2 * lines[0]["policy_entropy"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_episode_of_the_built_in_sampler_goes_on_after_an_update(after_sft, ranks):
    sampler = {"staleness": 2, "max_episodes": 10 // ranks}
    devices = {"cpu_ranks": ranks}
    settings = {"steps": 12, "groups": 1, "group_size": 6, "refills": 0, "patience": 12}

    # With a learning rate of 0, a lost, repeated or misplaced token would show as a sampler gap.
    after_sft(*rl(sampler=sampler, devices=devices, rl=settings | {"learning_rate": 0}))

    played = [(step, each) for step in range(1, 13) for each in episodes(after_sft, step)]
    assert len(played) == 12 * 6
    for step, episode in played:
        versions, counts = zip(*episode["versions"], strict=True)
        assert sum(counts) == sum(end - start for start, end in episode["trained_spans"])
        assert list(versions) == sorted(set(versions))
        assert step - 3 <= versions[0] < step

    assert any(len(episode["versions"]) > 1 for _, episode in played)
    assert all(line["sampler_gap"] < 1e-4 for line in metrics(after_sft))


def test_a_slow_episode_holds_up_no_step_until_it_is_due_and_is_then_trained(after_sft, tiny):
    arc = after_sft
    stalled = threading.Lock()

    class Stalling(SamplingServer):
        """One episode's first turn lasts until two steps have been taken."""

        def answer(self, path, body):
            if path.endswith("completions") and body["max_tokens"] > 64 and stalled.acquire(False):
                wait_for(lambda: arc.steps("rl") == 2)
            return super().answer(path, body)

    with Stalling(tiny) as server:
        servers = {"api": "vllm", "urls": server.url, "staleness": 2}
        arc(*rl(servers=servers, rl={"steps": 3, "groups": 1, "refills": 0, "patience": 9}))

    assert [len(episodes(arc, step)) for step in (1, 2, 3)] == [8, 8, 8]
    assert metrics(arc)[2]["staleness"] == 2
    assert any(each["versions"][0][0] == 0 for each in episodes(arc, 3))


def flipping(shown, asked):
    """A left-right flip task, with the row `shown` as its example and `asked` as its test."""
    return task([([shown], [shown[::-1]])], [([asked], [asked[::-1]])])


def test_held_out_tasks_choose_the_best_checkpoint_and_going_back_deletes_nothing(after_sft):
    arc = after_sft
    stage = after_sft.folder / "run/rl"
    settings = {"steps": 6, "checkpoint_every": 2, "validation": 0.5, "validation_samples": 24}
    command = rl(rl=settings, run={"keep_checkpoints": 1, "keep_every": 3})

    assert "no task to hold out, as all overlap `eval.tasks`" in arc.refusal(*command)
    assert "none is `best`" in arc.refusal("eval", "run.toml", "--checkpoint=best")

    write_lines(arc.folder / "other.jsonl", [flipping([5, 6, 7, 8], [5, 5, 6, 7])])
    command += options(eval={"tasks": "other.jsonl", "samples": 1})

    # The two training tasks differ only in colours, so holding out one holds out both.
    from_base = "--set=rl.start_from=base"
    assert "leaves no task to train on" in arc.refusal(*command, from_base)

    write_lines(arc.folder / "tasks.jsonl", [flip_task(1, 2), flipping([3, 4, 4], [3, 4])])
    traces = arc.folder / "traces.jsonl"
    old_grids = r"1x2\n34\ntrain0_out 1x2\n43\ntest0_inp 1x3\n340"
    new_grids = r"1x3\n344\ntrain0_out 1x3\n443\ntest0_inp 1x2\n34"
    traces.write_text(traces.read_text().replace(old_grids, new_grids))
    shutil.rmtree(arc.folder / "run")

    arc("sft", "run.toml")
    assert "the starting adapter was trained on all" in arc.refusal(*command)

    # A tiny model solves only tasks that it has seen. Without its training records, its adapter
    # passes for a foreign one, so a seen task can be held out.
    only_peft = shutil.ignore_patterns("arc_train.json", "checksums.json", "*.jsonl")
    shutil.copytree(arc.folder / "run/sft/adapter", arc.folder / "foreign", ignore=only_peft)
    command += options(rl={"start_from": "foreign"})
    assert "1 tasks are held out, and 1 train" in arc(*command).stderr

    lines = metrics(arc)
    checks = {
        line["step"]: line["validation_reward"] for line in lines if "validation_reward" in line
    }
    assert list(checks) == [2, 3, 4, 6]
    assert 0 < lines[0]["validation_reward_before"] < max(checks.values())
    assert len({each["task_id"] for step in range(1, 7) for each in episodes(arc, step)}) == 1

    best = max(checks, key=lambda step: (checks[step], step))
    assert {3, 6, best} <= {int(path.name[5:]) for path in stage.glob("checkpoints/*")}

    results = arc.json("eval", "--checkpoint=best", "--checkpoint=rl/step-000006")
    assert results[0]["checkpoint"] == f"rl/step-{best:06}"

    def contents():
        folders = [stage, stage.parent / "eval"]
        return {path.read_bytes() for each in folders for path in each.rglob("*") if path.is_file()}

    before = contents()
    arc(*command, "--from-step=3", "--set=rl.steps=4", "--set=rl.learning_rate=1e-5")
    assert before <= contents()
    assert metrics(arc)[:3] == lines[:3]
    assert len(metrics(arc)) == 4
    assert not list(stage.glob("episodes/step-00000[56]*"))
    assert not (stage.parent / "eval/rl-step-000006").exists()

    before = contents()
    arc(*command, "--from-step=0", "--set=rl.steps=1")
    assert before <= contents()
    assert metrics(arc)[0]["reward"] == lines[0]["reward"]


def test_a_collapsed_run_rolls_back_with_half_the_learning_rate_up_to_the_limit(after_sft):
    arc = after_sft
    stage = after_sft.folder / "run/rl"
    settings = {"steps": 20, "groups": 1, "patience": 2, "learning_rate": 0.5, "rollbacks": 2}

    arc(*rl(rl=settings | {"steps": 1, "learning_rate": 1e-6}))
    healthy = weights(stage)
    text = arc(*rl(rl=settings), status=1).stderr

    for rate in ("2.5e-1", "1.25e-1"):
        assert f"rollbacks have lowered the learning rate to {rate}" in text

    assert [line["back_to"] for line in read_lines(stage / "collapses.jsonl")] == [1, 1, None]
    assert metrics(arc)[1]["learning_rate"] == 0.125
    assert torch.equal(weights(stage), healthy)
    assert len(list(stage.glob("set-aside/after-step-000001-*/episodes/step-000002.jsonl"))) == 2

    # A learning rate that the user sets is not halved.
    (line,) = arc.json(*rl(rl={"steps": 2, "learning_rate": 1e-6}), "--from-step=1")
    assert line["learning_rate"] == 1e-6


def test_rounds_of_expert_iteration_train_on_the_students_own_solutions(after_sft):
    arc = after_sft
    run = after_sft.folder / "run"
    distill = {"tasks": "tasks.jsonl", "attempts": 16, "traces_per_task": 4}
    settings = options(
        distill=distill, sft={"steps": 20, "learning_rate": 5e-4}, iterate={"rounds": 2}
    )

    arc("iterate", "run.toml", *settings)

    for folder, student in [("round-1", run), ("round-2", run / "round-1")]:
        traces = read_lines(run / folder / "traces.jsonl")
        assert len(traces) == 8
        assert all(each["reward"] == 1 for each in traces)
        config = tomllib.loads((run / folder / "config.toml").read_text())
        assert arc.folder / config["sft"]["start_from"] == student / "sft/adapter"
        # A new adapter would begin with the random model's loss, which is above 5.
        assert read_lines(run / folder / "sft/metrics.jsonl")[0]["loss"] < 0.5

    assert len(config["sft"]["data"]) == 3

    names = ["--checkpoint=sft", "--checkpoint=run/round-2/sft", "--set=eval.samples=96"]
    before, after = arc.json("eval", "run.toml", *names)
    assert after["pass_at_1"] > before["pass_at_1"] + 0.1

    (again,) = arc.json("distill", "run/round-2/round.toml", "--checkpoint=run/round-1/sft")
    assert again["traces"] == 8
    assert read_lines(run / "round-2/traces.jsonl") == traces

    other = ["sft", "run/round-2/round.toml", "--set=sft.start_from=run/sft"]
    assert "its starting adapter has changed" in arc.refusal(*other)
    assert "names the stage itself" in arc.refusal("sft", "run.toml", "--set=sft.start_from=sft")


def test_a_rollback_never_uses_a_checkpoint_from_after_the_collapse_began(arc, trained):
    shutil.copytree(trained.folder, arc.folder, dirs_exist_ok=True)
    stage = arc.folder / "run/rl"
    for path in sorted(stage.glob("checkpoints/*"))[:-1]:
        shutil.rmtree(path)
    # Fake a fall in reward from 10 at step 6. This model's real reward is at most 1.
    lines = [line | {"reward": 10 if line["step"] < 6 else 1} for line in metrics(arc)]
    write_lines(stage / "metrics.jsonl", lines)

    text = arc(*rl(rl={"steps": 12}), status=1).stderr

    assert "collapsed after step 5: `reward` went from 10.000 to" in text
    assert "`arc-train rl --from-step 0`" in text
