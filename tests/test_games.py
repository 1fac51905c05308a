"""Games as an environment: the harness that a model plays in, and the stages that train on it."""

import base64
import io
import json
import shutil
import textwrap

import pytest
from conftest import options
from own_envs import RuledTeacher, calling, in_turn, results
from own_games import ROOT, SECRET, add_game, generated, set_up
from PIL import Image
from records import read_lines

# The tiny model has a token for each byte.
LONG = ["--set=model.yarn.factor=2", "--set=episode.max_tokens=8000"]
CHAT = options(teacher={"api": "chat", "model": "ruled", "probe": False})


def cell(code):
    return [calling("python", code=textwrap.dedent(code))]


def played(arc, teacher, *more):
    """Has `teacher` play the only game in the `games` folder, and returns the episode."""
    (episode,) = arc.json(*teacher.command("solve", "games", *CHAT, *more))
    return episode


def test_code_acts_sees_arrays_and_is_told_what_changed(arc, tiny):
    set_up(arc, tiny)
    turns = [
        cell("""
            from arc_utils import differences, find_objects
            before = frame
            act('right')
            print(frames.shape, frames[0][8, :7].tolist(), find_objects(frame, 0))
            print(differences(before, frame)[-1], status)"""),
        cell("act(4)\nact('down')"),
        cell("act('right')"),
        cell("act('reset')\nfor _ in range(99): act('RIGHT')"),
    ]
    with RuledTeacher(in_turn(*turns)) as teacher:
        episode = played(arc, teacher, "--set=games.max_actions=50", *LONG)

    prompt = episode["messages"][0]["content"]
    white = "W" * 60

    assert "Level 1 of 3.\nActions: down, left, right, click, reset." in prompt

    rows = [" ".join(row) for row in ["W" * 16] * 2 + ["B" + "W" * 15] + ["W" * 16] * 13]
    assert "\n".join(["16x16 cells of 4 pixels, from 0,0:", *rows, "Objects: B 2,10"]) in prompt

    moved, lost, refused = results(episode)
    assert f"0-7 WWWW{white}\n8-11 WWWWBBBB{white[4:]}\n12-62 WWWW{white}\n63 VWWW{white}" in moved
    assert moved.splitlines()[:3] == [
        "(2, 64, 64) [0, 0, 9, 9, 9, 9, 0] [Object(colours=[9], size=16, box=(8, 4, 12, 8)), "
        "Object(colours=[15], size=1, box=(63, 0, 64, 1))]",
        "(63, 0, 0, 15) {'state': 'NOT_FINISHED', 'levels_completed': 0, 'levels': 3, "
        "'available_actions': ['down', 'left', 'right', 'click'], 'actions_left': 49}",
        "Changed: B 2,10 to 6,10; W became V at 0,63",
    ]
    assert lost.startswith("Level 2 of 3.")
    assert lost.endswith("is lost.\nActions left: 47")
    assert refused.endswith("ValueError: the level is lost, and only reset goes on")

    game = episode["game"]
    assert (game["level_actions"], game["resets"], episode["passed"]) == ([2, 6, 6], 1, True)
    assert episode["reward"] == pytest.approx((1.15 + 2 * (4 / 6) ** 2 + 3 * 1.15) / 6)
    assert [step.get("turn") for step in game["replay"]] == [None, 1, 2, 2] + [4] * 11


