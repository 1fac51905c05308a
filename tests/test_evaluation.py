"""`eval` and `score`. Expected figures are worked out here from the episodes that were kept."""

import json
import math
import shutil
import time
from collections import Counter

import numpy as np
import pytest
from coin_flip import set_up
from records import flip_task, read_lines, task, write_lines

SFT_8_SAMPLES = ["--checkpoint", "sft", "--set", "eval.samples=8"]


@pytest.fixture
def run(arc, trained):
    """A copy of the trained run, not yet evaluated."""
    unscored = shutil.ignore_patterns("eval")
    shutil.copytree(trained.folder, arc.folder, dirs_exist_ok=True, ignore=unscored)
    return arc


def episodes_by_task(run, checkpoint):
    tasks = {}
    episodes = read_lines(run.folder / f"run/eval/{checkpoint}/episodes.jsonl")
    for episode in sorted(episodes, key=lambda episode: episode["sample"]):
        tasks.setdefault((episode["set"], episode["task_id"]), []).append(episode)
    return tasks


def rewards_by_task(run, checkpoint):
    tasks = episodes_by_task(run, checkpoint)
    return {key: [episode["reward"] for episode in episodes] for key, episodes in tasks.items()}


def read_json(path):
    return json.loads(path.read_text())


def test_the_figures_follow_from_the_episodes_and_the_submission_scores_the_same(run):
    sft, rl = run.json("eval", *SFT_8_SAMPLES, "--checkpoint", "rl")

    before = rewards_by_task(run, "sft")
    after = rewards_by_task(run, "rl")
    assert sft["score"] == np.mean([max(rewards[:2]) for rewards in before.values()])
    for k in (1, 2, 4, 8):
        misses = [math.comb(rewards.count(0), k) / math.comb(8, k) for rewards in before.values()]
        assert sft["pass_at_k"][str(k)] == pytest.approx(1 - np.mean(misses))

    change = np.mean([np.mean(after[key]) - np.mean(before[key]) for key in before])
    assert change > 0
    assert rl["versus"]["pass_at_1"]["mean"] == pytest.approx(change)
    assert sft["versus"] is None
    assert rl["versus"]["checkpoint"] == "sft"

    (scored,) = run.json("score", "run/eval/sft/submission.json", "--tasks", "tasks.jsonl")
    assert scored["score"] == sft["score"]
    assert scored["score_interval"] == sft["score_interval"]
    assert scored["fingerprint"] == sft["sets"][0]["fingerprint"]
    assert "rl - sft" in run("eval", *SFT_8_SAMPLES, "--checkpoint", "rl").stdout


def test_a_vote_submits_the_same_grids_whatever_the_true_answers_are(run):
    options = [*SFT_8_SAMPLES, "--set", "eval.attempts=vote"]
    path = run.folder / "run/eval/sft/submission.json"

    (result,) = run.json("eval", *options)

    assert result["score"] == 1
    assert result["fits_but_wrong"] == 0

    submission = read_json(path)
    assert submission["tasks-0"] == [{"attempt_1": [[0, 2, 1]], "attempt_2": [[1, 2, 0]]}]

    tasks = read_lines(run.folder / "tasks.jsonl")
    for each in tasks:
        each["test"][0]["output"] = [[9]]
    write_lines(run.folder / "tasks.jsonl", tasks)
    (changed,) = run.json("eval", *options)
    assert changed["score"] == 0
    assert changed["fits_but_wrong"] == 16 * result["pass_at_1"]
    assert read_json(path) == submission
    assert changed["sets"][0]["fingerprint"] != result["sets"][0]["fingerprint"]


def test_tasks_without_answers_get_a_submission_and_no_score(run):
    hidden = {"a": flip_task()}
    del hidden["a"]["test"][0]["output"]
    (run.folder / "test_challenges.json").write_text(json.dumps(hidden))
    options = ["--set", "eval.tasks=test_challenges.json", "--set", "eval.attempts=vote"]

    base, sft = run.json("eval", "--checkpoint", "base", *SFT_8_SAMPLES, *options)

    assert sft["score"] is None
    assert sft["pass_at_1"] is None
    assert sft["without_answers"] == 1

    submission = read_json(run.folder / "run/eval/sft/submission.json")
    assert submission["a"][0]["attempt_1"] == [[0, 2, 1]]

    blank = {"attempt_1": [[0, 0], [0, 0]], "attempt_2": [[0, 0], [0, 0]]}
    assert read_json(run.folder / "run/eval/base/submission.json") == {"a": [blank]}
    assert base["sets"][0]["trained_on"] == 0
    assert sft["sets"][0]["trained_on"] == 1


def test_turned_and_recoloured_copies_expose_a_model_that_memorised(run):
    (result,) = run.json(
        "eval", "--checkpoint", "rl", "--set", "eval.samples=2", "--set", "eval.augment=true"
    )

    originals, copies = result["sets"]
    assert result["tasks"] == 2
    assert originals["trained_on"] == 2
    assert copies["trained_on"] == 2

    change = copies["versus_originals"]["pass_at_1"]["mean"]
    assert change == copies["pass_at_1"] - originals["pass_at_1"] < 0

    prompts = {
        key: each[0]["messages"][0]["content"] for key, each in episodes_by_task(run, "rl").items()
    }
    original, copy = (prompts[each["label"], "tasks-0"].split("\n")[-3:] for each in result["sets"])
    assert original[-1] == "120"
    assert copy != original
    assert "0" in "".join(copy[-3:])


