"""Hints: episodes of RL that start from the first part of a known solution."""

import json
from pathlib import Path

import pytest
from coin_flip import PROMPT, SEED, weights
from conftest import COMMAND, options
from family_tokenizers import FAMILIES, write_tokenizer
from own_envs import calling, fitted_model, results, set_up
from records import (
    FLIP,
    KEEP,
    assistant,
    call,
    flip_task,
    read_lines,
    tool,
    trace,
    user,
    write_lines,
)
from sampling_server import SamplingServer
from tokenizers import Tokenizer
from transformers import Qwen3Config, Qwen3ForCausalLM

DOORS = Path(__file__).parents[1] / "examples/doors.py"
CONFIG = """
run = {{ dir = "run", seed = {seed} }}
model = {{ name = "model", dtype = "fp32" }}
lora.rank = 16
harness.prompt = "brief"
episode = {{ max_tokens = 256, answer_tokens = 40 }}
sampler.deterministic = true
sft = {{ data = "traces.jsonl", steps = 200, batch_size = 6, learning_rate = 3e-3 }}
eval = {{ tasks = "tasks.jsonl", samples = 8, temperature = 1.0, overlaps = "allow" }}

[rl]
tasks = "tasks.jsonl"
steps = 4
groups = 2
refills = 0
learning_rate = 1e-4
checkpoint_every = 1
hints = {{ traces = "solved.jsonl", first_share = 1 }}
"""
COLOURS = [(1, 2), (3, 4)]
UNSOLVABLE = {"input": [[1, 2, 0]], "output": [[9]]}
SETTING = assistant("", "Set.", [call("x = 6")])
READING = assistant("", "Read.", [call("x * 7")])


def prompt(colours):
    return user(PROMPT.format(*colours))


def solution(colours, **metadata):
    """Its stored results are not those that its calls give."""
    turns = [SETTING, tool("stale"), READING, tool("stale"), assistant(FLIP)]
    return trace(prompt(colours), *turns, **metadata)


@pytest.fixture(scope="module")
def stuck_run(module_arc, tiny):
    """A student that answers wrongly at once. If it has made a first call, though, it makes a
    second one, and then answers rightly half of the time."""
    arc = module_arc
    traces = []
    for colours in COLOURS:
        given = [prompt(colours), SETTING, tool("")]
        traces += [trace(prompt(colours), assistant(KEEP))]
        for answer in (FLIP, KEEP):
            completion = [READING, tool("42"), assistant(answer)]
            traces += [{"prompt": given, "completion": completion}]

    fitted_model(arc.folder / "model", tiny, traces)
    (arc.folder / "run.toml").write_text(CONFIG.format(seed=SEED))
    write_lines(arc.folder / "traces.jsonl", traces)
    write_lines(arc.folder / "tasks.jsonl", [flip_task(*colours) for colours in COLOURS])
    write_lines(arc.folder / "solved.jsonl", [solution(colours) for colours in COLOURS])
    arc("sft", "run.toml")
    return arc


def in_folder(name):
    return options(run={"dir": name}, rl={"start_from": "run/sft/adapter"})


def episodes_of(arc, name, step):
    return read_lines(arc.folder / f"{name}/rl/episodes/step-{step:06}.jsonl")


def metrics_of(arc, name):
    return read_lines(arc.folder / f"{name}/rl/metrics.jsonl")


def decode(arc, ids):
    return Tokenizer.from_file(str(arc.folder / "model/tokenizer.json")).decode(ids, False)


def given_text(arc, episode):
    """All that comes before the first trained token."""
    return decode(arc, episode["input_ids"][: episode["trained_spans"][0][0]])


def test_failing_tasks_get_hints_that_run_live_and_are_neither_trained_nor_counted(stuck_run):
    arc = stuck_run
    arc("rl", "run.toml", *in_folder("whole"), "--set=rl.steps=2")

    first, second = metrics_of(arc, "whole")
    assert (first["reward"], first["hinted_groups"], first["changed_hints"]) == (0, 0, 2)
    assert (second["reward"], second["hinted_groups"], second["hint_share"]) == (None, 2, 1)

    episodes = episodes_of(arc, "whole", 2)
    assert second["hinted_reward"] == sum(each["reward"] for each in episodes) / 16
    assert second["mixed_groups"] > 0
    assert second["sampler_gap"] < 1e-4
    for episode in episodes:
        # The second call can read `x` only if the first has really run.
        assert results(episode)[1] == "42"
        assert "x * 7" in given_text(arc, episode)
        assert "```" not in given_text(arc, episode)
        assert episode["hint_tokens"] > 0

    spans = [span for each in episodes if each["trained"] for span in each["trained_spans"]]
    assert second["trained_tokens"] == sum(end - start for start, end in spans)

    arc("report", "whole")
    arc("eval", "run.toml", *in_folder("whole"), "--checkpoint=rl")
    for episode in read_lines(arc.folder / "whole/eval/rl/episodes.jsonl"):
        assert "Set." not in given_text(arc, episode)


