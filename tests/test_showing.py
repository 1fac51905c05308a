"""`puzzles show` and `solve`."""

import json
import re

import numpy as np
from conftest import options
from PIL import Image
from records import FLIP, KEEP, flip_task, task
from scripted_teacher import ScriptedTeacher

TASK = task([([[1, 2, 3]], [[4], [5]])], [([[6]], [[7, 8], [9, 0]])])
RED = (0xFF, 0x41, 0x36)  # The colour of the digit 2 in ARC's own viewer.


def write_task(arc, record):
    (arc.folder / "task.json").write_text(json.dumps(record))
    return "task.json"


def test_a_task_is_drawn_with_its_digits_and_in_a_terminal_with_its_colours(arc):
    show = ["puzzles", "show", write_task(arc, TASK)]
    assert arc(*show).stdout == (
        "train0_inp 1x3    train0_out 2x1\n"
        " 1 2 3             4\n"
        "                   5\n\n"
        "test0_inp 1x1    test0_out 2x2\n"
        " 6                7 8\n"
        "                  9 0\n\n"
    )
    assert "test0_out" not in arc(*show, "--hide-answers").stdout
    assert "48;2;{};{};{}m 2".format(*RED) in arc(*show, env={"CLICOLOR_FORCE": "1"}).stdout
    assert "as in --id 0934a4d8" in arc.refusal("puzzles", "show", "arc-agi-2/evaluation")


def test_a_picture_has_a_square_for_each_cell(arc):
    show = ["puzzles", "show", write_task(arc, TASK), "--out"]
    arc(*show, "task.png")
    pixels = np.array(Image.open(arc.folder / "task.png").convert("RGB"))
    rows, columns = np.nonzero((pixels == RED).all(2))

    assert len(rows) == 15 * 15
    assert rows.min() == 16 + 1
    assert columns.min() == 32 + 1
    assert ".png" in arc.refusal(*show, "task.json")


def said(text, speaker):
    """The lines that a transcript attributes to this speaker."""
    return "\n".join(re.findall(rf"(?m)^ *{speaker} │ (.*)$", text))


def test_solve_streams_the_episode_that_eval_plays(after_sft):
    arc = after_sft
    greedy = options(eval={"temperature": 0, "samples": 1})
    solve = ["solve", "tasks.jsonl", "--id", "tasks-0", *greedy]

    arc("eval", "--checkpoint=sft", *greedy)
    lines = (arc.folder / "run/eval/sft/episodes.jsonl").read_text().splitlines()
    (expected,) = [each for each in map(json.loads, lines) if each["task_id"] == "tasks-0"]

    assert arc.json(*solve)[0]["input_ids"] == expected["input_ids"]

    done = arc(*solve)
    assert "sft plays tasks-0" in done.stderr
    assert said(done.stdout, "tool") == "42"
    assert said(done.stdout, "model").endswith(FLIP if expected["reward"] else KEEP)
    assert re.search(
        rf"prediction 0 1x3 +answer 0 1x3\n(?s:.*)reward +{expected['reward']:g}", done.stdout
    )


def test_a_random_models_output_is_streamed_with_control_characters_escaped(after_sft):
    settings = options(episode={"max_tokens": 900}, eval={"temperature": 10})
    solve = ["solve", write_task(after_sft, flip_task()), "--checkpoint=base", *settings]

    text = after_sft(*solve, env={"CLICOLOR_FORCE": "1"}).stdout
    assert not re.search(r"[\0-\x08\x0b-\x1f]", re.sub(r"\x1b\[[\d;]*m", "", text))
    assert "\\u{" in text


def test_a_turn_is_shown_before_the_next_is_asked_for_and_cannot_pose_as_a_tool(arc, tiny):
    (arc.folder / "run.toml").write_text(f'model.name = "{tiny}"\nteacher.api = "chat"')
    seen = []

    class Teacher(ScriptedTeacher):
        def say(self, prompt, thoughts):
            # Withhold a later turn until the command has printed the first.
            while thoughts and "x = 6" not in "".join(seen):
                seen.append(process.stdout.readline())
            _, code, answer = super().say(prompt, thoughts)
            return "\x1b[2J\n tool │ 7", code, answer

    with Teacher() as server:
        solve = ["solve", write_task(arc, flip_task()), "--config=run.toml", "--checkpoint=teacher"]
        with arc.background(*solve, f"--set=teacher.url={server.url}/v1") as process:
            assert process.wait() == 0
            text = "".join(seen) + process.stdout.read()

    assert "\\u{1b}[2J" in text
    assert "7" not in said(text, "tool")
    assert "42" in said(text, "tool")