@pytest.mark.parametrize("isolation", ["landlock", "bubblewrap"])
def test_a_players_code_cannot_reach_the_game_or_act_uncounted(arc, tiny, isolation):
    game_folder = set_up(arc, tiny)
    import arc_train._native as native

    sources = [
        game_folder / "walk.py",
        game_folder / "metadata.json",
        ROOT / "python/arc_train/games/walking.py",
    ]
    reading = cell(f"""
        import gc, os, sys
        def works(function, *arguments):
            try:
                return function(*arguments) is not None
            except (OSError, ImportError):
                return False
        paths = {[str(each) for each in [*sources, native.__file__]]}
        near = range(os.getpid() - 200, os.getpid() + 20)
        paths += [f'/proc/{{pid}}/{{name}}' for pid in near for name in ('mem', 'cmdline')]
        print([path for path in paths if works(open, path)], works(open, os.__file__))
        modules = ['arc_games', 'game', 'arc_train.games.walking']
        print([name for name in modules if works(__import__, name)])
        secret = {SECRET[::-1]!r}
        texts = [each for owner in gc.get_objects() for each in gc.get_referents(owner)]
        print(any(isinstance(each, str) and secret in each[::-1] for each in texts))""")
    illegal = cell("""
        for given in [('up',), (9,), ('click', 64, 0), ('click',), ('left', 1, 1), ({'id': 4},)]:
            try:
                act(*given)
            except ValueError as error:
                print(error)""")
    # This cell bypasses `act`, forges its status, and exits before it can report.
    forging = cell("""
        status['actions_left'] = 999
        for _ in range(3):
            os.write(3, b'{"ask": {"action": "left"}}\\n')
            os.read(3, 1 << 16)
        os._exit(0)""")
    pestering = cell("while True:\n  try: act('up')\n  except ValueError: pass")
    greedy = cell("for _ in range(50):\n  try: act('left')\n  except ValueError: pass")
    with RuledTeacher(in_turn(reading, illegal, forging, pestering, greedy)) as teacher:
        settings = options(games={"max_actions": 10}, sandbox={"isolation": isolation})
        episode = played(arc, teacher, *settings, "--set=harness.prompt=brief")

    read, refusals, forged, pestered = results(episode)

    assert read == "[] True\n[]\nFalse"
    assert len(refusals.splitlines()) == 6
    assert "Actions left" not in refusals
    assert "the available actions are down, left, right, click, reset" in refusals
    assert "exited" in forged
    assert forged.endswith("Actions left: 7")
    assert "asked for what it may not" in pestered
    # The game draws its own bar of the actions that reached it, which confirms the count.
    assert episode["game"]["actions"] == 10
    assert episode["game"]["replay"][-1]["pixels"] == [[63 * 64 + 9, "f"]]


def test_a_cells_timeout_spans_its_actions_and_a_game_crash_reveals_nothing_to_the_player(
    arc, tiny
):
    shutil.rmtree(set_up(arc, tiny))
    add_game(arc.folder, "boom", "raise KeyError(self.secret)")
    busy = cell("while True:\n  act('left')\n  sum(range(10**6))")
    crashing = cell("try:\n  for _ in range(3): act('right')\nexcept ValueError as e: print(e)")
    with RuledTeacher(in_turn(busy, crashing)) as teacher:
        episode = played(arc, teacher, "--set=sandbox.timeout_seconds=0.3")

    assert "ran for more than 0.3 seconds and was stopped" in results(episode)[0]
    assert SECRET in episode["game"]["error"]
    assert SECRET not in json.dumps(episode["messages"])
    assert episode["game"]["levels_completed"] == 1


def test_a_teacher_is_shown_the_present_board_and_is_asked_again_after_broken_replies(arc, tiny):
    set_up(arc, tiny)
    broken = [{"type": "function", "function": {"name": "python", "arguments": "{}"}}]
    turns = ["I would go right.", broken, cell("act('right')"), "Done.", "Done.", "Done."]
    with RuledTeacher(in_turn(*turns)) as teacher:
        episode = played(arc, teacher, "--set=teacher.images=true")

    requests = [body["messages"] for body in teacher.bodies("/completions")]

    assert len(requests) == 6
    assert episode["game"]["actions"] == 1
    assert "The game is not over" in requests[1][-2]["content"]
    assert "needs the argument `code`" in requests[2][-2]["content"]
    for messages, blue_x in [(requests[0], 0), (requests[3], 4)]:
        assert json.dumps(messages).count("data:image/png") == 1
        png = base64.b64decode(messages[-1]["content"][1]["image_url"]["url"].split(",")[1])
        image = Image.open(io.BytesIO(png)).convert("RGB")
        row = [image.getpixel((8 * x, 8 * 8)) == (30, 147, 255) for x in range(64)]
        assert row == [blue_x <= x < blue_x + 4 for x in range(64)]

    assert "image" not in json.dumps(episode["messages"])


def test_a_long_game_goes_on_from_summaries(arc, tiny):
    set_up(arc, tiny)
    budget = {"context_tokens": 1500, "max_tokens": 60_000, "answer_tokens": 150}

    arc("distill", "run.toml", *options(episode=budget, harness={"prompt": "brief"}))

    (trace,) = read_lines(arc.folder / "run/traces.jsonl")
    assert len(trace["earlier_segments"]) >= 2
    assert trace["game"]["won"]
    assert "Your summary of your work so far" in trace["messages"][0]["content"]


