"""Rewards and environments receive the same arguments as under TRL's `GRPOTrainer`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
from conftest import options
from own_envs import set_up
from reciting import Reciter
from records import read_lines, user

pytestmark = pytest.mark.slow
REFERENCE = Path(__file__).parent / "reference/trl_rewards.py"
CODE = '''
    import json

    class Shelf:
        def reset(self, **row):
            self.row = row
            self.asked = []
            return " Look it up."

        def find(self, word: str, limit: int) -> list:
            """Finds books.

            Args:
                word: Of the title.
                limit: The most.
            """
            self.asked.append([word, limit])
            # We show the model such blocks' text, and Qwen3's template shows none of a list.
            return [{"type": "text", "text": ""}] * limit

        def count(self, word: str) -> int:
            """Counts books.

            Args:
                word: Of the title.
            """
            return len(word)

    def record(trainer_state, log_metric, log_extra, environments=(), **arguments):
        arguments["trainer_state"] = [trainer_state.global_step, trainer_state.max_steps]
        arguments["environments"] = [vars(each) for each in environments or () if each]
        with open("arguments.jsonl", "a") as log:
            print(json.dumps(arguments), file=log)
        return [len(ids) for ids in arguments["completion_ids"]]
'''


def says(text, thinking="Hm."):
    return f"<think>\n{thinking}\n</think>\n\n{text}<|im_end|>"


def calls(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments})
    return says(f"<tool_call>\n{call}\n</tool_call>")


WITHOUT_TOOLS = [[says("One.")], [says("Two.", "Let me see.")], ["Three.<|im_end|>"]]
WITH_TOOLS = [
    [calls("find", word="7", limit=2), says("Two books.")],
    [calls("count", word="sea"), says("Three.")],
    [says("None.")],
]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_models.make("qwen3_moe", tmp_path_factory.mktemp("qwen"))


def reciting(episodes):
    """A `choose` function for `Reciter` that plays each of these episodes once."""
    first_turns = iter(episode[0] for episode in episodes)

    def choose(prompt, _):
        begun = [episode for episode in episodes if episode[0] in prompt]
        return begun[0][1] if begun else next(first_turns)

    return choose


def by_episode(arguments):
    """Splits a reward's arguments by episode, sorted so that the order of play does not matter."""
    state = arguments.pop("trainer_state")
    columns = {key: values for key, values in arguments.items() if values}
    episodes = [
        dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)
    ]
    return state, sorted(episodes, key=lambda episode: episode["completion_ids"])


@pytest.mark.parametrize(
    ("episodes", "environment"),
    [(WITHOUT_TOOLS, []), (WITH_TOOLS, ["Shelf"])],
    ids=["bare", "tools"],
)
def test_a_reward_function_gets_the_same_arguments_as_in_trl(arc, qwen, episodes, environment):
    env = 'rewards = "mine.py:record"'
    env += "".join(f', class = "mine.py:{name}"' for name in environment)
    row = {"prompt": [user("Which?")], "answer": "two", "extra": {"unit": None, "tags": [1]}}
    set_up(arc, qwen, env, CODE, [row])
    (arc.folder / "turns.json").write_text(json.dumps(episodes))

    subprocess.run([sys.executable, REFERENCE, qwen, *environment], cwd=arc.folder, check=True)
    with Reciter(qwen, reciting(episodes)) as server:
        arc(*server.evaluation(*options(eval={"samples": 3}, rl={"steps": 7})))

    theirs, ours = read_lines(arc.folder / "arguments.jsonl")
    # TRL has no `ending`, and gives no column for the prompt beside `prompts`.
    assert ours.pop("ending") == ["answered"] * 3
    assert ours.pop("prompt") == [row["prompt"]] * 3
    assert by_episode(ours) == by_episode(theirs)


def test_trls_own_rewards_see_the_thinking(arc, qwen):
    set_up(arc, qwen, 'rewards = "trl.rewards:think_format_reward"', "", [{"prompt": [user("Q")]}])
    with Reciter(qwen, reciting(WITHOUT_TOOLS)) as server:
        (result,) = arc.json(*server.evaluation("--set=eval.samples=3"))

    assert result["reward"]["mean"] == pytest.approx(2 / 3)


def test_the_completion_of_a_text_prompt_has_each_turns_thinking_and_no_results(arc, qwen):
    set_up(
        arc, qwen, 'rewards = "mine.py:record", class = "mine.py:Shelf"', CODE, [{"prompt": "Q"}]
    )

    with Reciter(qwen, reciting([[calls("count", word="sea"), says("Three.", "")]])) as server:
        arc(*server.evaluation())
    (arguments,) = read_lines(arc.folder / "arguments.jsonl")

    assert arguments["completions"] == ["<think>\nHm.\n</think>\n\n\nThree."]


def test_a_reward_that_compares_gets_the_whole_group_in_rl(guesser):
    code = "def reward(completions): return [1 / completions.count(each) for each in completions]"
    (guesser.folder / "mine.py").write_text(code)

    guesser("rl", "run.toml", "--set=rl.steps=1")
    episodes = read_lines(guesser.folder / "run/rl/episodes/step-000001.jsonl")
    answers = [(episode["group"], episode["messages"][-1]["content"]) for episode in episodes]
    expected = [1 / answers.count(answer) for answer in answers]

    assert [episode["reward"] for episode in episodes] == pytest.approx(expected)
