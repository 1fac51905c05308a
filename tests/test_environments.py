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
        {keyword}def reset(self, target: int, **row):
            self.total, self.target, self.row = 0, target, row
            return f" Reach {{target}}."

        {keyword}def add(self, n: int) -> str:
            \"\"\"Adds to the total.

            Args:
                n: How much.
            \"\"\"
            {fault}
            self.total += n
            return self.total

        {keyword}def get_reward(self):
            return 5 * (self.total == self.target) - 2
"""
CLASS = 'class = "mine.py:Counter", pass_reward = 3'
ROWS = [{"id": f"r{n}", "prompt": "Count.", "target": n} for n in (5, 6, 7)]
ADDS = in_turn([calling("add", n=2)], [calling("add", n="x"), calling("add", n=3)], "Done.")


def counter(fault="", keyword=""):
    """The source of `Counter`. `fault` runs inside `add`, and `keyword` precedes each `def`."""
    return COUNTER.format(fault=fault, keyword=keyword)


def episodes_by_task(arc, name="teacher"):
    episodes = read_lines(arc.folder / f"run/eval/{name}/episodes.jsonl")
    return {each["task_id"]: each for each in episodes}


@pytest.mark.parametrize("keyword", ["", "async "])
def test_a_class_is_played_distilled_scored_and_solved(arc, tiny, keyword):
    set_up(arc, tiny, CLASS, counter("print('noise')", keyword), ROWS)

    with RuledTeacher(ADDS) as teacher:
        (distilled,) = arc.json(*teacher.command("distill"))
        (result,) = arc.json(*teacher.command("eval"))
        shown = arc(*teacher.command("solve", "rows.jsonl", "--id=r5")).stdout

    assert distilled["traces"] == 1
    assert distilled["wrong"] == 2

    (kept,) = read_lines(arc.folder / "run/traces.jsonl")
    assert kept["task_id"] == "r5"
    assert kept["reward"] == 3
    assert kept["messages"][0]["content"] == "Count. Reach 5."

    refusal = {"error": "unsupported operand type(s) for +=: 'int' and 'str'"}
    assert results(kept) == ["2", str(refusal), "5"]

    (offered,) = teacher.requests[0][1]["tools"]
    (stored,) = kept["tools"]
    assert offered["function"] | {"return": {"type": "string"}} == stored["function"]
    assert (result["pass_at_1"], result["reward"]["mean"]) == pytest.approx((1 / 3, -1 / 3))
    assert "Counter: 3" in shown
    assert "noise" not in shown

    (plan,) = arc.json("plan", "run.toml")
    assert [each["tasks"] for each in plan["tasks"]] == [3, 0, 3]
    assert plan["sft"]["audit"]["kept"] == 1
    assert "`rl.tasks` is missing" in arc.refusal("rl", "run.toml", "--set=rl.start_from=base")


def test_a_row_is_solved_from_python(arc, tiny, monkeypatch):
    set_up(arc, tiny, CLASS, counter(), [])
    monkeypatch.chdir(arc.folder)
    with RuledTeacher(ADDS) as teacher:
        run = arc_train.Run("run.toml", teacher={"url": f"{teacher.url}/v1"})
        episode = run.solve({"target": 5}, checkpoint="teacher")

    assert episode["messages"][0] == user(" Reach 5.")
    assert episode["reward"] == 3


def test_an_episode_whose_reset_leaves_no_room_is_left_out_with_a_warning(arc, tiny):
    code = counter().replace("Reach {target}.", "{'1' * 900 * (target == 6)}")
    set_up(arc, tiny, CLASS, code, ROWS)
    rl = {"tasks": "rows.jsonl", "start_from": "base", "steps": 1, "groups": 3, "refills": 0}
    small = options(rl=rl, episode={"max_tokens": 60}, harness={"prompt": "brief"})

    text = arc("rl", "run.toml", *small, "--set=rl.augment=true", status=1).stderr

    assert "an episode of r6 is left out" in text
    assert "ignoring `rl.augment`" in text

    (line,) = read_lines(arc.folder / "run/rl/metrics.jsonl")
    assert line["episodes"] == 16
    assert line["failed_episodes"] == 8
    assert line["reward"] == -2


def test_reward_functions_get_trls_arguments_and_are_weighted(arc, tiny):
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

    a = episodes_by_task(arc)["a"]
    b = episodes_by_task(arc)["b"]
    assert a["reward"] == 3 * 3 + 2 * 5 - 50
    assert b["reward"] == 3 * -2 + 2 * 5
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
    # The cell spells the answer backwards, so that no request to the teacher contains it.
    find_answer = (
        "import gc; w = 'hsifdrows'[::-1]\n"
        "any(type(x) is dict and x.get('answer') == w for x in [globals(), *gc.get_objects()])"
    )
    open_files = [f"open({str(arc.folder / name)!r})" for name in ("rows.jsonl", "mine.py")]
    cells = [find_answer, *open_files]
    template = options(harness={"template": r"{{ question }} \boxed{answer} {{{question}}}"})

    with RuledTeacher(in_turn([calling("python", code=cell) for cell in cells], "42")) as teacher:
        arc(*teacher.command("eval", *template))
        assert "there is no tool `python`, nor any other" in results(episodes_by_task(arc)["q"])[0]
        arc(*teacher.command("eval", *template, "--set=harness.python=stateful"))

    answer_found, *opened = results(episodes_by_task(arc)["q"])
    assert answer_found == "False"
    assert all("Error" in each for each in opened)
    assert episodes_by_task(arc)["q"]["messages"][0] == user(r"6*7? \boxed{answer} {6*7?}")
    assert "swordfish" not in json.dumps(teacher.requests)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("os.kill(os.getpid(), 11)", "the process of `add` was ended by signal 11"),
        ("time.sleep(600)", "`add` took more than `env.timeout_seconds`"),
    ],
)
def test_a_crash_or_a_hang_fails_its_episode_and_does_not_count_as_a_reward(
    arc, tiny, fault, expected
):
    timeout = 2 if "sleep" in fault else 600
    code = counter(f"if self.target == 6: {fault}")
    set_up(arc, tiny, f"{CLASS}, timeout_seconds = {timeout}", code, ROWS)

    with RuledTeacher(ADDS) as teacher:
        done = arc(*teacher.command("eval", "--json"), status=1)

    result = json.loads(done.stdout)
    assert not result["complete"]
    assert expected in done.stderr
    assert sorted(episodes_by_task(arc)) == ["r5", "r7"]
    assert result["failed"] == 1
    assert result["pass_at_1"] == 0.5
    assert result["reward"]["mean"] == 0.5


def test_a_tool_that_always_exits_stops_the_stage_with_its_traceback(arc, tiny):
    set_up(arc, tiny, CLASS, counter("if self.target == 6: raise SystemExit(3)"), ROWS)

    with RuledTeacher(ADDS) as teacher:
        assert "SystemExit: 3" in arc.refusal(*teacher.command("eval"))

    assert not (arc.folder / "run/eval/teacher/result.json").exists()


@pytest.mark.parametrize("concurrency", [3, 6])
def test_episodes_run_concurrently_in_reused_processes(arc, tiny, concurrency):
    # Each call of `add` waits until `concurrency` different processes have called it.
    barrier = "pathlib.Path(f'pid-{os.getpid()}').touch()\n" + " " * 12
    barrier += f"while len(list(pathlib.Path().glob('pid-*'))) < {concurrency}: time.sleep(0.01)"
    rows = [{"prompt": "Count.", "target": n} for n in range(12)]
    set_up(arc, tiny, f"{CLASS}, concurrency = {concurrency}", counter(barrier), rows)

    with RuledTeacher(ADDS) as teacher:
        (result,) = arc.json(*teacher.command("eval", "--set=teacher.concurrency=8"))

    assert result["episodes"] == 12
    assert len(list(arc.folder.glob("pid-*"))) == concurrency


def test_no_worker_outlives_a_killed_command(arc, tiny):
    set_up(arc, tiny, CLASS, counter("os.system('sleep 600')"), ROWS)
    with RuledTeacher(ADDS) as teacher, arc.background(*teacher.command("eval")) as process:
        children = psutil.Process(process.pid).children
        wait_for(lambda: "sleep" in [each.name() for each in children(recursive=True)], process)
        started = children(recursive=True)
        process.send_signal(signal.SIGKILL)
        wait_for(
            lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in started)
        )


def test_a_groups_episodes_share_a_random_start_and_an_edit_of_the_code_plays_them_again(arc, tiny):
    code = counter().replace("Reach {target}", "{random.random()}")
    set_up(arc, tiny, CLASS, code, ROWS)

    with RuledTeacher(in_turn("Done.")) as teacher:
        for text, episode_count in [(code, 6), (code, 6), (code.replace("- 2", "- 1"), 12)]:
            set_up(arc, tiny, CLASS, text, ROWS)
            (result,) = arc.json(*teacher.command("eval", "--set=eval.samples=2"))
            played = read_lines(arc.folder / "run/eval/teacher/episodes.jsonl")
            assert len(played) == episode_count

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
def test_an_invalid_class_is_refused_before_any_weights_are_read(arc, tiny, old, new, expected):
    for name in ("config.json", "tokenizer.json"):
        (arc.folder / name).write_bytes((tiny / name).read_bytes())
    set_up(arc, arc.folder, CLASS, counter().replace(old, new), ROWS)
    settings = options(rl={"tasks": "rows.jsonl", "start_from": "base"})

    assert expected in arc.refusal("rl", "run.toml", *settings)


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
    # All rows share one prompt, so the prompt alone does not make an overlap.
    write_lines(arc.folder / "held.jsonl", [{"target": 8, "prompt": "Count."}])

    arc("plan", *strict)
    write_lines(arc.folder / "held.jsonl", [{"target": 6, "prompt": "Count.", "more": None}])
    refusal = arc.refusal("plan", *strict)

    assert "1 tasks of `distill.tasks` overlap `eval.tasks`, such as r6 as held-1" in refusal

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
    assert plan["tasks"][0]["tasks"] == 1
    assert plan["sft"]["audit"]["dropped"] == {"evaluation task": 1}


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
OWN_HARNESS = {"system": "Be brief.", "template": "Flip:\n{{grids}}", "tools": ["mine.py:view"]}


def test_a_users_harness_and_reward_apply_to_puzzles_in_every_stage(arc, tiny):
    set_up(arc, tiny, 'rewards = "mine.py:wide"', VIEW, [{"id": "t", **flip_task()}])
    own = options(harness=OWN_HARNESS, env={"kind": "puzzles"})
    turns = in_turn([calling("view", index=0), calling("python", code="1")], FLIP)

    with RuledTeacher(turns) as teacher:
        arc(*teacher.command("distill", *own))
        (result,) = arc.json(*teacher.command("eval", *own))
        (solved,) = arc.json(*teacher.command("solve", "rows.jsonl", *own))

    assert result["score"] == 1
    assert result["reward"]["mean"] == 31

    with RuledTeacher(in_turn(FLIP)) as vision_teacher:
        arc(*vision_teacher.command("solve", "rows.jsonl", *own, "--set=teacher.images=true"))

    shown = vision_teacher.requests[0][1]["messages"][1]["content"]
    assert [part["type"] for part in shown] == ["text", "image_url", "image_url"]
    assert "harness" not in arc("sft", "run.toml", *own, "--set=sft.steps=1").stderr

    rl = options(rl={"tasks": "rows.jsonl", "steps": 1, "groups": 1, "group_size": 2, "refills": 0})
    rl += options(episode={"max_tokens": 1400, "answer_tokens": 8})
    assert "another" not in arc("rl", *rl, status=1).stderr

    played = read_lines(arc.folder / "run/rl/episodes/step-000001.jsonl")[0]
    grids = "train0_inp 1x2\n12\ntrain0_out 1x2\n21\ntest0_inp 1x3\n120"
    distilled = read_lines(arc.folder / "run/traces.jsonl")
    for episode in [*distilled, episodes_by_task(arc)["t"], solved, played]:
        assert episode["messages"][:2] == [
            {"role": "system", "content": "Be brief."},
            user(f"Flip:\n{grids}"),
        ]
        assert [each["function"]["name"] for each in episode["tools"]] == ["python", "view"]
        assert episode is played or results(episode) == ["{'input': [[1, 2, 0]]}", "1"]

    record = json.loads((arc.folder / "run/sft/adapter/arc_train.json").read_text())
    assert record["harness"]["system"] == "Be brief."
    assert record["preambles"][0]["tools"] == played["tools"]


def test_rl_names_how_its_prompt_differs_from_that_of_foreign_traces(arc, tiny):
    set_up(arc, tiny, CLASS, counter(), ROWS)
    tools = [{"type": "function", "function": {"name": name}} for name in ("add", "search")]
    system = {"role": "system", "content": "You count."}
    write_lines(
        arc.folder / "traces.jsonl", [trace(system, user("Go."), assistant("5"), tools=tools)]
    )

    arc("sft", "run.toml", *options(sft={"data": "traces.jsonl", "steps": 1}))
    rl = options(rl={"tasks": "rows.jsonl", "steps": 1, "groups": 1, "group_size": 2, "refills": 0})
    budget = ["--set=episode.max_tokens=900", "--set=episode.answer_tokens=8"]
    text = arc("rl", *rl, *budget, status=1).stderr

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
    # Expect a quarter of the 80 groups, within four standard deviations. Drawing by the number of
    # tasks instead of by weight would give 77.
    assert 4 <= sum(each["env"] == "say" for each in played) / 2 <= 36

    lines = read_lines(arc.folder / "run/rl/metrics.jsonl")
    assert [(line["reward/late"], line["env/say"]) for line in lines] == [(-5, -5), (-4, -4)]
    assert all(0 < line["env/puzzles"] < 1 for line in lines)
    assert "resuming after step 2" in arc("rl").stderr
