"""Failures of rewards and servers are retried or waited out, and never bias a score."""

import letters
import pytest
from conftest import options, wait_for
from letters import result_of
from records import read_lines, write_lines
from sampling_server import SamplingServer
from tokenizers import Tokenizer

pytestmark = pytest.mark.slow
EVALUATE = ["eval", "run.toml", "--checkpoint=sft"]


def answers(arc):
    episodes = read_lines(arc.folder / "run/eval/sft/episodes.jsonl")
    return [episode["messages"][-1]["content"] for episode in episodes]


@pytest.mark.parametrize("command", [EVALUATE, ["rl", "run.toml"]], ids=["eval", "rl"])
def test_a_reward_that_raises_on_some_wrong_answers_stops_the_stage_and_shows_one(guesser, command):
    letters.write_reward(guesser.folder, '{"C": {}}.get(answer, {0: is_right})[0]')

    text = guesser.refusal(*command)

    assert "KeyError" in text
    assert 'C"' in text.partition("where the model wrote")[2]
    assert not list(guesser.folder.glob("run/eval/*/result.json"))
    assert guesser.steps("rl") <= 1


def test_a_judge_that_is_down_is_waited_for_and_scores_the_same_episodes(guesser):
    outage = """
        with open("asked", "a") as log: print(n, answer == "A", file=log)
        began = pathlib.Path(f"began-{n}")
        if not began.exists(): began.touch()
        if answer != "A" and time.time() < began.stat().st_mtime + 2: raise ConnectionError("down")
    """
    letters.write_reward(guesser.folder, "is_right", before=outage)
    write_lines(guesser.folder / "test.jsonl", letters.rows(range(200, 210)))

    (result,) = guesser.json(*EVALUATE)

    assert result["episodes"] == 40
    assert result["failed"] == 0
    assert result["pass_at_1"] == pytest.approx(answers(guesser).count("A") / 40)
    assert len((guesser.folder / "asked").read_text().splitlines()) > 40


def test_a_few_slow_failures_do_not_stop_a_stage_though_they_finish_last(guesser):
    letters.write_reward(guesser.folder, "is_right", before="if n == 224: time.sleep(600)")
    settings = options(env={"timeout_seconds": 0.1}, eval={"samples": 20})

    assert "incomplete" in guesser(*EVALUATE, *settings, status=1).stderr
    assert result_of(guesser.folder, "sft")["episodes"] == 24 * 20


def test_an_incomplete_score_is_marked_everywhere_and_is_completed_later(guesser, tiny):
    class PartlyDown(SamplingServer):
        """Refuses the prompts of task Q207 while `is_down` is set."""

        is_down = True

        def route(self, path, body):
            if self.is_down and "Q207" in tokenizer.decode((body and body.get("prompt")) or []):
                return 400, {"error": {"message": "not now"}}
            return super().route(path, body)

    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))

    with PartlyDown(tiny) as server:
        remote = options(servers={"api": "vllm", "urls": server.url})
        remote += options(eval={"sampler": "servers", "samples": 1})
        assert "(incomplete)" in guesser(*EVALUATE, *remote, status=1).stdout
        assert result_of(guesser.folder, "sft")["complete"] is False
        guesser("export", "run.toml", "--out=out")
        assert "**incomplete**: 1 are missing" in (guesser.folder / "out/README.md").read_text()

        server.is_down = False
        requests_before = len(server.bodies("/completions"))
        (result,) = guesser.json(*EVALUATE, *remote)

    assert (result["complete"], result["episodes"]) == (True, 25)
    assert len(server.bodies("/completions")) - requests_before < 10


def test_a_watcher_follows_a_run_beyond_the_steps_in_its_own_config(guesser):
    # The watcher's config ends at step 4. The reward holds the run there until step 4 is scored.
    wait_for_score = """
        scored = pathlib.Path("run/eval/rl-step-000004/result.json")
        while step == 4 and not (scored.exists() and time.time() > scored.stat().st_mtime + 3):
            time.sleep(0.05)
    """
    letters.write_reward(guesser.folder, "is_right", before=wait_for_score)
    settings = options(eval={"samples": 1}, run={"keep_checkpoints": 9})

    with guesser.background("eval", "run.toml", "--watch", *settings) as watcher:
        wait_for(lambda: list(guesser.folder.glob("run/eval/sft*/result.json")), watcher)
        guesser("rl", "run.toml", "--set=rl.steps=8", *settings)
        assert watcher.wait() == 0

    assert (guesser.folder / "run/eval/rl-step-000008/result.json").exists()


def test_iterate_resumes_after_a_task_that_failed_in_a_finished_round_has_recovered(guesser):
    folder = guesser.folder
    crash = "if n == 100 and os.path.exists('outage'): os._exit(1)"
    letters.write_reward(folder, "1.0", before=crash)
    write_lines(folder / "train.jsonl", letters.rows(range(100, 112)))
    command = ["iterate", "run.toml", *options(sft={"steps": 2}, eval={"samples": 1})]
    (folder / "outage").touch()

    guesser(*command, "--set=iterate.rounds=1")

    first_round = read_lines(folder / "run/round-1/traces.jsonl")
    assert "q100" not in {each["task_id"] for each in first_round}

    (folder / "outage").unlink()
    guesser(*command, "--set=iterate.rounds=2")
    assert read_lines(folder / "run/round-1/traces.jsonl") == first_round
    assert (folder / "run/round-2/sft/adapter").is_dir()
