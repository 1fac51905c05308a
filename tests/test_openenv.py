"""Episodes on a server of the real `openenv` package."""

import subprocess
import sys
from pathlib import Path

import pytest
from conftest import options
from http_server import JsonServer
from own_envs import RuledTeacher, calling, in_turn, results, set_up
from records import read_lines, write_lines

OPENENV = "--set=env.kind=openenv"


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, Path(__file__).parent / "reference/openenv_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        server.kill()


def test_steps_are_calls_their_rewards_add_up_and_a_full_server_is_waited_for(arc, tiny, url):
    rows = [{"id": f"s{n}", "prompt": "Guess.", "secret": n} for n in range(1, 7)]
    set_up(arc, tiny, f'url = "{url}/plain", pass_reward = 0.5, sum_rewards = true', "", rows)
    guesses = [[calling("step", number=n)] for n in ("many", 1, 2, 3, 4)]

    with RuledTeacher(in_turn(*guesses, "I give up.")) as teacher:
        (result,) = arc.json(*teacher.command("eval", OPENENV, "--set=teacher.concurrency=6"))
        (distilled,) = arc.json(*teacher.command("distill", OPENENV))

    episodes = read_lines(arc.folder / "run/eval/teacher/episodes.jsonl")
    played = {episode["task_id"]: episode for episode in episodes}
    assert [played[f"s{n}"]["reward"] for n in range(1, 7)] == [1, 0.75, 0.5, 0.25, -1, -1]
    assert result["pass_at_1"] == 0.5
    assert result["failed"] == 0
    assert distilled["traces"] == 3

    refusal, *hints = results(played["s3"])
    assert refusal.startswith("Error: number: ")
    assert hints == ["Higher.", "Higher."]
    assert played["s3"]["messages"][0]["content"] == "Guess.\n\nIt has one digit."

    (step,) = (each["function"] for each in played["s3"]["tools"])
    assert step["description"] == "Guesses the number."
    assert list(step["parameters"]["properties"]) == ["number"]

    assert "3 traces" in arc("sft", "run.toml", OPENENV, "--set=sft.steps=1").stderr

    (arc.folder / "mine.py").write_text(
        "def noise(completion_ids): return [sum(completion_ids[0])]"
    )
    rl = {"tasks": "rows.jsonl", "steps": 1, "groups": 1, "group_size": 4}
    small = {"max_tokens": 900, "answer_tokens": 8}
    arc("rl", *options(rl=rl, episode=small, env={"rewards": "mine.py:noise", "concurrency": 2}))
    (metrics,) = read_lines(arc.folder / "run/rl/metrics.jsonl")

    assert metrics["episodes"] == 4
    assert metrics["reward/openenv"] == 0
    assert metrics["grad_norm"] > 0


def test_the_last_reward_counts_and_a_server_exception_is_an_error_and_not_a_reward(arc, tiny, url):
    rows = [{"id": "fine", "prompt": "Guess.", "secret": 2}]
    set_up(arc, tiny, f'url = "{url}/plain", patience_seconds = 0', "", rows)
    guesses = [[calling("step", number=n)] for n in (1, 2)]

    with RuledTeacher(in_turn(*guesses)) as teacher:
        (result,) = arc.json(*teacher.command("eval", OPENENV))
        assert result["reward"]["mean"] == 1
        # The server cannot compare a number with this secret.
        write_lines(arc.folder / "rows.jsonl", [{"prompt": "Guess.", "secret": "two"}])
        assert "not supported between" in arc.refusal(*teacher.command("eval", OPENENV))

    assert len(read_lines(arc.folder / "run/eval/teacher/episodes.jsonl")) == 1


def test_the_tools_of_an_mcp_environment_are_offered_as_they_are(arc, tiny, url):
    env = f'url = "{url}/mcp/", rewards = "mine.py:one"'
    set_up(arc, tiny, env, "def one(): return [1]", [{"prompt": "Shout."}])

    with RuledTeacher(in_turn([calling("shout", text="hi"), calling("shout")], "Done.")) as teacher:
        (episode,) = arc.json(*teacher.command("solve", "rows.jsonl", OPENENV))
    (tool,) = (each["function"] for each in episode["tools"])

    assert tool["name"] == "shout"
    assert tool["description"] == "Says it louder."

    success, failure = (each for each in episode["messages"] if each["role"] == "tool")
    assert episode["reward_parts"] == {"one": 1}
    assert success["content"] == "HI"
    assert failure["is_error"]
    assert "text" in failure["content"]


def test_a_server_that_is_not_openenv_is_refused(arc, tiny):
    class Other(JsonServer):
        def answer(self, path, body):
            return 404, {}

    with Other() as server:
        set_up(arc, tiny, f'url = "{server.url}"', "", [{}])
        assert "does not answer as an OpenEnv server" in arc.refusal("plan", "run.toml", OPENENV)
