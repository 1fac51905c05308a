"""The built-in puzzle families and the search teacher.

The families are written in Rust and the teacher's operations in numpy, so a puzzle that the
expected operations solve confirms both.
"""

import json
import re

import pytest
from conftest import options
from records import flip_task, read_lines

# The operations that solve each family of grades 2 and 3.
CHAINS = {
    **{f"fall-{side}": f"fall_{side}" for side in ("down", "left", "up", "right")},
    "complete-mirror": "complete_lr",
    "crop": "crop",
    "denoise": "denoise",
    "outline": "outline",
    "hollow": "hollow",
    "fill-enclosed": "fill_enclosed",
    "join-dots": "join_rows",
    "count-cells": "count_cells",
    "commonest-colour": "fill_commonest",
    "self-tile": "self_tile",
    "largest-object": "largest",
    "smallest-object": "smallest",
    "mark-largest": "mark_largest",
    "count-objects": "count_objects",
    "drop-objects": "drop_objects",
    "repair-symmetry": "complete_both",
    "crop-mirror": "crop mirror_right",
    "crop-upscale": "crop double",
    "crop-self-tile": "crop self_tile",
}


@pytest.fixture
def arc(arc, tiny):
    config = f'model = {{ name = "{tiny}", yarn.factor = 4 }}\ndistill.tasks = "tasks.jsonl"\n'
    (arc.folder / "run.toml").write_text(
        config + 'eval.overlaps = "allow"\nharness.prompt = "brief"'
    )
    return arc


def generate(arc, *flags):
    arc("puzzles", "generate", "--out", "tasks.jsonl", *flags)
    return read_lines(arc.folder / "tasks.jsonl")


def family(record):
    return record.get("id", record.get("task_id")).rsplit("-", 2)[0]


def tool_results(trace):
    return [message["content"] for message in trace["messages"] if message["role"] == "tool"]


def chain(trace):
    """The operations that the teacher found, which open its last tool result."""
    return tool_results(trace)[-1].partition(" {")[0]


def test_the_search_teacher_solves_grade_1_and_keeps_its_wrong_turns(arc):
    generate(arc, "--grade=1", "--count=14", "--max-side=4")

    assert "14 new search-made traces" in arc("distill", "run.toml").stderr

    generate(arc, "--grade=1", "--count=28", "--max-side=4")
    assert "14 new search-made traces and 14 earlier" in arc("distill", "run.toml").stderr

    traces = {t["task_id"]: t for t in read_lines(arc.folder / "runs/default/traces.jsonl")}
    assert {(t["teacher"], t["reward"]) for t in traces.values()} == {("search", 1.0)}
    assert len(traces) == 28
    assert tool_results(traces["rotate-half-0-3"]) == ["{1.0}", "False", "False", "True"]


def test_the_search_teacher_solves_grades_2_and_3_with_the_expected_operations(arc):
    assert {family(task) for task in generate(arc, "--grade=2,3", "--count=46")} == set(CHAINS)

    arc("distill", "run.toml")
    traces = read_lines(arc.folder / "runs/default/traces.jsonl")
    assert {(family(trace), chain(trace)) for trace in traces} >= set(CHAINS.items())


def test_the_search_teacher_does_not_see_the_test_output(arc):
    task = flip_task()
    task["test"][0]["output"] = task["test"][0]["input"]
    (arc.folder / "tasks.jsonl").write_text(json.dumps(task))

    assert "1 episodes wrong" in arc("distill", "run.toml", status=1).stderr
    assert read_lines(arc.folder / "runs/default/traces.jsonl") == []


@pytest.mark.parametrize("side", [2, 3, 4, 5, 6, 7, 15])
def test_generated_inputs_keep_to_max_side_and_all_families_fit_from_7(arc, side):
    tasks = generate(arc, "--count=370", f"--max-side={side}")
    inputs = [pair["input"] for task in tasks for pair in task["train"] + task["test"]]

    assert max(max(len(grid), len(grid[0])) for grid in inputs) == side

    has_every_family = len({family(task) for task in tasks}) == 14 + len(CHAINS)
    assert has_every_family == (side >= 7)


def test_a_config_generates_the_puzzles_that_the_command_does(arc):
    stored = generate(arc, "--family=crop,flip-lr", "--count=4", "--seed=5", "--max-side=6")
    table = 'families = ["crop", "flip-lr"], count = 4, seed = 5, max_side = 6'
    both = f'--set=eval.tasks=["tasks.jsonl", {{ generate = {{ {table} }} }}]'

    (result,) = arc.json("eval", "run.toml", "--checkpoint=teacher", both, "--set=eval.samples=1")

    assert len({each["fingerprint"] for each in result["sets"]}) == 1
    assert result["solved"] == 2 * len(stored)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('generate = { families = ["hollow"], max_side = 4 }', "`hollow` .* needs sides of 7"),
        ("generate = { grades = [3], max_side = 3 }", "no family of that grade"),
        ("generate = { grades = [4] }", "`grade` of 4"),
        ("generate = { count = 0 }", "`count` of 0"),
        ("generate = { sead = 1 }", "unknown field `sead`"),
        ('generate = {}, source = "a"', "either `source` or `generate`"),
    ],
)
def test_puzzles_that_cannot_be_generated_are_refused(arc, table, expected):
    refusal = arc.refusal("plan", "run.toml", f"--set=rl.tasks={{ {table} }}")
    assert re.search(f"rl.tasks.*{expected}", refusal)


def test_out_of_calls_the_search_teacher_guesses_among_the_remaining_rules(arc):
    generate(arc, "--family=mirror-up", "--count=30", "--max-side=5")

    arc("distill", "run.toml", *options(episode={"max_calls": 2}))

    folder = arc.folder / "runs/default"
    episodes = read_lines(folder / "traces.jsonl") + read_lines(folder / "distill/misses.jsonl")
    assert {each["messages"][-1]["reasoning_content"] for each in episodes} == {
        f"No. Guess its mirror image {place} it." for place in ("beside", "below", "above")
    }