def test_an_interrupted_evaluation_resumes_and_every_episode_is_kept(run):
    path = run.folder / "run/eval/sft/episodes.jsonl"

    (whole,) = run.json("eval", *SFT_8_SAMPLES)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:5]) + lines[5][:40])
    done = run("eval", *SFT_8_SAMPLES, "--json")

    assert "resuming after 5 episodes" in done.stderr
    assert json.loads(done.stdout) == whole
    assert sorted(path.read_text().splitlines(keepends=True)) == sorted(lines)
    assert len(read_lines(run.folder / "run/eval/metrics.jsonl")) == 1

    # Another adapter under the same name has episodes of its own.
    shutil.copytree(
        run.folder / "run/rl/adapter", run.folder / "run/sft/adapter", dirs_exist_ok=True
    )
    assert run.json("eval", *SFT_8_SAMPLES)[0]["pass_at_1"] > whole["pass_at_1"]
    assert sorted(Counter(line["player"] for line in read_lines(path)).values()) == [16, 16]


def test_two_watchers_score_each_checkpoint_of_a_live_run_once(arc, tiny):
    set_up(arc.folder, tiny)
    settings = ["--set", "eval.samples=1", "--set", "episode.max_tokens=90"]
    watch = ["eval", "run.toml", "--watch", "--json", *settings]
    every_step = ["sft.steps=6", "sft.checkpoint_every=1", "run.keep_checkpoints=1"]

    with arc.background(*watch) as first, arc.background(*watch) as second:
        assert all("watching" in watcher.stderr.readline() for watcher in (first, second))
        arc("sft", "run.toml", *(part for each in every_step for part in ("--set", each)))
        deadline = time.monotonic() + 300
        while len(list(arc.folder.glob("run/eval/*/result.json"))) < 6:
            assert time.monotonic() < deadline
            assert first.poll() is None
            time.sleep(0.1)

    assert arc.json(*watch[:3], *settings, "--stop-when-idle", 0) == []

    scored = [line["checkpoint"] for line in read_lines(arc.folder / "run/eval/metrics.jsonl")]
    assert sorted(scored) == [f"sft/step-{step:06}" for step in range(1, 7)]
    assert {len(read_lines(path)) for path in arc.folder.glob("run/eval/*/episodes.jsonl")} == {2}


def test_watching_ends_after_the_last_step_of_rl(run):
    results = run.json("eval", "--watch", "--set", "eval.samples=1")

    # The best checkpoint is kept beside the last three, so the list is read from the folder.
    rl_checkpoints = [f"rl/{path.name}" for path in sorted(run.folder.glob("run/rl/checkpoints/*"))]
    assert rl_checkpoints[-3:] == ["rl/step-000006", "rl/step-000007", "rl/step-000008"]

    names = [result["checkpoint"] for result in results]
    assert names == ["sft/step-000100", "sft/step-000150", *rl_checkpoints]


def test_score_averages_within_a_task_and_counts_a_missing_one_as_zero(arc):
    two_tests = task([([[0]], [[0]])], [([[1]], [[1]]), ([[2]], [[2]])])
    write_lines(arc.folder / "tasks.jsonl", [{"id": name, **two_tests} for name in "abcde"])
    right = [{"attempt_1": [[9]], "attempt_2": [[1]]}, {"attempt_1": [[2.0]], "attempt_2": None}]
    ragged = {"attempt_1": [[2], []], "attempt_2": [[2, 2]], "attempt_3": [[2]]}
    submission = {"a": right, "b": [right[0], ragged], "c": right[:1], "d": right[::-1], "x": right}
    (arc.folder / "s.json").write_text(json.dumps(submission), encoding="utf-16")

    (result,) = arc.json("score", "s.json", "--tasks", "tasks.jsonl")

    assert result["score"] == (1 + 0.5 + 0.5) / 5
    assert result["tasks"] == 5
    assert result["solved"] == 1
    assert result["missing"] == ["e"]
    assert result["unknown"] == ["x"]
    assert result["miscounted"] == ["c"]

    log = arc("score", "s.json", "--tasks", "tasks.jsonl").stderr
    assert "task b, test 1, attempt_1: ragged" in log

    (arc.folder / "s.json").write_text(json.dumps({"a": [[[1]], [[2]]]}))
    refusal = arc.refusal("score", "s.json", "--tasks", "tasks.jsonl")
    assert "task a has no list of attempts" in refusal


def test_kaggles_own_solutions_score_one(arc, shared):
    folder = shared / "arc-agi-2-kaggle"
    solutions = read_json(folder / "arc-agi_evaluation_solutions.json")
    submission = {id: [{"attempt_2": grid} for grid in grids] for id, grids in solutions.items()}
    (arc.folder / "s.json").write_text(json.dumps(submission))
    challenges = folder / "arc-agi_evaluation_challenges.json"

    (result,) = arc.json("score", "s.json", "--tasks", challenges)

    assert result["score"] == 1
    assert result["tasks"] == 120
