"""`distill` and `eval` with a scripted teacher behind an API. test_vllm.py has a real teacher."""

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

# An episode has three replies, each with 1,000 input tokens and 100 output tokens.
EPISODE_COST = 3 * (1000 * 2 + 100 * 10) / 1e6
# One attempt at each of the six tasks.
ALL_REPLIES = 6 * 3
# The RGB values of the ARC colours that the tasks use.
COLOURS = {
    1: "0074d9",
    2: "ff4136",
    3: "2ecc40",
    4: "ffdc00",
    5: "aaaaaa",
    8: "7fdbff",
    9: "870c25",
}


@pytest.fixture
def arc(arc, tiny):
    set_up(arc.folder, tiny)
    return arc


def chat_response(message):
    return 200, {"choices": [{"message": message}]}


def assert_five_traces_and_one_miss(arc):
    assert sorted(trace["task_id"] for trace in traces(arc)) == ["t1", "t2", "t3", "t4", "t5"]
    (miss,) = read_lines(arc.folder / "run/distill/misses.jsonl")
    assert miss["task_id"] == "t9"
    assert miss["reward"] == 0


def assert_each_reply_was_paid_once(server):
    assert len(server.paid) == len(set(server.paid)) == ALL_REPLIES


@pytest.mark.parametrize(
    ("api", "field"),
    [("chat", "reasoning"), ("chat", "reasoning_content"), ("responses", None), ("harmony", None)],
)
def test_a_teacher_gets_its_reasoning_back_and_its_confirmed_traces_are_kept(arc, api, field):
    with ScriptedTeacher(field) as server:
        stderr = arc(*command(server, api=api, probe=True)).stderr
    assert "scripted interleaves thinking and tool calls" in stderr

    # Through Harmony, the scripted teacher solves all six tasks, and breaks some headers.
    assert len(traces(arc)) == (6 if api == "harmony" else 5)
    assert ("(0 mended" in stderr) == (api != "harmony")

    for trace in traces(arc):
        _prompt, *messages = trace["messages"]
        thoughts = [turn["reasoning_content"] for turn in messages[::2]]
        assert thoughts == [f"I recall {count} thoughts." for count in range(3)]
        assert [message["content"] for message in messages] == ["", "(no output)", "", "42", FLIP]
        assert trace["teacher"] == "scripted"
        assert trace["reward"] == 1

    (plan,) = arc.json("plan", "run.toml")
    assert plan["sft"]["fits_and_answers"] == 1


def test_the_probe_finds_an_endpoint_that_drops_reasoning(arc):
    with ScriptedTeacher(field=None) as server:
        stderr = arc.refusal(*command(server, probe=True))

    assert "does not interleave thinking and tool calls: it drops the earlier reasoning" in stderr
    assert traces(arc) == []
    assert len(server.requests) <= 4


def test_no_trace_is_lost_or_repeated_through_429_500_a_hang_and_a_cut_connection(arc):
    hang_is_over = threading.Event()
    arrival_times = {}
    faulty_responses = {
        2: (429, {"error": {"message": "slow down"}}, ("Retry-After", 0.5)),
        4: (500, "oops"),
        6: (500, "too late"),
        10: (200, {"error": {"message": "a proxy's way to fail"}}),
        12: chat_response({"tool_calls": [{}]}),
    }

    def fault(number, body):
        arrival_times[number] = time.monotonic()
        if number == 6:
            hang_is_over.wait()
        if number == 8:
            raise CutConnectionError
        return faulty_responses.get(number)

    with ScriptedTeacher(fault=fault) as server:
        stderr = arc(*command(server, concurrency=1, timeout_seconds=3)).stderr
        hang_is_over.set()

    assert_five_traces_and_one_miss(arc)
    assert_each_reply_was_paid_once(server)
    # Without Retry-After, the first retry would come after a quarter of a second.
    assert arrival_times[3] - arrival_times[2] >= 0.5
    assert "1 unreadable" in stderr


