"""Teachers behind the quirks of real providers, and several teachers or runs side by side."""

import json
import threading

import pytest
from conftest import options, wait_for
from records import FLIP, read_lines
from scripted_teacher import ScriptedTeacher, command, set_up, traces


@pytest.fixture
def arc(arc, tiny):
    set_up(arc.folder, tiny)
    return arc


def reply(message, ending="stop", **usage):
    return 200, {"choices": [{"message": message, "finish_reason": ending}], "usage": usage}


def refusal(text):
    return 400, {"error": {"message": text}}


def test_thinking_that_only_the_total_counts_is_billed(arc):
    def fault(number, body):
        return reply(
            {"content": FLIP}, prompt_tokens=1000, completion_tokens=100, total_tokens=41_100
        )

    with ScriptedTeacher(fault=fault) as server:
        (pilot,) = arc.json(*command(server), "--pilot", 1)
    assert pilot["cost"] == pytest.approx((1000 * 2 + 40_100 * 10) / 1e6)


@pytest.mark.parametrize(
    "content", ["\ud83d", "x" * (20 << 20), "x" * (40 << 20)], ids=["half", "large", "huge"]
)
def test_a_reply_that_is_of_no_use_counts_against_the_budget(arc, content):
    with ScriptedTeacher(
        fault=lambda *_: reply({"content": content}, completion_tokens=100)
    ) as server:
        text = arc(*command(server, concurrency=1, max_total_tokens=100), status=1).stderr
    assert len(server.requests) == 1 and "`teacher.max_total_tokens` is spent" in text
    assert (arc.folder / "run/distill/teacher-replies.jsonl").stat().st_size < 1000


def test_a_reply_with_an_unknown_ending_is_paid_for_and_asked_for_again(arc):
    endings = {1: "insufficient_system_resource", 2: "content_filter"}

    def fault(number, body):
        return number in endings and reply({"content": "BROKEN " + FLIP}, endings[number])

    with ScriptedTeacher(fault=fault) as server:
        text = arc(*command(server), "--pilot", 1).stderr
    assert "5 replies (0 mended, 2 unreadable)" in text and "BROKEN" not in json.dumps(traces(arc))


@pytest.mark.parametrize("provider", ["DeepSeek", "OpenAI"])
def test_a_chat_api_gets_the_fields_that_it_needs_and_not_those_it_refuses(arc, provider):
    function = {"name": "python<|channel|>commentary", "arguments": '{"code": "6*7"}'}

    def fault(number, body):
        if provider == "OpenAI" and "max_tokens" in body:
            return refusal("Unsupported parameter: 'max_tokens' is not supported with this model.")
        if len(body["messages"]) == 1:
            return reply({"tool_calls": [{"function": function}]})
        if provider == "DeepSeek" and not (
            body.get("max_tokens") and "reasoning_content" in body["messages"][1]
        ):
            return refusal("The reasoning_content in the thinking mode must be passed back.")
        return reply({"content": f"<thought>So.</thought>{FLIP}"})

    with ScriptedTeacher(fault=fault) as server:
        text = arc(*command(server), "--pilot", 1).stderr
    _, _, result, answer = traces(arc)[0]["messages"]
    assert (result["content"], answer["reasoning_content"], answer["content"]) == (
        "42",
        "So.",
        FLIP,
    )
    assert "2 replies (1 mended" in text and len(server.requests) == 2 + (provider == "OpenAI")


def test_responses_is_asked_for_a_summary_and_gets_its_phase_back_and_no_plain_reasoning(arc):
    def message(text, phase):
        return {"type": "message", "role": "assistant", "phase": phase, "content": text}

    def fault(number, body):
        if any(item.get("type") == "reasoning" for item in body["input"]):
            return refusal("Invalid 'input[1].content': array too long.")
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "So."}]}
        call = {"type": "function_call", "name": "python", "arguments": '{"code": "1"}'}
        turn = (
            [message("Wait.", "commentary"), call]
            if number == 1
            else [message(FLIP, "final_answer")]
        )
        return 200, {"status": "completed", "output": [thought, *turn]}

    with ScriptedTeacher(fault=fault) as server:
        settings = {"api": "responses", "reasoning_effort": "low", "extra.reasoning.context": "all"}
        text = arc(*command(server, **settings), "--pilot", 1).stderr
    last = server.bodies("/responses")[-1]
    assert last["reasoning"] == {"effort": "low", "context": "all", "summary": "auto"}
    assert last["input"][1] == {"role": "assistant", "content": "Wait.", "phase": "commentary"}
    assert len(traces(arc)) == 1 and "going on without that" in text


def test_an_error_that_a_proxy_sends_as_a_success_is_quoted(arc):
    with ScriptedTeacher(fault=lambda *_: (200, {"error": {"message": "no credit"}})) as server:
        assert "no credit" in arc(*command(server, retries=0), status=1).stderr


def test_a_long_retry_after_is_shown(arc):
    with (
        ScriptedTeacher(fault=lambda *_: (429, "later", ("Retry-After", 3000))) as server,
        arc.background(*command(server, concurrency=1)) as job,
    ):
        assert "wait 3000 seconds" in next(line for line in job.stderr if "429" in line)


def test_each_teacher_has_a_result_under_its_name(arc):
    with ScriptedTeacher() as server:
        for model in ("lab/first", "lab/second", "lab/first"):
            arc(*command(server, "eval", model=model), "--checkpoint=teacher")
    results = [
        json.loads(path.read_text()) for path in sorted(arc.folder.glob("run/eval/*/result.json"))
    ]
    assert [result["model"] for result in results] == ["lab/first", "lab/second"]
    assert len(server.paid) == 2 * 18


def test_an_episode_that_always_fails_is_counted_also_when_it_is_the_only_one_left(arc):
    def fault(number, body):
        return "1x2\n9" in body["messages"][0]["content"] and refusal("not this one")

    with ScriptedTeacher(fault=fault) as server:
        for _ in range(2):
            done = arc(*command(server, "eval"), "--checkpoint=teacher", "--json", status=1)
            result = json.loads(done.stdout)
            assert (result["solved"], result["failed"]) == (5, 1)
            assert "1 lost to failures" in arc(*command(server)).stderr


def test_two_runs_cannot_add_to_one_file_of_traces(arc):
    released, shared = threading.Event(), options(distill={"out": "shared.jsonl"})
    with (
        ScriptedTeacher(fault=lambda number, _: number == 1 and not released.wait()) as server,
        arc.background(*command(server, concurrency=1), *shared) as job,
    ):
        wait_for(lambda: server.requests, job)
        text = arc.refusal(*command(server), *shared, "--set=run.dir=other")
        released.set()
        job.communicate()
    assert "another process is adding to shared.jsonl" in text
    assert len(read_lines(arc.folder / "shared.jsonl")) == 5
