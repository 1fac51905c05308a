"""`puzzles generate` against numpy, and `grade`."""

import json

import numpy as np
from records import FLIP, flip_task, read_lines

RULES = {
    "flip-lr": np.fliplr,
    "flip-ud": np.flipud,
    "rotate-left": np.rot90,
    "rotate-half": lambda g: np.rot90(g, 2),
    "rotate-right": lambda g: np.rot90(g, 3),
    "transpose": np.transpose,
    "upscale": lambda g: np.kron(g, np.ones((2, 2))),
}


def generate(arc, *options):
    arc("puzzles", "generate", "--out", "tasks.jsonl", *options)
    return read_lines(arc.folder / "tasks.jsonl")


def holds(rule, pairs):
    return all(np.array_equal(rule(np.array(pair["input"])), pair["output"]) for pair in pairs)


def test_generated_pairs_follow_their_rule_and_the_examples_are_unambiguous(arc):
    for task in generate(arc, "--family", ",".join(RULES), "--count", 140, "--max-side", 3):
        family = task["id"].rsplit("-", 2)[0]
        assert holds(RULES[family], task["train"] + task["test"])

        fitting_rules = [rule for rule in RULES.values() if holds(rule, task["train"])]
        assert all(holds(rule, task["test"]) for rule in fitting_rules)


def test_the_seed_decides_the_puzzles(arc):
    first, again, other = (generate(arc, "--seed", seed) for seed in (1, 1, 2))
    assert first == again
    assert not {str(task["train"]) for task in first} & {str(task["train"]) for task in other}

    refusal = arc.refusal("puzzles", "generate", "--family", "fliplr", "--out", "x.jsonl")
    assert "`flip-lr`" in refusal


def test_grade_takes_a_program_or_an_answer_and_succeeds_for_a_wrong_one(arc):
    (arc.folder / "task.json").write_text(json.dumps(flip_task()))

    def grade(name, text):
        (arc.folder / name).write_text(text)
        (result,) = arc.json("grade", name, "--task", "task.json")
        return result["reward"], result["train_fit"], result["error"]

    assert grade("answer.md", f"It flips:\n{FLIP}") == (1.0, True, None)
    assert grade("p.py", "def transform(g): return [[2, 1]]") == (0.0, True, None)
    assert grade("p.py", "def transform(g): 1 / 0")[2].endswith("division by zero")
    assert "holds 120 tasks" in arc.refusal("grade", "p.py", "--task", "arc-agi-2/evaluation")