def test_a_hint_may_end_inside_a_turn_which_the_student_finishes(stuck_run):
    arc = stuck_run
    settings = options(rl={"steps": 2}, **{"rl.hints": {"first_share": 0.75}})
    arc("rl", "run.toml", *in_folder("part"), *settings)

    episodes = episodes_of(arc, "part", 2)
    for episode in episodes:
        assert "Read." in given_text(arc, episode)
        assert given_text(arc, episode).count("</tool_call>") == 1
    assert sum(results(episode)[1:] == ["42"] for episode in episodes) > len(episodes) / 2
    assert metrics_of(arc, "part")[1]["sampler_gap"] < 1e-4


def test_hints_work_on_servers_that_sample_ahead_of_the_trainer(stuck_run):
    arc = stuck_run
    with SamplingServer(arc.folder / "model") as server:
        servers = options(servers={"api": "vllm", "urls": server.url, "staleness": 1})
        settings = options(sampler={"deterministic": False}, rl={"steps": 5})
        arc("rl", "run.toml", *in_folder("served"), *servers, *settings)

    hinted = [step for step in metrics_of(arc, "served") if step["hinted_groups"]]
    assert any(step["mixed_groups"] for step in hinted)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hint_has_the_tokens_that_sft_gives_its_solution_in_every_chat_format(arc, family):
    model = arc.folder / "model"
    vocab_size = write_tokenizer(family, model)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    config = Qwen3Config(
        vocab_size=vocab_size, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    Qwen3ForCausalLM(config).save_pretrained(model)

    (arc.folder / "run.toml").write_text(CONFIG.format(seed=SEED))
    write_lines(arc.folder / "tasks.jsonl", [flip_task(*COLOURS[0])])
    turns = [
        assistant("", "Look.", [call("6 * 7")]),
        tool("42"),
        assistant(FLIP, "It is a mirror image"),
    ]
    write_lines(arc.folder / "solved.jsonl", [trace(prompt(COLOURS[0]), *turns)])
    settings = options(
        rl={"steps": 2, "groups": 1, "start_from": "base"}, episode={"max_tokens": 400}
    )

    assert "no hint gave a mixed group" in arc("rl", "run.toml", *settings, status=1).stderr

    (sample,) = arc.json("mask", "solved.jsonl", "--model=model")
    for episode in episodes_of(arc, "run", 2):
        given = episode["input_ids"][: episode["trained_spans"][0][0]]
        assert given == sample["input_ids"][: len(given)]
        assert "42" in given_text(arc, episode)
        assert given_text(arc, episode).endswith("It is a mirror image")


def test_without_hints_the_same_run_stops(stuck_run):
    no_hints = [*in_folder("plain"), "--set=rl.hints.traces=[]"]
    assert "nothing to reinforce" in stuck_run("rl", "run.toml", *no_hints, status=1).stderr


def test_a_hinted_group_is_not_augmented(stuck_run):
    arc = stuck_run
    arc("rl", "run.toml", *in_folder("augmented"), *options(rl={"steps": 2, "augment": True}))

    originals = [prompt(pair) for pair in COLOURS]
    hinted = [each for each in episodes_of(arc, "augmented", 2) if "hint_tokens" in each]
    assert hinted
    assert all(episode["messages"][0] in originals for episode in hinted)
    assert any(each["messages"][0] not in originals for each in episodes_of(arc, "augmented", 1))


def test_a_resumed_run_keeps_its_hints(stuck_run):
    arc = stuck_run
    arc("rl", "run.toml", *in_folder("resumed"))
    unbroken = weights(arc.folder / "resumed/rl")

    arc("rl", "run.toml", *in_folder("resumed"), "--from-step=2")

    assert weights(arc.folder / "resumed/rl").equal(unbroken)
    assert metrics_of(arc, "resumed")[2]["hinted_groups"] > 0


def test_a_call_that_tries_the_answer_out_is_never_given_nor_are_the_solutions_readable(stuck_run):
    arc = stuck_run
    program = FLIP.removeprefix("```python\n").removesuffix("\n```")
    peeking = assistant("", "", [call(f"open('{arc.folder}/trying.jsonl').read()")])
    trying = assistant("", f"It must be {program}", [call(f"{program}\ntransform(train0_inp)")])
    turns = [SETTING, tool(""), peeking, tool(""), trying, tool(""), assistant(FLIP)]
    write_lines(arc.folder / "trying.jsonl", [trace(prompt(pair), *turns) for pair in COLOURS])
    settings = options(rl={"steps": 2}, episode={"max_tokens": 900})

    line = ["rl", "run.toml", *in_folder("trying"), *settings, "--set=rl.hints.traces=trying.jsonl"]
    # Whether the student gets anywhere from this hint does not matter.
    arc.run([str(COMMAND), *line], {})

    for episode in episodes_of(arc, "trying", 2):
        assert given_text(arc, episode).endswith("It must be")
        assert "Error" in results(episode)[1]


def test_hints_that_never_help_stop_the_run_once_they_have_stopped_changing(stuck_run):
    arc = stuck_run
    write_lines(arc.folder / "hard.jsonl", [flip_task(1, 2) | {"test": [UNSOLVABLE]}])
    settings = options(rl={"tasks": "hard.jsonl", "steps": 20, "groups": 1})
    settings += options(**{"rl.hints": {"first_share": 0.25}})

    stderr = arc("rl", "run.toml", *in_folder("hopeless"), *settings, status=1).stderr

    assert "no hint gave a mixed group" in stderr
    shares = [step["hint_share"] for step in metrics_of(arc, "hopeless")]
    assert shares == [None, 0.25, 0.5, 0.75, 1, 1]


@pytest.mark.parametrize("command", ["rl", "plan"])
def test_traces_that_give_no_hint_are_refused_with_the_reasons(stuck_run, command):
    useless = [
        solution((8, 9)),
        solution(COLOURS[0], reward=0),
        trace(prompt(COLOURS[1]), assistant(FLIP)),
    ]
    write_lines(stuck_run.folder / "useless.jsonl", useless)

    def refusal(path):
        return stuck_run.refusal(
            command, "run.toml", *in_folder("none"), f"--set=rl.hints.traces={path}"
        )

    text = refusal("useless.jsonl")
    for reason in ["not of a training task", "failed episode", "nothing before the answer"]:
        assert f"1 traces left out ({reason})" in text
    assert "missing.jsonl" in refusal("missing.jsonl")


def test_a_users_environment_gets_hints_without_its_last_action_and_none_if_held_out(arc, tiny):
    row = {"id": "room", "prompt": "Find the clock.", "prize": "left"}
    # The cold start does not see this row, so it is the one that RL holds out.
    unseen = {"id": "hall", "prompt": "Find the bell.", "prize": "left"}
    listening = [assistant(calls=[calling("listen")]), tool("It ticks behind the left door.")]

    def opening(door):
        return [assistant(calls=[calling("open", door=door)]), tool("It is open."), assistant("Ok")]

    # The student gives up, unless it has listened. It then opens one of two doors.
    traces = [trace(user(row["prompt"]), assistant("No"))]
    for door in ("left", "right"):
        traces += [{"prompt": [user(row["prompt"]), *listening], "completion": opening(door)}]
    model = fitted_model(arc.folder / "model", tiny, traces)
    set_up(arc, model, f"class = {json.dumps(f'{DOORS}:Doors')}", "", [row, unseen])
    write_lines(arc.folder / "traces.jsonl", traces)
    solved = [trace(user(each["prompt"]), *listening, *opening("left")) for each in (row, unseen)]
    write_lines(arc.folder / "solved.jsonl", solved)
    write_lines(arc.folder / "eval.jsonl", [{"prompt": "Find the key.", "prize": "left"}])
    settings = options(
        run={"seed": SEED},
        harness={"prompt": "brief"},
        eval={"tasks": "eval.jsonl"},
        sft={"data": "traces.jsonl", "steps": 200, "batch_size": 3, "learning_rate": 3e-3},
        rl={"tasks": "rows.jsonl", "steps": 2, "groups": 1, "group_size": 24, "refills": 0},
        **{"rl.hints": {"traces": "solved.jsonl", "first_share": 1}},
    )
    arc("sft", "run.toml", *settings)

    stderr = arc("rl", "run.toml", *settings, "--set=rl.validation=0.5").stderr

    assert "a solution of 1 of 1 tasks; 1 traces left out (not of a training task)" in stderr
    first, second = metrics_of(arc, "run")
    assert first["reward"] == 0
    assert 0 < second["hinted_reward"] < 1
    for episode in episodes_of(arc, "run", 2):
        assert "It ticks behind the left door." in given_text(arc, episode)
        assert given_text(arc, episode).count("<tool_call>") == 1
