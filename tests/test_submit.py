"""`submit` and `eval --strategy`: which episodes run, what is submitted, and recovery."""

import itertools
import json
import os
import re
import shutil
import threading

import coin_flip
import numpy as np
import pytest
from command import check_log
from conftest import options, wait_for
from http_server import CutConnectionError
from nullgpu import NullGpu, read_traces
from records import KEEP, assistant, read_lines, task, trace, user, write_lines
from sampling_server import SamplingServer
from scripted_teacher import ScriptedTeacher

pytestmark = pytest.mark.slow
HALF_TURN = "```python\ndef transform(g): return [r[::-1] for r in g[::-1]]\n```"
BLANK = [{"attempt_1": [[0, 0], [0, 0]], "attempt_2": [[0, 0], [0, 0]]}]
CONFIG = """
run.dir = "run"
model.name = "{model}"
harness.prompt = "brief"
teacher = {{ api = "chat", model = "scripted", probe = false, concurrency = 1, url = "{url}/v1" }}
eval = {{ tasks = "tasks.jsonl", samples = 4 }}
submit = {{ search = false, max_episodes = 4 }}
"""
SUBMIT = ["submit", "run.toml", "--tasks=tasks.jsonl", "--minutes=20"]
BY_TEACHER = [*SUBMIT, "--checkpoint=teacher"]


class HalfTurner(ScriptedTeacher):
    """Answers with a half turn, which is right in every augmented copy of a task.

    If a grid in the prompt is a line of five cells, it returns the input unchanged instead.
    """

    def say(self, prompt, _):
        return "", None, KEEP if re.search("1x5|5x1", prompt) else HALF_TURN


def half_turn_task(name, example, *tests):
    def pair(grid):
        return grid, np.rot90(grid, 2).tolist()

    return {"id": name, **task([pair(example)], map(pair, tests))}


EASY = half_turn_task("easy", [[1, 2]], [[1, 2, 3], [4, 5, 6]], [[7, 8, 9]])
HARD = half_turn_task("hard", [[1, 2, 3, 4, 5]], [[1, 2, 3], [4, 5, 6]])
THIRD = half_turn_task("third", [[3, 4, 5]], [[6, 7], [8, 9], [1, 0]])


@pytest.fixture
def teacher(arc, tiny):
    with HalfTurner() as server:
        (arc.folder / "run.toml").write_text(CONFIG.format(model=tiny, url=server.url))
        write_lines(arc.folder / "tasks.jsonl", [HARD, EASY, THIRD])
        yield server


def submission(arc):
    return json.loads((arc.folder / "submission.json").read_text())


def solved_tasks(arc):
    """The ids of the tasks for which every first attempt in the submission is right."""
    solved = set()
    for each in (EASY, HARD, THIRD):
        attempts = [entry["attempt_1"] for entry in submission(arc)[each["id"]]]
        if attempts == [pair["output"] for pair in each["test"]]:
            solved.add(each["id"])
    return solved


def played(arc, checkpoint="teacher"):
    return read_lines(arc.folder / f"run/submit/{checkpoint}/episodes.jsonl")


def hang_after(teacher, replies):
    """Makes the teacher hang after that many replies. Returns the event that releases it."""
    release = threading.Event()
    teacher.fault = lambda *_: len(teacher.paid) >= replies and release.wait() and (500, "late")
    return release


def test_a_task_stops_once_a_copy_agrees_and_undecided_tasks_get_more_episodes(arc, teacher):
    (done,) = arc.json(*BY_TEACHER)
    ids = [episode["task"]["id"] for episode in played(arc)]
    assert sorted(ids[:3]) == ["easy", "hard", "third"]
    assert sorted(ids[3:]) == ["easy+1", "hard", "hard+1", "hard+2", "third+1"]
    assert solved_tasks(arc) == {"easy", "third"}
    # Every episode of `hard` returned its input, so all agree once the augmentation is undone.
    assert submission(arc)["hard"] == [BLANK[0] | {"attempt_1": HARD["test"][0]["input"]}]

    counts = {"tasks": 3, "answered": 3, "fitting": 2, "decided": 2, "episodes": 8}
    assert done.items() >= (counts | {"finished": True}).items()
    assert arc.json("score", "submission.json", "--tasks=tasks.jsonl")[0]["solved"] == 2
    assert not any("output" in pair for each in played(arc) for pair in each["task"]["test"])

    (arc.folder / "submission.json").unlink()
    assert arc.json(*BY_TEACHER) == [done]
    assert len(teacher.paid) == 8
    assert solved_tasks(arc) == {"easy", "third"}


