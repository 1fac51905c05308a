"""`distill` and `eval` with a model behind an API. test_vllm.py has a real one."""

import base64
import io
import json
import threading
import time
from collections import Counter

import pytest
from conftest import options, wait_for
from http_server import CutConnectionError
from PIL import Image
from records import FLIP, read_lines, write_lines
from scripted_teacher import ScriptedTeacher, command, set_up, traces

# Three replies, each of 1,000 tokens read and 100 written.
EPISODE_COST = 3 * (1000 * 2 + 100 * 10) / 1e6


@pytest.fixture
def arc(arc, tiny):
    set_up(arc.folder, tiny)
    return arc


def assert_all_solved_once(arc):
    assert sorted(each["task_id"] for each in traces(arc)) == ["t1", "t2", "t3", "t4", "t5"]
    (miss,) = read_lines(arc.folder / "run/distill/misses.jsonl")
    assert (miss["task_id"], miss["reward"]) == ("t9", 0)


@pytest.mark.parametrize(
    ("api", "field"),
    [("chat", "reasoning"), ("chat", "reasoning_content"), ("responses", None), ("harmony", None)],
)
def test_a_teacher_gets_its_reasoning_back_and_its_confirmed_traces_are_kept(arc, api, field):
    with ScriptedTeacher(field) as server:
        text = arc(*command(server, api=api, probe=True)).stderr
    assert "scripted interleaves thinking and tool calls" in text
    assert len(traces(arc)) == (6 if api == "harmony" else 5)
    for trace in traces(arc):
        _, *messages = trace["messages"]
        thoughts = [each["reasoning_content"] for each in messages[::2]]
        assert thoughts == [f"I recall {count} thoughts." for count in range(3)]
        assert [each["content"] for each in messages] == ["", "(no output)", "", "42", FLIP]
        assert (trace["teacher"], trace["reward"]) == ("scripted", 1)
    assert ("(0 mended" in text) == (api != "harmony")
    (plan,) = arc.json("plan", "run.toml")
    assert plan["sft"]["fits_and_answers"] == 1


def test_the_probe_finds_an_endpoint_that_drops_reasoning(arc):
    with ScriptedTeacher(field=None) as server:
        text = arc.refusal(*command(server, probe=True))
    assert read_lines(arc.folder / "run/traces.jsonl") == [] and len(server.requests) <= 4
    assert "does not interleave thinking and tool calls: it drops the earlier reasoning" in text


def test_no_trace_is_lost_or_repeated_through_429_500_a_hang_and_a_cut_connection(arc):
    released, times = threading.Event(), {}

    def fault(number, body):
        times[number] = time.monotonic()
        if number == 8:
            raise CutConnectionError
        if number == 6:
            released.wait()
        return {
            2: (429, {"error": {"message": "slow down"}}, ("Retry-After", 1)),
            4: (500, "oops"),
            6: (500, "too late"),
            10: (200, {"error": {"message": "a proxy's way to fail"}}),
            12: (200, {"choices": [{"message": {"tool_calls": [{}]}}]}),
        }.get(number)

    with ScriptedTeacher(fault=fault) as server:
        text = arc(*command(server, concurrency=1, timeout_seconds=3)).stderr
        released.set()
    assert_all_solved_once(arc)
    assert len(server.paid) == len(set(server.paid)) == 18
    assert times[3] - times[2] >= 1 and "1 unreadable" in text


def test_after_a_kill_no_reply_is_paid_for_twice(arc):
    stuck, waiting = threading.Event(), []

    def fault(number, body):
        if number > 8 and not stuck.is_set():
            waiting.append(number)
            stuck.wait()
            raise CutConnectionError

    with ScriptedTeacher(fault=fault) as server:
        with arc.background(*command(server, concurrency=4)) as job:
            # Each of the four waits for an answer, so none is on its way.
            wait_for(lambda: len(waiting) == 4, job)
        stuck.set()
        arc(*command(server))
        assert "0 new traces and 5 earlier" in arc(*command(server, probe=True)).stderr
    assert_all_solved_once(arc)
    assert len(server.paid) == len(set(server.paid)) == 18


def test_a_pilot_projects_the_cost_and_a_budget_stops_the_spending_until_it_is_raised(arc):
    with ScriptedTeacher() as server:
        (pilot,) = arc.json(*command(server), "--pilot", 2, "--set", "distill.attempts=3")
        assert (pilot["episodes"], pilot["input_tokens"], pilot["tasks"]) == (2, 6000, 6)
        assert pilot["projected_traces"] == 3 * len(traces(arc))
        assert pilot["projected_cost"] == pytest.approx(6 * EPISODE_COST)
        assert pilot["projected_most_cost"] == pytest.approx(18 * EPISODE_COST)

        text = arc(*command(server, concurrency=1, max_cost=3.5 * EPISODE_COST)).stderr
        assert "`teacher.max_cost` is spent" in text and len(server.paid) == 11
        arc(*command(server, max_total_tokens=11 * 1100))
        assert len(server.paid) == 11
        arc(*command(server))
        assert_all_solved_once(arc)
        assert len(server.paid) == 18
        # Only the unsolved task is attempted again.
        arc(*command(server), "--set", "distill.attempts=3")
        assert len(server.paid) == 24 and len(traces(arc)) == 5


def test_an_episode_that_passes_the_students_budget_is_not_kept(arc):
    def fault(number, body):
        assert body["max_completion_tokens"] < 1.25 * 3000
        ending, length = ("length", 1) if number % 2 else ("stop", 3000)
        message = {"reasoning": "7" * length, "content": FLIP}
        return 200, {"choices": [{"message": message, "finish_reason": ending}]}

    with ScriptedTeacher(fault=fault) as server:
        text = arc(*command(server), "--set", "episode.max_tokens=3000", status=1).stderr
    assert "6 unfinished" in text and traces(arc) == []


