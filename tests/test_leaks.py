"""Overlaps between sets of tasks, and the stages' refusal to train on them."""

import json

import numpy as np
import pytest
from records import FLIP, assistant, read_lines, task, trace, user, write_lines


def overlaps(arc, tasks, *options):
    (report,) = arc.json("puzzles", "check", tasks, *options)
    return {(found["id"], found["other"]) for found in report["overlaps"]}


def disguised(original, seed):
    """A copy of the task that is rotated or mirrored, recoloured, and has its pairs reversed."""
    random = np.random.default_rng(seed)
    colours = random.permutation(10)

    def grid(rows):
        return colours[np.rot90(np.fliplr(rows) if seed & 4 else rows, seed)].tolist()

    return {
        split: [{side: grid(rows) for side, rows in pair.items()} for pair in original[split][::-1]]
        for split in ("train", "test")
    }


def test_arc_agi_2_trains_on_most_of_arc_agi_1s_evaluation(arc, shared):
    evaluation_1 = shared / "arc-agi-1/evaluation"
    training_2 = shared / "arc-agi-2/training"
    evaluation_ids = {path.stem for path in evaluation_1.iterdir()}
    training_ids = {path.stem for path in training_2.iterdir()}
    common_ids = evaluation_ids & training_ids

    assert len(common_ids) == 376
    assert "ac0c5833" in common_ids

    found = overlaps(arc, evaluation_1, "--against", training_2)
    assert found >= {(task_id, task_id) for task_id in common_ids}

    found = overlaps(arc, "arc-agi-1/evaluation", "--against", "arc-agi-1/training")
    assert ("070dd51e", "40853293") in found
    assert overlaps(arc, "arc-agi-2/evaluation", "--against", "arc-agi-2/training") == set()


def test_every_real_task_is_found_in_disguise(arc, shared):
    paths = sorted((shared / "arc-agi-1/training").iterdir())
    copies = [
        {"id": f"copy-{path.stem}", **disguised(json.loads(path.read_text()), n)}
        for n, path in enumerate(paths)
    ]
    copies_path = write_lines(arc.folder / "copies.jsonl", copies)

    found = overlaps(arc, copies_path, "--against", "arc-agi-1/training")

    assert found == {(f"copy-{path.stem}", path.stem) for path in paths}


def random_task(seed, side=6):
    grids = np.random.default_rng(seed).integers(4, size=(3, side, side))
    pairs = [(grid.tolist(), np.fliplr(grid).tolist()) for grid in grids]
    return task(pairs[:2], pairs[2:])


@pytest.mark.parametrize(("side", "expected"), [(2, set()), (3, set()), (5, {("b", "a")})])
def test_one_shared_pair_is_an_overlap_unless_it_is_small(arc, side, expected):
    first = random_task(1, side)
    second = random_task(2, side)
    second["train"][1] = first["test"][0]
    records = [{"id": "a", **first}, {"id": "b", **disguised(second, 5)}]

    assert overlaps(arc, write_lines(arc.folder / "tasks.jsonl", records)) == expected


def test_puzzles_of_the_same_families_from_another_seed_are_no_overlap(arc):
    for seed in (1, 2):
        arc("puzzles", "generate", "--seed", seed, "--count", 300, "--out", f"{seed}.jsonl")
    assert overlaps(arc, "1.jsonl", "--against", "2.jsonl") == set()


@pytest.fixture
def leaky(arc, tiny):
    """Of two training tasks, one is the evaluation task in disguise."""
    leak = random_task(1)
    clean = random_task(2)
    write_lines(arc.folder / "train.jsonl", [{"id": "leak", **leak}, {"id": "clean", **clean}])
    write_lines(arc.folder / "eval.jsonl", [{"id": "held", **disguised(leak, 3)}])
    (arc.folder / "run.toml").write_text(f"""
        model.name = "{tiny}"
        harness.prompt = "brief"
        episode = {{ max_tokens = 1000, answer_tokens = 100 }}
        distill.tasks = "train.jsonl"
        sft.steps = 1
        rl = {{ tasks = "train.jsonl", steps = 1, groups = 1, group_size = 2, refills = 0 }}
        eval = {{ tasks = "eval.jsonl", samples = 1 }}
    """)
    return arc


def test_each_stage_refuses_an_overlap_until_it_is_excluded_or_allowed(leaky):
    allow = ["--set", "eval.overlaps=allow"]
    exclude = ["--set", "eval.overlaps=exclude"]
    run = leaky.folder / "runs/default"

    def ids(name, key="id"):
        return [line[key] for line in read_lines(run / name)]

    assert "leak as held" in leaky.refusal("distill", "run.toml")

    leaky("distill", "run.toml", *exclude)
    assert ids("traces.jsonl", "task_id") == ["clean"]
    assert "warning: 1 tasks" in leaky("distill", "run.toml", *allow).stderr
    assert ids("traces.jsonl", "task_id") == ["clean", "leak"]

    assert "leak as held" in leaky.refusal("sft", "run.toml")
    assert "1 dropped (evaluation task)" in leaky("sft", "run.toml", *exclude).stderr
    assert ids("sft/tasks.jsonl") == ["clean"]
    assert "leak as held" in leaky.refusal("rl", "run.toml")
    assert "nothing to reinforce" in leaky("rl", "run.toml", *exclude, status=1).stderr
    assert ids("rl/episodes/step-000001.jsonl", "task_id") == ["clean", "clean"]

    evaluate = ["eval", "run.toml", "--checkpoint", "sft", "--set", "eval.tasks=train.jsonl"]
    assert "sft was trained on 1 of the tasks" in leaky.refusal(*evaluate)
    assert "1 tasks overlap the checkpoint's training tasks" in leaky(*evaluate, *allow).stderr


def test_foreign_traces_are_checked_by_their_task_or_reported_as_unchecked(leaky):
    def sft_log(*metadata, tasks="eval.jsonl", status=0):
        traces = [trace(user("Q"), assistant(FLIP), **each) for each in metadata]
        write_lines(leaky.folder / "t.jsonl", traces)
        options = ["--set", "sft.data=t.jsonl", "--set", f"eval.tasks={tasks}"]
        return leaky("sft", "run.toml", *options, status=status).stderr

    assert "such as held" in sft_log({"task_id": "held"}, status=2)

    real = sft_log({"task_id": "40853293"}, tasks="arc-agi-1/evaluation", status=2)
    assert "40853293 as 070dd51e" in real
    assert "2 traces were c" in sft_log({}, {"task_id": "who"}, {"task_id": "clean"})