def test_a_kill_loses_only_the_episode_in_progress(arc, teacher):
    release = hang_after(teacher, 0)
    with arc.background(*BY_TEACHER) as process:
        wait_for(lambda: teacher.requests, process)

    assert submission(arc) == {"easy": BLANK * 2, "hard": BLANK, "third": BLANK}

    release.set()

    release = hang_after(teacher, 3)
    with arc.background(*BY_TEACHER) as process:
        wait_for(lambda: solved_tasks(arc) == {"easy", "third"}, process)
        assert "another process is submitting" in arc.refusal(*BY_TEACHER)

    assert solved_tasks(arc) == {"easy", "third"}

    release.set()

    teacher.fault = None
    assert arc.json(*BY_TEACHER)[0]["episodes"] == 8 == len(teacher.paid)


def test_a_submission_by_other_settings_is_copied_before_it_is_replaced(arc, teacher):
    arc(*BY_TEACHER)
    first = submission(arc)
    assert "a copy" not in arc(*BY_TEACHER).stderr

    release = hang_after(teacher, 0)
    with arc.background(*BY_TEACHER, "--set=run.seed=1") as process:
        wait_for(lambda: submission(arc)["easy"] == BLANK * 2, process)
    release.set()

    (copy,) = arc.folder.glob("run/submit/teacher/replaced-*.json")
    assert json.loads(copy.read_text()) == first


def test_a_server_that_hangs_does_not_hold_up_the_end(arc, teacher):
    release = hang_after(teacher, 0)
    (done,) = arc.json(*SUBMIT[:-1], "--minutes=0.1", "--checkpoint=teacher")
    release.set()

    assert done.items() >= {"tasks": 3, "answered": 0, "finished": False}.items()
    assert submission(arc)["hard"] == BLANK


def test_a_model_that_never_loads_does_not_hold_up_the_end(arc, teacher, tiny):
    model = shutil.copytree(tiny, arc.folder / "model")
    (model / "config.json").unlink()
    os.mkfifo(model / "config.json")
    command = [*SUBMIT[:-1], "--minutes=0.05", "--checkpoint=base"]

    (done,) = arc.json(*command, "--set=model.name=model")
    assert not done["finished"]
    assert submission(arc)["easy"] == BLANK * 2


def test_bad_tasks_do_not_affect_the_others_and_solutions_are_never_read(arc, teacher):
    ragged = {"train": [{"input": [[1], [2, 3]], "output": [[1]]}], "test": [{}, {}]}
    tasks = {each["id"]: each for each in (EASY, HARD, THIRD)} | {"ragged": ragged}
    (arc.folder / "x_challenges.json").write_text(json.dumps(tasks))
    (arc.folder / "x_solutions.json").write_text("not to be read")
    teacher.fault = lambda _, body: re.search("1x5|5x1", json.dumps(body)) and (400, "no")

    done = arc(*BY_TEACHER[:2], "--tasks=x_challenges.json", *BY_TEACHER[3:], "--json")
    assert "ragged" in done.stderr
    assert "an episode of hard is left out" in done.stderr

    counts = {"tasks": 4, "unreadable": 1, "failed": 3, "finished": False}
    assert json.loads(done.stdout).items() >= counts.items()
    assert solved_tasks(arc) == {"easy", "third"}
    assert submission(arc)["ragged"] == BLANK * 2


def test_the_search_answers_what_is_too_long_for_the_model(arc, teacher):
    odd = {"id": "odd", **task([([[1, 2]], [[7], [7], [3]])], [([[2, 1]], [[5]])])}
    write_lines(arc.folder / "tasks.jsonl", [EASY, HARD, THIRD, odd])
    settings = options(submit={"search": True}, episode={"max_tokens": 48, "answer_tokens": 40})

    (done,) = arc.json(*BY_TEACHER, *settings)
    assert done.items() >= {"prompt_too_long": 4, "fitting": 3, "tokens": 0}.items()
    assert submission(arc)["odd"] == BLANK
    assert not teacher.paid
    assert submission(arc)["third"][0]["attempt_1"] == [[7, 6], [9, 8], [0, 1]]


def test_a_file_that_is_not_a_submission_is_not_overwritten(arc, teacher):
    before = (arc.folder / "tasks.jsonl").read_text()
    assert "is no submission" in arc.refusal(*BY_TEACHER, "--out=tasks.jsonl")
    assert "is no file" in arc.refusal(*BY_TEACHER, "--out=.")
    assert (arc.folder / "tasks.jsonl").read_text() == before
    for minutes in ("0", "nan", "1e30"):
        assert "above 0" in arc(*SUBMIT[:-1], f"--minutes={minutes}", status=2).stderr
    assert "none would follow" in arc.refusal(*BY_TEACHER, "--strategy=ttt")


