"""Users' prompts, tools, classes and rewards, played by a teacher that follows a rule."""

import json
import signal

import arc_train
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from conftest import options, wait_for
from own_envs import RuledTeacher, calling, in_turn, results, set_up
from records import FLIP, assistant, flip_task, read_lines, trace, user, write_lines

COUNTER = """
    import asyncio, os, pathlib, random, time

    class Counter:
        {word}def reset(self, target: int, **row):
            self.total, self.target, self.row = 0, target, row
            return f" Reach {{target}}."

        {word}def add(self, n: int) -> str:
            \"\"\"Adds to the total.

            Args:
                n: How much.
            \"\"\"
            {fault}
            self.total += n
            return self.total

        {word}def get_reward(self):
            return 5 * (self.total == self.target) - 2
"""
CLASS = 'class = "mine.py:Counter", pass_reward = 3'
ROWS = [{"id": f"r{n}", "prompt": "Count.", "target": n} for n in (5, 6, 7)]
ADDS = in_turn([calling("add", n=2)], [calling("add", n="x"), calling("add", n=3)], "Done.")


def counter(fault="", word=""):
    return COUNTER.format(fault=fault, word=word)


def episodes(arc, name="teacher"):
    return {
        each["task_id"]: each for each in read_lines(arc.folder / f"run/eval/{name}/episodes.jsonl")
    }


@pytest.mark.parametrize("word", ["", "async "])
def test_a_class_is_played_distilled_scored_and_solved(arc, tiny, word):
    set_up(arc, tiny, CLASS, counter("print('noise')", word), ROWS)
    with RuledTeacher(ADDS) as teacher:
        (found,) = arc.json(*teacher.command("distill"))
        (result,) = arc.json(*teacher.command("eval"))
        shown = arc(*teacher.command("solve", "rows.jsonl", "--id=r5")).stdout
    assert (found["traces"], found["wrong"]) == (1, 2)
    (kept,) = read_lines(arc.folder / "run/traces.jsonl")
    assert (kept["task_id"], kept["reward"], kept["messages"][0]["content"]) == (
        "r5",
        3,
        "Count. Reach 5.",
    )
    refusal = {"error": "unsupported operand type(s) for +=: 'int' and 'str'"}
    assert results(kept) == ["2", str(refusal), "5"]
    (offered,), (stored,) = teacher.requests[0][1]["tools"], kept["tools"]
    assert offered["function"] | {"return": {"type": "string"}} == stored["function"]
    assert (result["pass_at_1"], result["reward"]["mean"]) == pytest.approx((1 / 3, -1 / 3))
    assert "Counter: 3" in shown and "noise" not in shown
    (plan,) = arc.json("plan", "run.toml")
    assert [each["tasks"] for each in plan["tasks"]] == [3, 0, 3] and plan["sft"]["audit"][
        "kept"
    ] == 1
    assert "`rl.tasks` is missing" in arc.refusal("rl", "run.toml", "--set=rl.start_from=base")


def test_a_row_is_solved_from_python(arc, tiny, monkeypatch):
    set_up(arc, tiny, CLASS, counter(), [])
    monkeypatch.chdir(arc.folder)
    with RuledTeacher(ADDS) as teacher:
        run = arc_train.Run("run.toml", teacher={"url": f"{teacher.url}/v1"})
        episode = run.solve({"target": 5}, checkpoint="teacher")
    assert (episode["messages"][0], episode["reward"]) == (user(" Reach 5."), 3)


def test_an_episode_whose_reset_leaves_no_room_is_left_out_with_a_warning(arc, tiny):
    code = counter().replace("Reach {target}.", "{'1' * 900 * (target == 6)}")
    set_up(arc, tiny, CLASS, code, ROWS)
    rl = {"tasks": "rows.jsonl", "start_from": "base", "steps": 1, "groups": 3, "refills": 0}
    small = options(rl=rl, episode={"max_tokens": 60}, harness={"prompt": "brief"})
    text = arc("rl", "run.toml", *small, "--set=rl.augment=true", status=1).stderr
    assert "an episode of r6 is left out" in text and "ignoring `rl.augment`" in text
    (line,) = read_lines(arc.folder / "run/rl/metrics.jsonl")
    assert (line["episodes"], line["failed_episodes"], line["reward"]) == (16, 8, -2)


