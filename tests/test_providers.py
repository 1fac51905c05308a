"""Teachers with the quirks of real providers, and several teachers or runs side by side."""

import json
import threading

import pytest
from conftest import options, wait_for
from records import FLIP, read_lines
from scripted_teacher import ScriptedTeacher, command, set_up, traces

MIB = 1 << 20


@pytest.fixture
def arc(arc, tiny):
    set_up(arc.folder, tiny)
    return arc


def chat_response(message, finish_reason="stop", **usage):
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def bad_request(message):
    return 400, {"error": {"message": message}}


def always(response):
    """A fault that answers every request with `response`."""
    return lambda number, body: response


def test_thinking_that_only_the_total_counts_is_billed(arc):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 41_100}
    with ScriptedTeacher(fault=always(chat_response({"content": FLIP}, **usage))) as server:
        (pilot,) = arc.json(*command(server), "--pilot", 1)

    assert pilot["cost"] == pytest.approx((1000 * 2 + 40_100 * 10) / 1e6)


@pytest.mark.parametrize(
    ("character", "count"),
    [
        pytest.param("\ud83d", 1, id="half a surrogate pair"),
        pytest.param("x", 3 * MIB, id="larger than an episode"),
        pytest.param("x", 33 * MIB, id="larger than the client reads"),
    ],
)
def test_a_reply_that_is_of_no_use_counts_against_the_budget(arc, character, count):
    response = chat_response({"content": character * count}, completion_tokens=100)
    with ScriptedTeacher(fault=always(response)) as server:
        stderr = arc(*command(server, concurrency=1, max_total_tokens=100), status=1).stderr

    assert len(server.requests) == 1
    assert "`teacher.max_total_tokens` is spent" in stderr
    assert (arc.folder / "run/distill/teacher-replies.jsonl").stat().st_size < 1000


def test_a_reply_with_an_unknown_finish_reason_is_paid_for_and_asked_for_again(arc):
    finish_reasons = {1: "insufficient_system_resource", 2: "content_filter"}

    def fault(number, body):
        if number in finish_reasons:
            return chat_response({"content": "BROKEN " + FLIP}, finish_reasons[number])

    with ScriptedTeacher(fault=fault) as server:
        stderr = arc(*command(server), "--pilot", 1).stderr

    assert "5 replies (0 mended, 2 unreadable)" in stderr
    assert "BROKEN" not in json.dumps(traces(arc))


@pytest.mark.parametrize("provider", ["DeepSeek", "OpenAI"])
def test_a_chat_api_gets_the_fields_that_it_needs_and_not_those_it_refuses(arc, provider):
    def fault(number, body):
        if provider == "OpenAI" and "max_tokens" in body:
            return bad_request(
                "Unsupported parameter: 'max_tokens' is not supported with this model."
            )
        if len(body["messages"]) == 1:
            # A piece of a Harmony header has leaked into the tool's name.
            function = {"name": "python<|channel|>commentary", "arguments": '{"code": "6*7"}'}
            return chat_response({"tool_calls": [{"function": function}]})

        suits_deepseek = body.get("max_tokens") and "reasoning_content" in body["messages"][1]
        if provider == "DeepSeek" and not suits_deepseek:
            return bad_request("The reasoning_content in the thinking mode must be passed back.")
        return chat_response({"content": f"<thought>So.</thought>{FLIP}"})

    with ScriptedTeacher(fault=fault) as server:
        stderr = arc(*command(server), "--pilot", 1).stderr

    _prompt, _call, result, answer = traces(arc)[0]["messages"]
    assert result["content"] == "42"
    assert answer["reasoning_content"] == "So."
    assert answer["content"] == FLIP
    assert "2 replies (1 mended" in stderr
    # OpenAI refuses only the first request, after which `max_tokens` is left out.
    assert len(server.requests) == (3 if provider == "OpenAI" else 2)


def test_responses_is_asked_for_a_summary_and_gets_its_phase_back_and_no_plain_reasoning(arc):
    def message(text, phase):
        return {"type": "message", "role": "assistant", "phase": phase, "content": text}

    def fault(number, body):
        if any(item.get("type") == "reasoning" for item in body["input"]):
            return bad_request("Invalid 'input[1].content': array too long.")

        output = [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "So."}]}]
        if number == 1:
            output.append(message("Wait.", "commentary"))
            output.append({"type": "function_call", "name": "python", "arguments": '{"code": "1"}'})
        else:
            output.append(message(FLIP, "final_answer"))
        return 200, {"status": "completed", "output": output}

    with ScriptedTeacher(fault=fault) as server:
        settings = {"api": "responses", "reasoning_effort": "low", "extra.reasoning.context": "all"}
        stderr = arc(*command(server, **settings), "--pilot", 1).stderr

    request = server.bodies("/responses")[-1]
    assert request["reasoning"] == {"effort": "low", "context": "all", "summary": "auto"}
    assert request["input"][1] == {"role": "assistant", "content": "Wait.", "phase": "commentary"}
    assert len(traces(arc)) == 1
    assert "going on without that" in stderr


def test_an_error_that_a_proxy_sends_as_a_success_is_quoted(arc):
    response = (200, {"error": {"message": "no credit"}})
    with ScriptedTeacher(fault=always(response)) as server:
        assert "no credit" in arc(*command(server, retries=0), status=1).stderr


def test_a_long_retry_after_is_shown(arc):
    response = (429, "later", ("Retry-After", 3000))
    with (
        ScriptedTeacher(fault=always(response)) as server,
        arc.background(*command(server, concurrency=1)) as job,
    ):
        warning = next(line for line in job.stderr if "429" in line)

    assert "wait 3000 seconds" in warning


def test_each_teacher_has_a_result_under_its_name(arc):
    with ScriptedTeacher() as server:
        for model in ("lab/first", "lab/second", "lab/first"):
            arc(*command(server, "eval", model=model), "--checkpoint=teacher")

    result_files = sorted(arc.folder.glob("run/eval/*/result.json"))
    models = [json.loads(path.read_text())["model"] for path in result_files]
    assert models == ["lab/first", "lab/second"]
    # An evaluation takes 18 replies, and the repeated evaluation takes none.
    assert len(server.paid) == 2 * 18


def test_an_episode_that_always_fails_is_counted_also_when_it_is_the_only_one_left(arc):
    def refuse_task_t9(number, body):
        if "1x2\n9" in body["messages"][0]["content"]:
            return bad_request("not this one")

    with ScriptedTeacher(fault=refuse_task_t9) as server:
        # In the second round, the other five episodes are already stored.
        for _ in range(2):
            done = arc(*command(server, "eval"), "--checkpoint=teacher", "--json", status=1)
            result = json.loads(done.stdout)
            assert result["solved"] == 5
            assert result["failed"] == 1
            assert "1 lost to failures" in arc(*command(server)).stderr


def test_two_runs_cannot_add_to_one_file_of_traces(arc):
    second_run_has_ended = threading.Event()
    shared_file = options(distill={"out": "shared.jsonl"})

    def hold_the_first_request(number, body):
        if number == 1:
            second_run_has_ended.wait()

    with (
        ScriptedTeacher(fault=hold_the_first_request) as server,
        arc.background(*command(server, concurrency=1), *shared_file) as first_run,
    ):
        wait_for(lambda: server.requests, first_run)
        stderr = arc.refusal(*command(server), *shared_file, "--set=run.dir=other")
        second_run_has_ended.set()
        first_run.communicate()

    assert "another process is adding to shared.jsonl" in stderr
    assert len(read_lines(arc.folder / "shared.jsonl")) == 5