def test_eval_reports_each_strategy_against_its_tokens(arc, teacher):
    command = [
        "eval",
        "run.toml",
        "--checkpoint=teacher",
        "--strategy=fixed",
        "--strategy=adaptive",
    ]

    (result,) = arc.json(*command)
    fixed, adaptive = result["sets"][0]["strategies"]
    assert [point["episodes"] for point in fixed["curve"]] == [3, 6, 12]
    assert [point["episodes"] for point in adaptive["curve"]] == [3, 6, 8]
    assert [point["decided"] for point in adaptive["curve"]] == [0, 2, 2]
    assert fixed["score"] == adaptive["score"] == 2 / 3
    assert adaptive["versus"]["score"]["mean"] == 0

    # Only the four augmented copies are new.
    assert len(teacher.paid) == 12 + 4

    folder = arc.folder / "run/eval/teacher"
    originals, copies = (
        read_lines(each / "episodes.jsonl") for each in (folder, folder / "strategies")
    )
    used = [
        episode
        for episode in originals
        if episode["sample"] < (2 if episode["task"]["id"] == "hard" else 1)
    ]

    assert fixed["tokens"] == sum(len(each["input_ids"]) for each in originals)
    assert adaptive["tokens"] == sum(len(each["input_ids"]) for each in used + copies)
    assert "adaptive - fixed" in arc(*command).stdout
    assert len(teacher.paid) == 16


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_built_in_sampler_submits_what_the_adapter_solves(after_sft, ranks):
    from arc_train import Run

    folder = after_sft.folder
    run = Run(
        folder / "run.toml",
        run={"dir": folder / "run"},
        devices={"cpu_ranks": ranks},
        submit={"search": False, "augment": False},
    )
    done = run.submit(folder / "tasks.jsonl", folder / "submission.json", minutes=20)

    assert done["decided"] == done["tasks"] == 2
    assert done["finished"]
    assert after_sft.json("score", "submission.json", "--tasks=tasks.jsonl")[0]["score"] == 1


def test_a_server_that_stays_down_leaves_the_answers_so_far(after_sft, tiny):
    arc = after_sft

    class Dying(SamplingServer):
        def answer(self, path, body):
            if (arc.folder / "dead").exists():
                raise CutConnectionError
            return super().answer(path, body)

    def score():
        return arc.json("score", "submission.json", "--tasks=tasks.jsonl")[0]["score"]

    with Dying(tiny) as server:
        command = SUBMIT + options(
            servers={"api": "vllm", "urls": [server.url], "patience_seconds": 1},
            eval={"sampler": "servers"},
            submit={"search": False, "augment": False, "agreement": 1000},
        )
        with arc.background(*command) as process:
            wait_for(lambda: (arc.folder / "submission.json").exists() and score() == 1, process)
            (arc.folder / "dead").touch()
            assert server.url in process.communicate()[1]
            assert process.returncode == 1

        assert score() == 1

        (arc.folder / "dead").unlink()
        stored = len(played(arc, "sft"))
        (done,) = arc.json(*command, "--set=submit.agreement=1")

    assert done["episodes"] == stored
    assert done["decided"] == 2


def two_examples(name, a, b):
    """A task that stays undecided: a half turn fits one example, and the identity the other."""
    pairs = [([[a, b]], [[b, a]]), ([[b, a]], [[b, a]])]
    return {"id": name, **task(pairs, [([[a] * 7], [[b] * 9])])}


@pytest.fixture(scope="module")
def guessing(module_arc, tiny):
    """A run whose adapter answers each copy of such a task with either program, at random."""
    from arc_train import prompt

    arc = module_arc
    whole = two_examples("whole", 1, 2)
    parts = [{"train": [a], "test": [b]} for a, b in itertools.permutations(whole["train"])]
    coin_flip.set_up(arc.folder, tiny)
    write_lines(arc.folder / "seen.jsonl", [whole, *parts])
    arc("puzzles", "augment", "seen.jsonl", "--copies=32", "--out=copies.jsonl")
    prompts = [prompt(each, prompt="brief") for each in read_lines(arc.folder / "copies.jsonl")]
    traces = [trace(user(text), assistant(end)) for text in prompts for end in (HALF_TURN, KEEP)]
    write_lines(arc.folder / "traces.jsonl", traces)
    arc("sft", "run.toml")
    return arc