def test_reward_functions_get_what_trl_gives_them_and_are_weighed(arc, tiny):
    code = (
        counter()
        + """
    def seen(prompts, completions, completion_ids, environments, log_extra, log_metric, **kwargs):
        assert type(environments[0]) is Counter and kwargs.pop("trainer_state").global_step == 0
        log_extra("all", [repr((prompts, completions, kwargs))])
        log_metric("ids", len(completion_ids[0]))
        return [environments[0].total]

    async def odd(target, **kwargs):
        return [100 if each % 2 else None for each in target]
    """
    )
    rewards = 'rewards = ["mine.py:seen", "mine:odd"], reward_weights = [2, -0.5]'
    rewards += ", own_reward_weight = 3"
    set_up(arc, tiny, f"{CLASS}, {rewards}", code, [])
    rows = [{"id": "a", "prompt": [user("Count.")], "target": 5, "note": None}]
    rows += [{"id": "b", "prompt": [user("Count.")], "target": 6, "note": "x"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), arc.folder / "rows.parquet")
    with RuledTeacher(in_turn([calling("add", n=5)], "Done.")) as teacher:
        arc(*teacher.command("eval", "--set=eval.tasks=rows.parquet"))
    a, b = episodes(arc)["a"], episodes(arc)["b"]
    assert (a["reward"], b["reward"]) == (3 * 3 + 2 * 5 - 50, 3 * -2 + 2 * 5)
    assert b["reward_parts"] == {"Counter": -2, "seen": 5}
    assert a["logged"]["ids"] == len(a["input_ids"]) - a["trained_spans"][0][0]
    call = {"type": "function", "function": {"name": "add", "arguments": {"n": 5}}}
    completion = [
        assistant(calls=[call]),
        {"role": "tool", "name": "add", "content": "5"},
        assistant("Done."),
    ]
    columns = {key: [value] for key, value in rows[0].items()} | {"ending": ["answered"]}
    assert eval(a["logged"]["all"]) == ([[user("Count. Reach 5.")]], [completion], columns)


def test_the_python_tool_is_there_only_if_asked_for_and_cannot_reach_a_rows_fields(arc, tiny):
    code = "def exact(completions, answer):\n    return [completions == answer]"
    rows = [{"id": "q", "question": "6*7?", "answer": "swordfish"}]
    set_up(arc, tiny, 'rewards = "mine.py:exact"', code, rows)
    spying = "import gc; w = 'hsifdrows'[::-1]\n"
    spying += (
        "any(type(x) is dict and x.get('answer') == w for x in [globals(), *gc.get_objects()])"
    )
    cells = [spying, *(f"open({str(arc.folder / name)!r})" for name in ("rows.jsonl", "mine.py"))]
    template = options(harness={"template": r"{{ question }} \boxed{answer} {{{question}}}"})
    with RuledTeacher(in_turn([calling("python", code=cell) for cell in cells], "42")) as teacher:
        arc(*teacher.command("eval", *template))
        assert "there is no tool `python`, nor any other" in results(episodes(arc)["q"])[0]
        arc(*teacher.command("eval", *template, "--set=harness.python=stateful"))
    spied, *opened = results(episodes(arc)["q"])
    assert spied == "False" and all("Error" in each for each in opened)
    assert episodes(arc)["q"]["messages"][0] == user(r"6*7? \boxed{answer} {6*7?}")
    assert "swordfish" not in json.dumps(teacher.requests)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("os.kill(os.getpid(), 11)", "the process of `add` was ended by signal 11"),
        ("time.sleep(600)", "`add` took more than `env.timeout_seconds`"),
    ],
)
def test_a_crash_or_a_hang_costs_its_episode_and_is_no_reward(arc, tiny, fault, said):
    timeout = 2 if "sleep" in fault else 600
    set_up(
        arc,
        tiny,
        f"{CLASS}, timeout_seconds = {timeout}",
        counter(f"if self.target == 6: {fault}"),
        ROWS,
    )
    with RuledTeacher(ADDS) as teacher:
        done = arc(*teacher.command("eval", "--json"), status=1)
    result = json.loads(done.stdout)
    assert not result["complete"]
    assert said in done.stderr and sorted(episodes(arc)) == ["r5", "r7"]
    assert (result["failed"], result["pass_at_1"], result["reward"]["mean"]) == (1, 0.5, 0.5)