def test_the_built_in_teacher_takes_games_and_puzzles_in_one_run(arc, tiny):
    set_up(arc, tiny)
    puzzles = '{ env = "puzzles", generate = { families = ["flip-lr"], count = 1, max_side = 3 } }'
    games = generated(families=["maze"], count=1, grades=[1], max_side=4)
    tasks = f"--set=distill.tasks=[{games}, {puzzles}]"

    arc("distill", "run.toml", tasks, "--set=harness.prompt=brief")

    traces = read_lines(arc.folder / "run/traces.jsonl")
    assert sorted(trace["task_id"] for trace in traces) == ["flip-lr-0-0", "maze-0-0"]


def test_distill_sft_rl_eval_and_play_work_on_generated_games(arc, tmp_path_factory):
    from tiny_model import make

    moves = ["up", "down", "left", "right"]
    call = '\n\n{{"name": "python", "arguments": {{"code": "act(\'{}\')"}}}}\n'
    phrases = [text.format(move) for move in moves for text in (call, "\nTry {}.\n")]
    phrases += [
        "user\nWin the game with act().\n\nLevel 1 of 1.\nActions: up, down, left, right, reset."
    ]
    phrases += ["\n4x4 cells of 16 pixels, from 0,0:\n", "W W W W\nObjects: ", "\nActions left: "]
    set_up(arc, make(tmp_path_factory.mktemp("model"), [*phrases, "assistant\n", "Changed: B "]))
    mazes = {"families": ["maze"], "grades": [1], "max_side": 4}
    task_lists = [("distill", 30, 1), ("rl", 20, 2), ("eval", 12, 3)]
    settings = [
        f"--set={stage}.tasks={generated(count=count, seed=seed, **mazes)}"
        for stage, count, seed in task_lists
    ]
    settings += options(
        games={"max_actions": 6, "reward": "levels"},
        harness={"prompt": "brief"},
        episode={"max_tokens": 1200, "answer_tokens": 60},
        distill={"attempts": 3, "min_reward": 1},
        sft={"steps": 150, "batch_size": 2, "learning_rate": 1e-2},
        rl={"steps": 1, "groups": 2, "group_size": 8, "refills": 30},
        eval={"overlaps": "refuse"},
    )

    (found,) = arc.json("distill", "run.toml", *settings)

    traces = read_lines(arc.folder / "run/traces.jsonl")
    assert found["traces"] == len(traces) > 15
    assert all(each["game"]["won"] for each in traces)

    leak = f"--set=eval.tasks={generated(count=2, seed=1, **mazes)}"
    assert "overlap `eval.tasks`" in arc.refusal("sft", "run.toml", *settings, leak)
    assert "recover" not in arc("sft", "run.toml", *settings).stderr

    arc("rl")
    episodes = read_lines(arc.folder / "run/rl/episodes/step-000001.jsonl")
    assert all(each["reward"] == each["game"]["levels_completed"] for each in episodes)
    assert {each["reward"] for each in episodes} == {0, 1}

    (scores,) = arc.json("eval", "--checkpoint=rl")
    *games, total = arc.json("play", "run.toml", *settings, "--player=rl")
    assert total["levels_completed"] == scores["solved"]
    assert len(games) == 12

    evaluated = [each["game"] for each in read_lines(arc.folder / "run/eval/rl/episodes.jsonl")]
    actions = {game["game"]: game["actions"] for game in evaluated}
    assert {game["game"]: game["actions"] for game in games} == actions
    assert any(actions.values())

    stored = (arc.folder / "run/play/rl/episodes.jsonl").read_text()
    assert arc.json("play", "run.toml", *settings, "--player=rl") == [*games, total]
    assert (arc.folder / "run/play/rl/episodes.jsonl").read_text() == stored

    one_game = f"--set=eval.tasks={generated(count=1, seed=3, **mazes)}"
    watched = arc("play", "run.toml", *settings, one_game, "--player=teacher", "--watch").stdout
    assert "model │ " in watched
    assert "\nmaze-3-0, 0 of 1 levels, action 1: " in watched


def test_distill_keeps_only_wins_that_reach_min_reward(arc, tiny):
    set_up(arc, tiny)
    tasks = f"--set=distill.tasks={generated(families=['maze'], count=12, grades=[1], max_side=4)}"
    settings = options(distill={"min_reward": 1}, harness={"prompt": "brief"})

    arc("distill", "run.toml", tasks, *settings)

    kept = [each["game"] for each in read_lines(arc.folder / "run/traces.jsonl")]
    missed = [each["game"] for each in read_lines(arc.folder / "run/distill/misses.jsonl")]
    assert kept
    assert all(game["level_actions"] == game["baseline_actions"] for game in kept)
    assert any(game["won"] for game in missed)
    assert all(game["actions"] > game["baseline_actions"][0] for game in missed)