def test_after_a_kill_no_reply_is_paid_for_twice(arc):
    was_killed = threading.Event()
    held_requests = []

    def fault(number, body):
        if number > 8 and not was_killed.is_set():
            held_requests.append(number)
            was_killed.wait()
            raise CutConnectionError

    with ScriptedTeacher(fault=fault) as server:
        with arc.background(*command(server, concurrency=4)) as job:
            # Once all four episodes are held, no paid reply is on its way. The job is then killed.
            wait_for(lambda: len(held_requests) == 4, job)
        was_killed.set()

        arc(*command(server))
        assert "0 new traces and 5 earlier" in arc(*command(server, probe=True)).stderr

    assert_five_traces_and_one_miss(arc)
    assert_each_reply_was_paid_once(server)


def test_a_pilot_projects_the_cost_and_a_budget_stops_the_spending_until_it_is_raised(arc):
    three_attempts = options(distill={"attempts": 3})
    with ScriptedTeacher() as server:
        (pilot,) = arc.json(*command(server), "--pilot", 2, *three_attempts)
        assert pilot["episodes"] == 2
        assert pilot["input_tokens"] == 6000
        assert pilot["tasks"] == 6
        assert pilot["projected_traces"] == 3 * len(traces(arc))
        assert pilot["projected_cost"] == pytest.approx(6 * EPISODE_COST)
        assert pilot["projected_most_cost"] == pytest.approx(18 * EPISODE_COST)

        # The eleventh reply is the first to pass the cost of three and a half episodes.
        stderr = arc(*command(server, concurrency=1, max_cost=3.5 * EPISODE_COST)).stderr
        assert "`teacher.max_cost` is spent" in stderr
        assert len(server.paid) == 11

        arc(*command(server, max_total_tokens=11 * 1100))
        assert len(server.paid) == 11

        arc(*command(server))
        assert_five_traces_and_one_miss(arc)
        assert len(server.paid) == ALL_REPLIES

        # Only the unsolved task gets the two further attempts.
        arc(*command(server), *three_attempts)
        assert len(server.paid) == ALL_REPLIES + 2 * 3
        assert len(traces(arc)) == 5


def test_an_episode_that_passes_the_students_budget_is_not_kept(arc):
    def fault(number, body):
        """The teacher runs out of its own tokens, or uses too many of the student's tokens."""
        assert body["max_completion_tokens"] < 1.25 * 3000
        is_cut_off = number % 2 == 1
        message = {"reasoning": "7" * (1 if is_cut_off else 3000), "content": FLIP}
        finish_reason = "length" if is_cut_off else "stop"
        return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}

    with ScriptedTeacher(fault=fault) as server:
        stderr = arc(*command(server), *options(episode={"max_tokens": 3000}), status=1).stderr

    assert "6 unfinished" in stderr
    assert traces(arc) == []


def test_the_key_comes_from_the_environment_and_reaches_no_file_or_log(arc):
    def fault(number, body):
        if number > 7:
            return 401, {"error": {"message": "the key sk-sesame has expired"}}

    with ScriptedTeacher(fault=fault) as server:
        arguments = command(server, key_variable="MY_KEY", concurrency=1)
        done = arc(*arguments, env={"MY_KEY": "sk-sesame\n"}, status=1)

    assert server.keys == {"Bearer sk-sesame"}
    assert len(server.requests) == 8
    assert "has expired" in done.stderr
    assert "MY_KEY" in done.stderr

    stored = [path.read_text() for path in arc.folder.rglob("*") if path.is_file()]
    assert not any("sesame" in text for text in [done.stderr, done.stdout, *stored])

    with_password = options(teacher={"url": server.url.replace("//", "//me:sesame@")})
    assert "sesame" not in arc.refusal("distill", "run.toml", *with_password)


def test_a_server_that_is_not_there_is_named(arc):
    # The server stops at once, and leaves a URL at which nothing listens.
    with ScriptedTeacher() as server:
        pass

    stderr = arc(*command(server, retries=1), status=1).stderr
    assert f"{server.url}/v1/chat/completions does not answer" in stderr
    assert "start the server" in stderr


def decode_picture(image_part):
    _header, data = image_part["image_url"]["url"].split(",")
    return Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")