def test_a_tool_that_always_ends_python_stops_the_stage_with_its_traceback(arc, tiny):
    set_up(arc, tiny, CLASS, counter("if self.target == 6: raise SystemExit(3)"), ROWS)
    with RuledTeacher(ADDS) as teacher:
        assert "SystemExit: 3" in arc.refusal(*teacher.command("eval"))
    assert not (arc.folder / "run/eval/teacher/result.json").exists()


@pytest.mark.parametrize("most", [3, 6])
def test_episodes_run_at_once_in_processes_that_are_used_again(arc, tiny, most):
    meet = "pathlib.Path(f'pid-{os.getpid()}').touch()\n" + " " * 12
    meet += f"while len(list(pathlib.Path().glob('pid-*'))) < {most}: time.sleep(0.01)"
    rows = [{"prompt": "Count.", "target": n} for n in range(12)]
    set_up(arc, tiny, f"{CLASS}, concurrency = {most}", counter(meet), rows)
    with RuledTeacher(ADDS) as teacher:
        (result,) = arc.json(*teacher.command("eval", "--set=teacher.concurrency=8"))
    assert result["episodes"] == 12 and len(list(arc.folder.glob("pid-*"))) == most


def test_no_worker_outlives_a_killed_command(arc, tiny):
    set_up(arc, tiny, CLASS, counter("os.system('sleep 600')"), ROWS)
    with RuledTeacher(ADDS) as teacher, arc.background(*teacher.command("eval")) as process:
        family = psutil.Process(process.pid).children
        wait_for(lambda: "sleep" in [each.name() for each in family(recursive=True)], process)
        started = family(recursive=True)
        process.send_signal(signal.SIGKILL)
        wait_for(
            lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in started)
        )


def test_a_groups_episodes_share_a_random_start_and_an_edit_of_the_code_plays_them_again(arc, tiny):
    code = counter().replace("Reach {target}", "{random.random()}")
    set_up(arc, tiny, CLASS, code, ROWS)
    with RuledTeacher(in_turn("Done.")) as teacher:
        for text, lines in [(code, 6), (code, 6), (code.replace("- 2", "- 1"), 12)]:
            set_up(arc, tiny, CLASS, text, ROWS)
            (result,) = arc.json(*teacher.command("eval", "--set=eval.samples=2"))
            played = read_lines(arc.folder / "run/eval/teacher/episodes.jsonl")
            assert len(played) == lines
    assert len({each["messages"][0]["content"] for each in played}) == 3
    assert result["reward"]["mean"] == -1


def test_an_edit_of_a_module_that_the_reward_imports_scores_the_episodes_again(arc, tiny):
    code = "from prices import PRICE\ndef pay(): return [PRICE]"
    set_up(arc, tiny, 'rewards = "mine.py:pay"', code, ROWS)
    with RuledTeacher(in_turn("Done.")) as teacher:
        for price in (1, 25):
            (arc.folder / "prices.py").write_text(f"PRICE = {price}")
            (result,) = arc.json(*teacher.command("eval"))
            assert result["reward"]["mean"] == price


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("class Counter", "class Other", "cannot load mine.py:Counter"),
        ("import asyncio", "import no_such_module", "No module named 'no_such_module'"),
        ("import asyncio", "import os; os._exit(1); import asyncio", "ended Python"),
        ("def reset", "def _reset", "the class Counter has no `reset`"),
        ("def get_reward", "def _get_reward", "mine.py:Counter has no `get_reward`"),
        ("get_reward(self)", "get_reward(self, answer)", "`Counter.get_reward` needs `answer`"),
        (
            "target: int, **",
            "targt: int, **",
            "needs `targt`, and task r5 has no such field\nhint: did you mean `target`",
        ),
        ("n: int", "n", "the tool `Counter.add` has no type hint for `n`"),
        ("n: How", "m: How", "the tool `Counter.add` does not describe `n`"),
        (
            "class Counter:",
            "class Counter:\n        def help(self): pass",
            "`Counter.help` has no docstring",
        ),
        (
            "class Counter:",
            "class Counter:\n        def __init__(self, size): pass",
            "Counter needs the argument `size`",
        ),
        (
            "class Counter:",
            "class Counter:\n        def __init__(self): 1 / 0",
            "ZeroDivisionError",
        ),
    ],
)
def test_a_class_that_does_not_fit_is_named_before_any_weights_are_read(
    arc, tiny, old, new, expected
):
    for name in ("config.json", "tokenizer.json"):
        (arc.folder / name).write_bytes((tiny / name).read_bytes())
    set_up(arc, arc.folder, CLASS, counter().replace(old, new), ROWS)
    assert expected in arc.refusal(
        "rl", "run.toml", *options(rl={"tasks": "rows.jsonl", "start_from": "base"})
    )


