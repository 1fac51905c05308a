"""The options of RL. Expected values are computed here from the stored episodes."""

import json
from collections import Counter

import pytest
from coin_flip import set_up
from conftest import options
from records import KEEP, assistant, read_lines, task, trace, write_lines


def groups_of(arc, step=1):
    groups = {}
    for episode in read_lines(arc.folder / f"run/rl/episodes/step-{step:06}.jsonl"):
        groups.setdefault(episode["group"], []).append(episode)
    return list(groups.values())


def trained_tokens(episode):
    return sum(end - start for start, end in episode["trained_spans"])


def test_rl_without_a_success_stops_early_and_names_the_remedy(arc, tiny):
    set_up(arc.folder, tiny)
    settings = options(rl={"start_from": "base", "steps": 500, "refills": 0, "group_size": 2})

    text = arc("rl", "run.toml", *settings, status=1).stderr
    assert "nothing to reinforce: each of the last 12 episodes failed" in text
    assert "cold start" in text
    assert not (arc.folder / "run/rl/adapter").exists()

    pilot = arc("rl", "run.toml", "--pilot", "--json", *settings, status=1)
    assert json.loads(pilot.stdout)["pass_rate"] == 0
    assert "cold start" in pilot.stderr


def test_a_pilot_reports_the_first_step_and_stores_none_of_it(after_sft):
    (pilot,) = after_sft.json("rl", "--pilot")
    assert not (after_sft.folder / "run/rl").exists()

    seconds = pilot["sampling_seconds"] + pilot["update_seconds"]
    assert pilot["projected_hours"] == pytest.approx(8 * seconds / 3600)

    after_sft("rl", *options(rl={"steps": 1}))
    rewards = [[episode["reward"] for episode in group] for group in groups_of(after_sft)]
    assert pilot["pass_rate"] == sum(map(sum, rewards)) / (8 * len(rewards))
    assert pilot["mixed_share"] == sum(len(set(group)) > 1 for group in rewards) / len(rewards)


@pytest.mark.parametrize("treatment", ["fail", "mask"])
def test_an_episode_that_runs_out_of_tokens_counts_as_a_failure_or_is_masked(arc, tiny, treatment):
    set_up(arc.folder, tiny)
    traces = read_lines(arc.folder / "traces.jsonl")
    endless = [trace(*each["messages"][:3], assistant("7" * 150 + KEEP)) for each in traces[::2]]
    write_lines(arc.folder / "traces.jsonl", traces + endless)

    arc("sft", "run.toml", *options(episode={"max_tokens": 400}, sft={"batch_size": 6}))
    settings = options(
        rl={"steps": 1, "group_size": 24, "unfinished": treatment}, episode={"max_tokens": 200}
    )
    arc("rl", "run.toml", *settings)

    groups = groups_of(arc)
    endings = Counter(episode["ending"] for group in groups for episode in group)
    assert endings["out_of_tokens"] > 2
    assert endings["answered"] > 2

    summed_loss = 0
    tokens = 0
    for group in groups:
        group = [each for each in group if treatment == "fail" or each["ending"] == "answered"]
        rewards = [episode["reward"] for episode in group]
        if len(set(rewards)) <= 1:
            continue
        for episode in group:
            advantage = episode["reward"] - sum(rewards) / len(rewards)
            summed_loss -= advantage * trained_tokens(episode)
            tokens += trained_tokens(episode)

    (metrics,) = read_lines(arc.folder / "run/rl/metrics.jsonl")
    assert metrics["trained_tokens"] == tokens
    assert metrics["loss"] == pytest.approx(summed_loss / tokens, abs=1e-4)


def test_tasks_with_mixed_groups_are_drawn_more_and_each_pass_rate_is_kept(after_sft):
    arc = after_sft
    mixed = {"id": "mixed", **read_lines(arc.folder / "tasks.jsonl")[0]}
    hopeless = {"id": "hopeless", **task([([[3, 4]], [[4, 3]])], [([[3, 4, 0]], [[9]])])}
    write_lines(arc.folder / "tasks.jsonl", [mixed, hopeless])

    arc("rl", *options(rl={"steps": 36, "groups": 1, "refills": 0, "learning_rate": 0}))
    played = Counter(groups_of(arc, step)[0][0]["task_id"] for step in range(1, 37))
    assert played["mixed"] >= 30

    state = json.loads((arc.folder / "run/rl/checkpoints/step-000036/state.json").read_text())
    record = state["position"]["curriculum"]["mixed"]
    assert record["episodes"] == 8 * played["mixed"]
    assert 0.2 < record["pass_rate"] < 0.8


@pytest.mark.parametrize("loss", ["cispo", "gspo"])
def test_cispo_and_gspo_learn_and_kl_is_measured_from_the_sft_adapter(after_sft, loss):
    after_sft("rl", *options(rl={"loss": loss, "kl": 0.01, "steps": 8, "group_size": 32}))
    metrics = read_lines(after_sft.folder / "run/rl/metrics.jsonl")
    assert metrics[0]["kl"] < 1e-8 < metrics[1]["kl"]
    assert metrics[0]["reward"] < 0.7
    assert metrics[-1]["reward"] > 0.8
