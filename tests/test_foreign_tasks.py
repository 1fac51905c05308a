"""Tasks and submissions in the layouts of other projects."""

import json
import os

from records import task, write_lines

PAIRS = [([[1, 2]], [[2, 1]]), ([[3], [4]], [[3], [4]]), ([[5, 6, 7]], [[7, 6, 5]])]
TASK = task(PAIRS[:2], PAIRS[2:])


def checked(arc, path, value):
    """Writes `value` as JSON, and returns the report of `puzzles check` on that file."""
    path = arc.folder / path
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))
    return arc.json("puzzles", "check", path)[0]


def test_a_flat_row_and_a_list_of_pairs_load_as_the_same_task(arc):
    clean = checked(arc, "a/t.json", TASK)
    row = {"train": TASK["train"], "test_input": PAIRS[2][0], "expected_output": PAIRS[2][1]}

    assert checked(arc, "b/t.jsonl", row) == clean
    assert checked(arc, "c/t.json", TASK["train"] + TASK["test"]) == clean


def test_a_side_may_have_100_cells(arc):
    wide = [[1] * 100]
    assert checked(arc, "t.json", task([(wide, wide)], [(wide, wide)]))["tasks"] == 1


def test_a_file_of_attempts_for_each_task_is_scored(arc):
    write_lines(arc.folder / "tasks.jsonl", [{"id": "t", **task(PAIRS[:1], PAIRS[1:])}])
    (arc.folder / "run").mkdir()
    (arc.folder / "run/results.json").write_text('{"score": 1}')

    def score(path, pair_indices):
        attempts = [
            {"answer": PAIRS[1 + n][1], "metadata": {"pair_index": n}} for n in pair_indices
        ]
        entries = [{"attempt_1": None, "attempt_2": attempt} for attempt in attempts]
        (arc.folder / "run/t.json").write_text(json.dumps(entries))
        return arc.json("score", path, "--tasks=tasks.jsonl")[0]["score"]

    assert score("run", [0, 1]) == 1
    assert score("run/t.json", [1, 0]) == 1
    assert score("run", [1]) == 0.5


def test_a_submission_may_exceed_the_limit_on_the_values_of_a_record(arc):
    write_lines(arc.folder / "tasks.jsonl", [{"id": "t", **TASK}])
    large = {"attempt_1": [[0] * 30] * 30, "attempt_2": [[1] * 30] * 30}
    submission = {str(n): [large] for n in range(2400)} | {"t": [{"attempt_1": PAIRS[2][1]}]}
    write_lines(arc.folder / "submission.json", [submission])

    (result,) = arc.json("score", "submission.json", "--tasks=tasks.jsonl")

    assert result["score"] == 1
    assert len(result["unknown"]) == 2400


def test_tasks_that_all_share_a_pair_list_ten_overlaps_each(arc):
    grid = [[(row * column + row) % 7 for column in range(8)] for row in range(8)]
    tasks = [{"id": str(n), **task([(grid, grid)], [([[n % 10]], [[1]])])} for n in range(2000)]
    path = write_lines(arc.folder / "tasks.jsonl", tasks)

    (found,) = arc.json("puzzles", "check", path, "--against", path)

    assert len(found["overlaps"]) == 10 * 2000


def test_a_named_pipe_in_a_folder_is_skipped(arc):
    (arc.folder / "tasks").mkdir()
    os.mkfifo(arc.folder / "tasks/pipe.json")
    (arc.folder / "tasks/t.json").write_text(json.dumps(TASK))

    assert arc.json("puzzles", "check", "tasks")[0]["tasks"] == 1