@pytest.mark.parametrize(
    ("setting", "rows", "expected"),
    [
        ("env.kind=puzzles", ROWS, "`env.class` needs another `kind`"),
        ("env.reward_weights=0.5", ROWS, "`env.reward_weights` is not as long as `rewards`"),
        ("env.timeout_seconds=0", ROWS, "`env.timeout_seconds` cannot be 0"),
        ("harness.legend=true", ROWS, "has an option of puzzles"),
        ("harness.personas=[critic]", ROWS, "`critic` is none of analyst"),
        ("harness.template={{goal}}", ROWS, "row r5 has no `goal`"),
        ("harness.tools=mine.py:time", ROWS, "mine.py:time cannot be called"),
        ("eval.tasks=arc-agi-1", ROWS, 'env = "puzzles"'),
        ('eval.tasks={source="rows.jsonl", env="other"}', ROWS, "there is no `[envs.other]`"),
        ('eval.tasks={source="rows.jsonl", weight=2}', ROWS, "only entries of `rl.tasks`"),
        ("run.seed=0", [], "rows.jsonl holds no rows"),
        ("run.seed=0", [ROWS[0], 5], "rows.jsonl:2: the row is no object"),
        ("run.seed=0", [ROWS[0]] * 2, "row r5 stands twice"),
        ("run.seed=0", [{"prompt": [assistant("Hi.")]}], "ends with the assistant's turn"),
    ],
)
def test_bad_settings_and_rows_are_named(arc, tiny, setting, rows, expected):
    set_up(arc, tiny, CLASS, counter(), rows)
    assert expected in arc.refusal("plan", "run.toml", f"--set={setting}")


def test_evaluation_rows_are_found_among_training_rows_and_traces(arc, tiny):
    set_up(arc, tiny, CLASS, counter() + "\n    def one(**_): return [1]", ROWS)
    strict = ["run.toml", *options(eval={"overlaps": "refuse", "tasks": "held.jsonl"})]
    # All have one prompt, which says nothing of the task.
    write_lines(arc.folder / "held.jsonl", [{"target": 8, "prompt": "Count."}])
    arc("plan", *strict)
    write_lines(arc.folder / "held.jsonl", [{"target": 6, "prompt": "Count.", "more": None}])
    assert "1 tasks of `distill.tasks` overlap `eval.tasks`, such as r6 as held-1" in arc.refusal(
        "plan", *strict
    )

    rows = [{"prompt": text, "source": "a"} for text in ("What is 2+2?", "What is 2+3?")]
    set_up(arc, tiny, 'rewards = "mine.py:one"', "def one(): return [1]", rows)
    write_lines(arc.folder / "held.jsonl", [{"prompt": [user("what is  2+3?\n")], "source": "b"}])
    assert "rows-2 as held-1" in arc.refusal("plan", *strict)
    write_lines(
        arc.folder / "traces.jsonl", [trace(user(row["prompt"]), assistant("5")) for row in rows]
    )
    assert "1 tasks of the traces overlap" in arc.refusal(
        "sft", *strict, "--set=sft.data=traces.jsonl"
    )
    (plan,) = arc.json(
        "plan", *strict, "--set=sft.data=traces.jsonl", "--set=eval.overlaps=exclude"
    )
    assert (plan["tasks"][0]["tasks"], plan["sft"]["audit"]["dropped"]) == (
        1,
        {"evaluation task": 1},
    )


VIEW = '''
def view(index: int, *, task) -> str:
    """Shows a test pair.

    Args:
        index: Which.
    """
    return task["test"][index]

def wide(test, attempt, **_):
    return [10 * len(test[0][0]["output"][0]) * attempt[0]["train_fit"]]
'''
OWN = {"system": "Be brief.", "template": "Flip:\n{{grids}}", "tools": ["mine.py:view"]}