TTT = options(
    submit={"strategy": "ttt", "search": False, "max_episodes": 3, "ttt.after": 1},
    **{"submit.ttt": {"steps": 2, "groups": 4, "episodes": 1, "learning_rate": 1e-3}},
    eval={"logprobs": True},
)


def start_anew(arc, tasks):
    shutil.rmtree(arc.folder / "run/submit", ignore_errors=True)
    (arc.folder / "submission.json").unlink(missing_ok=True)
    write_lines(arc.folder / "tasks.jsonl", tasks)


def test_test_time_training_sees_only_examples_and_leaks_nowhere(guessing):
    arc = guessing
    tasks = [two_examples("a", 1, 2), two_examples("b", 3, 4)]
    weights = arc.folder / "run/sft/adapter/adapter_model.safetensors"
    before = weights.read_bytes()
    lockstep = options(sampler={"deterministic": True})

    def episodes_of_b(tasks, *more):
        """Returns the number of tuned tasks, and the log-probabilities of task b's episodes."""
        start_anew(arc, tasks)
        (done,) = arc.json(*SUBMIT, *TTT, *lockstep, *more)
        episodes = [each for each in played(arc, "sft") if each["task"]["id"].startswith("b")]
        # The episodes come from the checkpoint, then its tuned copy, then the checkpoint again.
        order = [("b", 0), ("b+1", 1), ("b", 1)]
        episodes.sort(key=lambda each: order.index((each["task"]["id"], each["sample"])))
        return done["tuned"], [each["sampler_logprobs"] for each in episodes]

    tuned, after_a = episodes_of_b(tasks)
    assert tuned == 2
    assert weights.read_bytes() == before

    step_files = list(arc.folder.glob("run/submit/sft/ttt/*/step-*.jsonl"))
    practice_tasks = [each["task"] for path in step_files for each in read_lines(path)]
    assert len(practice_tasks) == 2 * 2 * 4 * 8
    assert len({json.dumps(each) for each in practice_tasks}) > 8

    for each in practice_tasks:
        pairs = each["train"] + each["test"]
        assert len(pairs) == 2
        assert all(np.size(g) == 2 for pair in pairs for g in pair.values())

    _, alone = episodes_of_b(tasks[1:])
    _, untrained = episodes_of_b(tasks[1:], "--strategy=adaptive")

    def agreement(ours, theirs):
        pairs = zip(ours, theirs, strict=True)
        return [len(a) == len(b) and np.allclose(a, b, atol=2e-3) for a, b in pairs]

    # Tuning on task a does not affect task b, and only the tuned copy's episode differs.
    assert agreement(after_a, alone) == [True, True, True]
    assert agreement(alone, untrained) == [True, False, True]


def test_test_time_training_takes_turns_with_the_sampler_on_a_gpu(guessing, tmp_path):
    arc = guessing
    start_anew(arc, [two_examples("a", 1, 2)])
    few = options(**{"submit.ttt": {"steps": 1, "groups": 1, "group_size": 16}})
    machine = NullGpu("l4", with_data=True).environment(tmp_path)

    done = arc(*SUBMIT, *TTT, *few, "--set=submit.max_episodes=2", "--json", env=machine)
    check_log(0, done.stderr)
    (tuning,) = read_lines(arc.folder / "run/submit/sft/ttt.jsonl")

    assert json.loads(done.stdout)["tuned"] == tuning["updates"] == 1

    (trace,) = read_traces(tmp_path)
    assert trace.of("replay")
    assert not trace.of("rejected")


def test_quantised_servers_sample_for_training_and_for_answers_in_turn(guessing, tiny):
    arc = guessing
    start_anew(arc, [two_examples("a", 1, 2)])

    with SamplingServer(tiny, card={"root": f"{tiny.name}-AWQ"}) as server:
        servers = options(
            servers={"api": "vllm", "urls": [server.url]},
            eval={"sampler": "servers", "temperature": 0.5},
        )
        done = arc(*SUBMIT, *TTT, *servers, "--set=submit.ttt.steps=1", "--json")
        asked = [body for body in server.bodies("/completions") if body["max_tokens"] > 16]

    assert "quantised" in done.stderr
    assert json.loads(done.stdout)["tuned"] == 1

    temperatures = [body["temperature"] for body in asked]
    assert temperatures[0] == temperatures[-1] == 0.5
    assert temperatures.count(1) >= 32
    assert not server.models
