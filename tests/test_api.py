"""The Python API, and the example that uses it with TRL."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import arc_train
import numpy as np
import pyarrow.parquet
import pytest
from coin_flip import PROMPT
from conftest import options
from records import (
    FLIP,
    KEEP,
    assistant,
    call,
    flip_task,
    read_lines,
    task,
    tool,
    trace,
    user,
    write_lines,
)

EXAMPLE = Path(__file__).parents[1] / "examples/trl_training.py"


@pytest.fixture(scope="module")
def sandbox():
    return arc_train.Sandbox(timeout_seconds=1)


def test_loaded_tasks_match_the_official_files(shared):
    tasks = arc_train.load_tasks("arc-agi-2/evaluation")
    (official,) = (shared / "arc-agi-2").rglob(f"evaluation/{tasks[7]['id']}.json")

    assert len(tasks) == 120
    assert tasks[7] == {"id": official.stem, **json.loads(official.read_text())}


def test_a_mask_has_the_official_ids_and_covers_just_the_assistants_turns(qwen3, qwen3_tokenizer):
    messages = [user("Q"), assistant("", "Look.", [call("6*7")]), tool("42"), assistant("A", "So.")]
    masked = arc_train.Masker(qwen3).mask(trace(*messages))

    assert masked["input_ids"] == qwen3_tokenizer.apply_chat_template(messages)["input_ids"]

    targets = np.array(masked["input_ids"])[np.array(masked["trained"]) == 1]
    assert qwen3_tokenizer.decode(targets) == (
        '<think>\nLook.\n</think>\n\n<tool_call>\n{"name": "python", "arguments": {"code": "6*7"}}'
        "\n</tool_call><|im_end|><think>\nSo.\n</think>\n\nA<|im_end|>"
    )


def test_a_trace_that_is_left_out_is_named_in_a_warning(tmp_path):
    path = write_lines(tmp_path / "t.jsonl", [trace(user("Q"), assistant("A")), trace(user("Q"))])
    with pytest.warns(UserWarning, match=r"t\.jsonl:2: no assistant turn"):
        (kept,) = arc_train.load_traces(path)

    assert [message["content"] for message in kept["messages"]] == ["Q", "A"]


def test_a_session_keeps_its_variables_and_has_the_grids_but_no_answers(sandbox):
    with sandbox.session(flip_task()) as session:
        assert session.run("x = train0_out")["error"] is None
        assert session.run("x, puzzle['test']")["printed"].strip() == (
            "([[2, 1]], [{'input': [[1, 2, 0]]}])"
        )
        assert "TimeoutError" in session.run("while True: pass")["error"]
        assert "PermissionError" in session.run("import socket; socket.socket()")["error"]
    with pytest.raises(arc_train.BadInput, match="closed"):
        session.run("1")


def test_a_session_works_after_the_last_reference_to_its_sandbox_is_gone():
    assert arc_train.Sandbox().session().run("6 * 7")["printed"].strip() == "42"


def test_answers_are_graded_from_many_threads(sandbox):
    with ThreadPoolExecutor(4) as pool:
        grades = pool.map(sandbox.grade, [FLIP, KEEP, "No idea."] * 4, [flip_task()] * 12)

    assert [grade["reward"] for grade in grades] == [1, 0, 0] * 4

    grade = sandbox.grade_program("transform = lambda g: [[2, 1]]", flip_task())
    assert grade == {"reward": 0, "train_fit": True, "error": None, "predictions": [[[2, 1]]]}


def test_the_masker_refuses_a_field_that_may_be_a_loss_mask(tiny):
    record = {"messages": [user("Hello."), assistant("Hi.")]}
    masker = arc_train.Masker(tiny)
    assert any(masker.mask(record)["trained"])

    with pytest.raises(arc_train.BadInput, match="`loss_mask_v2` may decide what is trained"):
        masker.mask(record | {"loss_mask_v2": [0, 0]})


def test_the_score_is_the_mean_over_tasks_of_the_share_of_correct_outputs():
    two_tests = task([([[1]], [[1]])], [([[2]], [[2]]), ([[3]], [[3]])])
    tasks = [{"id": "a", **two_tests}, {"id": "b", **two_tests}]
    attempts = [{"attempt_1": [[0]], "attempt_2": np.array([[2]])}, {"attempt_1": [[77]]}]

    score = arc_train.score({"a": attempts}, tasks)

    assert score["score"] == 0.25
    assert score["missing"] == ["b"]
    assert len(score["flaws"]) == 1


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda _: arc_train.load_tasks("gone.json"), "no such file"),
        (lambda _: arc_train.prompt(flip_task(), grid_format="json"), "grid_format: unknown"),
        (lambda _: arc_train.prompt({"train": {1}}), "a set cannot be written as JSON"),
        (lambda _: arc_train.score({}, []), "no tasks"),
        (lambda _: arc_train.Sandbox(timeout_seconds=-1), "`sandbox.timeout_seconds` cannot be"),
        (lambda box: box.grade(FLIP, task([([[1]], [[1]])], [([[1]], None)])), "no test outputs"),
        (lambda box: box.session(task([([[1], []], [[1]])], [([[1]], [[1]])])), "ragged"),
    ],
)
def test_bad_input_is_a_value_error_with_a_hint(sandbox, use, expected):
    with pytest.raises(ValueError, match=f"(?s){expected}.*\nhint: "):
        use(sandbox)


def test_the_trl_example_matches_our_sft_loss_and_rewards_only_correct_programs(arc, tiny):
    prompt = user(PROMPT.format(1, 2))
    traces = [trace(prompt, assistant(answer)) for answer in (FLIP, KEEP)]
    traces.append(trace(user("Q"), assistant("", "T", [call("1")]), tool("1" * 50), assistant("A")))
    write_lines(arc.folder / "traces.jsonl", traces)
    write_lines(arc.folder / "tasks.jsonl", [flip_task()])
    flags = ["--sft-steps=80", "--grpo-steps=2", "--learning-rate=5e-3", "--max-completion=40"]
    command = [sys.executable, EXAMPLE, tiny, "traces.jsonl", "tasks.jsonl", "--prompt=brief"]

    done = subprocess.run([*command, *flags], cwd=arc.folder, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr

    # TRL's first SFT loss equals the loss of our own first step.
    (arc.folder / "run.toml").write_text(f'model = {{ name = "{tiny}", dtype = "fp32" }}')
    arc("sft", "run.toml", *options(sft={"data": "traces.jsonl", "steps": 1}))
    (ours,) = read_lines(arc.folder / "runs/default/sft/metrics.jsonl")
    state = json.loads((arc.folder / "runs/trl/sft/checkpoint-80/trainer_state.json").read_text())
    assert state["log_history"][0]["loss"] == pytest.approx(ours["loss"], rel=1e-4)

    # In GRPO, exactly the completions with the right program are rewarded.
    rows = pyarrow.parquet.read_table(arc.folder / "runs/trl/grpo/completions").to_pylist()
    assert {row["exact_match"] for row in rows} == {0, 1}
    assert all(row["exact_match"] == (FLIP in row["completion"][0]["content"]) for row in rows)