def test_the_key_comes_from_the_environment_and_reaches_no_file_or_log(arc):
    def fault(number, body):
        return number > 7 and (401, {"error": {"message": "the key sk-sesame has expired"}})

    with ScriptedTeacher(fault=fault) as server:
        line = command(server, key_variable="MY_KEY", concurrency=1)
        done = arc(*line, env={"MY_KEY": "sk-sesame\n"}, status=1)
    assert server.keys == {"Bearer sk-sesame"} and len(server.requests) == 8
    assert "has expired" in done.stderr and "MY_KEY" in done.stderr
    stored = [path.read_text() for path in arc.folder.rglob("*") if path.is_file()]
    assert not any("sesame" in text for text in [done.stderr, done.stdout, *stored])
    with_password = options(teacher={"url": server.url.replace("//", "//me:sesame@")})
    assert "sesame" not in arc.refusal("distill", "run.toml", *with_password)


def test_a_server_that_is_not_there_is_named(arc):
    with ScriptedTeacher() as server:
        pass
    text = arc(*command(server, retries=1), status=1).stderr
    assert (
        f"{server.url}/v1/chat/completions does not answer" in text and "start the server" in text
    )


def test_a_teacher_that_can_see_gets_each_pair_as_a_picture(arc):
    with ScriptedTeacher() as server:
        arc(*command(server, images=True, **{"extra.top_k": 20}), "--pilot", 1)
    assert server.bodies("/completions")[0]["top_k"] == 20
    text, *images = server.bodies("/completions")[0]["messages"][0]["content"]
    first = int(text["text"].split("1x2\n")[1][0])
    pair, _ = (
        Image.open(io.BytesIO(base64.b64decode(each["image_url"]["url"].split(",")[1]))).convert(
            "RGB"
        )
        for each in images
    )
    cells = ["{:02x}{:02x}{:02x}".format(*pair.getpixel((16 * x + 8, 24))) for x in range(1, 6)]
    own = {1: "0074d9", 2: "ff4136", 3: "2ecc40", 4: "ffdc00", 5: "aaaaaa", 9: "870c25"}[first]
    assert cells == [own, "7fdbff", "ffffff", "7fdbff", own]


def test_eval_scores_a_teacher_against_caps_on_calls_with_and_without_escalation(arc):
    def helper(number, body):
        assert "give your final program now" in body["messages"][-1]["content"]
        assert body["messages"][1]["reasoning"] == "I recall 0 thoughts."
        return 200, {"choices": [{"message": {"content": FLIP}}]}

    with ScriptedTeacher() as server, ScriptedTeacher(fault=helper) as second:
        line = [
            *command(server, "eval"),
            "--checkpoint",
            "teacher",
            "--set",
            "eval.call_caps=[1, 2]",
        ]
        (result,) = arc.json(*line)
        figures = [
            (s["max_calls"], s["solved"], s["forced"], s["out_of_calls"]) for s in result["sets"]
        ]
        assert figures == [(None, 5, 0, 0), (1, 0, 6, 6), (2, 5, 6, 0)]
        episodes = read_lines(arc.folder / "run/eval/teacher/episodes.jsonl")
        lengths = Counter()
        for episode in episodes:
            lengths[episode["set"]] += len(episode["input_ids"]) / 6
        assert [s["episode_tokens"] for s in result["sets"]] == pytest.approx(
            [lengths[s["label"]] for s in result["sets"]]
        )

        line += options(escalation={"url": f"{second.url}/v1", "model": "second", "api": "chat"})
        assert [each["solved"] for each in arc.json(*line)[0]["sets"]] == [5, 6, 6]
        arc(*command(server), *line[-6:], "--set", "episode.max_calls=1")
    assert {(each["escalated_to"], each["forced"]) for each in traces(arc)} == {("second", True)}


def test_submitted_grids_are_distilled_and_graded_again_on_import(arc):
    def submit(number, body):
        function = {"name": "submit_grid", "arguments": json.dumps({"grid": [[0, 8, 1]]})}
        return 200, {"choices": [{"message": {"tool_calls": [{"function": function}]}}]}

    with ScriptedTeacher(fault=submit) as server:
        arc(*command(server), *options(harness={"answer": "grid", "grid_format": "spaced"}))
    (trace,) = traces(arc)
    assert trace["task_id"] == "t1" and "1x3\n1 8 0\n" in trace["messages"][0]["content"]
    write_lines(arc.folder / "both.jsonl", [trace, {**trace, "task_id": "t2"}])
    arc("traces", "import", "both.jsonl", "--tasks", "tasks.jsonl", "--out", "kept.jsonl")
    assert [each["task_id"] for each in read_lines(arc.folder / "kept.jsonl")] == ["t1"]


def test_a_call_that_the_model_garbles_is_answered_with_an_error_and_not_asked_for_again(arc):
    cut = {"function": {"name": "python", "arguments": '{"code": "1'}}
    garbled = [
        {"tool_calls": [cut]},
        {"content": '<tool_call>{"name": </tool_call>'},
        {"content": FLIP},
    ]

    with ScriptedTeacher(
        fault=lambda n, _: (200, {"choices": [{"message": garbled[n - 1]}]})
    ) as server:
        text = arc(*command(server), "--pilot", 1).stderr
    assert "3 replies (2 mended, 0 unreadable)" in text
    results = [each["content"] for each in traces(arc)[0]["messages"] if each["role"] == "tool"]
    assert results == ["Error: `python` needs the argument `code`, a string"] * 2