def test_a_teacher_that_can_see_gets_each_pair_as_a_picture(arc):
    with ScriptedTeacher() as server:
        arc(*command(server, images=True, **{"extra.top_k": 20}), "--pilot", 1)

    request = server.bodies("/completions")[0]
    assert request["top_k"] == 20

    text_part, *image_parts = request["messages"][0]["content"]
    pair, _test_input = map(decode_picture, image_parts)
    first_cell = int(text_part["text"].split("1x2\n")[1][0])

    # A cell is 16 pixels wide. The row shows the input, a white gap, and the flipped output.
    centres = [(16 * column + 8, 24) for column in range(1, 6)]
    row = [bytes(pair.getpixel(centre)).hex() for centre in centres]
    assert row == [COLOURS[first_cell], COLOURS[8], "ffffff", COLOURS[8], COLOURS[first_cell]]


def assert_mean_lengths_match_the_episodes(arc, result_sets):
    mean_lengths = Counter()
    for episode in read_lines(arc.folder / "run/eval/teacher/episodes.jsonl"):
        mean_lengths[episode["set"]] += len(episode["input_ids"]) / 6

    for result in result_sets:
        assert result["episode_tokens"] == pytest.approx(mean_lengths[result["label"]])


def test_eval_scores_a_teacher_against_caps_on_calls_with_and_without_escalation(arc):
    def answer_when_forced(number, body):
        assert "give your final program now" in body["messages"][-1]["content"]
        assert body["messages"][1]["reasoning"] == "I recall 0 thoughts."
        return chat_response({"content": FLIP})

    with ScriptedTeacher() as server, ScriptedTeacher(fault=answer_when_forced) as second:
        evaluate = [*command(server, "eval"), "--checkpoint", "teacher"]
        evaluate += options(eval={"call_caps": [1, 2]})
        (plain,) = arc.json(*evaluate)
        figures = [
            (result["max_calls"], result["solved"], result["forced"], result["out_of_calls"])
            for result in plain["sets"]
        ]
        assert figures == [(None, 5, 0, 0), (1, 0, 6, 6), (2, 5, 6, 0)]
        assert_mean_lengths_match_the_episodes(arc, plain["sets"])

        # With escalation, the second model writes every forced answer.
        escalation = options(
            escalation={"url": f"{second.url}/v1", "model": "second", "api": "chat"}
        )
        escalated = arc.json(*evaluate, *escalation)[0]
        assert [result["solved"] for result in escalated["sets"]] == [5, 6, 6]

        arc(*command(server), *escalation, *options(episode={"max_calls": 1}))

    assert {(trace["escalated_to"], trace["forced"]) for trace in traces(arc)} == {("second", True)}


def test_submitted_grids_are_distilled_and_graded_again_on_import(arc):
    def submit_the_answer_to_t1(number, body):
        function = {"name": "submit_grid", "arguments": json.dumps({"grid": [[0, 8, 1]]})}
        return chat_response({"tool_calls": [{"function": function}]})

    with ScriptedTeacher(fault=submit_the_answer_to_t1) as server:
        arc(*command(server), *options(harness={"answer": "grid", "grid_format": "spaced"}))
    (trace,) = traces(arc)
    assert trace["task_id"] == "t1"
    assert "1x3\n1 8 0\n" in trace["messages"][0]["content"]

    write_lines(arc.folder / "both.jsonl", [trace, {**trace, "task_id": "t2"}])
    arc("traces", "import", "both.jsonl", "--tasks", "tasks.jsonl", "--out", "kept.jsonl")
    assert [kept["task_id"] for kept in read_lines(arc.folder / "kept.jsonl")] == ["t1"]


def test_a_call_that_the_model_garbles_is_answered_with_an_error_and_not_asked_for_again(arc):
    replies = [
        {"tool_calls": [{"function": {"name": "python", "arguments": '{"code": "1'}}]},
        {"content": '<tool_call>{"name": </tool_call>'},
        {"content": FLIP},
    ]
    with ScriptedTeacher(fault=lambda number, _: chat_response(replies[number - 1])) as server:
        stderr = arc(*command(server), "--pilot", 1).stderr
    assert "3 replies (2 mended, 0 unreadable)" in stderr

    messages = traces(arc)[0]["messages"]
    results = [message["content"] for message in messages if message["role"] == "tool"]
    assert results == ["Error: `python` needs the argument `code`, a string"] * 2