def test_a_harness_and_a_reward_of_ones_own_hold_for_puzzles_in_every_stage(arc, tiny):
    set_up(arc, tiny, 'rewards = "mine.py:wide"', VIEW, [{"id": "t", **flip_task()}])
    own = options(harness=OWN, env={"kind": "puzzles"})
    with RuledTeacher(
        in_turn([calling("view", index=0), calling("python", code="1")], FLIP)
    ) as teacher:
        arc(*teacher.command("distill", *own))
        (result,) = arc.json(*teacher.command("eval", *own))
        (solved,) = arc.json(*teacher.command("solve", "rows.jsonl", *own))
    assert (result["score"], result["reward"]["mean"]) == (1, 31)
    with RuledTeacher(in_turn(FLIP)) as seeing:
        arc(*seeing.command("solve", "rows.jsonl", *own, "--set=teacher.images=true"))
    shown = seeing.requests[0][1]["messages"][1]["content"]
    assert [part["type"] for part in shown] == ["text", "image_url", "image_url"]
    assert "harness" not in arc("sft", "run.toml", *own, "--set=sft.steps=1").stderr
    rl = options(rl={"tasks": "rows.jsonl", "steps": 1, "groups": 1, "group_size": 2, "refills": 0})
    rl += options(episode={"max_tokens": 1400, "answer_tokens": 8})
    assert "another" not in arc("rl", *rl, status=1).stderr
    played = read_lines(arc.folder / "run/rl/episodes/step-000001.jsonl")[0]
    grids = "train0_inp 1x2\n12\ntrain0_out 1x2\n21\ntest0_inp 1x3\n120"
    for episode in [
        *read_lines(arc.folder / "run/traces.jsonl"),
        episodes(arc)["t"],
        solved,
        played,
    ]:
        assert episode["messages"][:2] == [
            {"role": "system", "content": "Be brief."},
            user(f"Flip:\n{grids}"),
        ]
        assert [each["function"]["name"] for each in episode["tools"]] == ["python", "view"]
        assert episode is played or results(episode) == ["{'input': [[1, 2, 0]]}", "1"]
    record = json.loads((arc.folder / "run/sft/adapter/arc_train.json").read_text())
    assert (
        record["harness"]["system"] == "Be brief."
        and record["preambles"][0]["tools"] == played["tools"]
    )


def test_rl_names_how_its_prompt_differs_from_that_of_foreign_traces(arc, tiny):
    set_up(arc, tiny, CLASS, counter(), ROWS)
    tools = [{"type": "function", "function": {"name": name}} for name in ("add", "search")]
    system = {"role": "system", "content": "You count."}
    write_lines(
        arc.folder / "traces.jsonl", [trace(system, user("Go."), assistant("5"), tools=tools)]
    )
    arc("sft", "run.toml", *options(sft={"data": "traces.jsonl", "steps": 1}))
    rl = options(rl={"tasks": "rows.jsonl", "steps": 1, "groups": 1, "group_size": 2, "refills": 0})
    text = arc(
        "rl", *rl, "--set=episode.max_tokens=900", "--set=episode.answer_tokens=8", status=1
    ).stderr
    assert 'the system prompt is "You count." there and none here' in text
    assert "the tool `search` is only there; the tool `add` has another schema" in text


def test_rl_mixes_puzzles_and_rows_by_weight_with_a_curve_for_each(after_sft):
    arc = after_sft
    code = "def late(trainer_state, completion_ids): return [trainer_state.global_step - 5]"
    (arc.folder / "mine.py").write_text(code)
    write_lines(arc.folder / "rows.jsonl", [{"prompt": f"Say {n}."} for n in range(50)])
    with (arc.folder / "run.toml").open("a") as config:
        config.write('envs.say = { kind = "python", rewards = "mine.py:late", concurrency = 3 }\n')
    tasks = 'rl.tasks=[{source="tasks.jsonl", env="puzzles", weight=3}, '
    tasks += '{source="rows.jsonl", env="say"}]'
    small = options(
        rl={"steps": 2, "groups": 40, "group_size": 2, "refills": 0},
        sampler={"deterministic": True},
    )
    arc("rl", "run.toml", f"--set={tasks}", *small, "--set=episode.max_tokens=200")
    played = [
        each for path in (arc.folder / "run/rl/episodes").iterdir() for each in read_lines(path)
    ]
    # A quarter of 80 groups, within four standard deviations. By their number it would be 77.
    assert 4 <= sum(each["env"] == "say" for each in played) / 2 <= 36
    lines = read_lines(arc.folder / "run/rl/metrics.jsonl")
    assert [(line["reward/late"], line["env/say"]) for line in lines] == [(-5, -5), (-4, -4)]
    assert all(0 < line["env/puzzles"] < 1 for line in lines)
    assert "resuming after step 2" in arc("rl").stderr
