"""`play` with the players that need no model, on real `arcengine`."""

import os
import pty
import re
import socket
import subprocess
import sys

import arc_train
import pytest
from conftest import COMMAND
from own_games import ROOT, add_game, generated, in_games_python, set_up


def play(arc, *arguments):
    """Returns each game's result by its name, and the totals."""
    *games, total = arc.json("play", "run.toml", *arguments)
    return {each["game"]: each for each in games}, total


@pytest.mark.parametrize("player", ["random", "explorer"])
def test_the_score_and_the_frames_are_those_of_the_official_toolkit(arc, player):
    set_up(arc)
    add_game(arc.folder, "slow", baseline_actions=[500.0, "1", 40])
    add_game(arc.folder, "bare", baseline_actions=None)
    add_game(arc.folder, "last", version="old", date_downloaded="2026-01-01T00:00:00+00:00")
    newer = {"date_downloaded": "2026-02-01T00:00:00+00:00", "baseline_actions": [9, 90, 9]}
    add_game(arc.folder, "last", version="new", **newer)
    games, total = play(arc, "--games=games", f"--player={player}", "--max-actions=300")

    episodes = f"run/play/{player}/episodes.jsonl"
    scorecard = in_games_python(arc, "tests/checks/official_scorecard.py", "games", episodes)
    keys = ["score", "levels_completed", "actions", "resets"]

    assert scorecard["same_frames"]
    assert len(scorecard["games"]) == 4
    for name, official in scorecard["games"].items():
        assert [games[name][key] for key in keys] == pytest.approx(official, abs=1e-12)

    completed = sum(each[1] for each in scorecard["games"].values())
    score = pytest.approx(scorecard["score"], abs=1e-12)
    assert total == {"score": score, "games": 4, "levels": 12, "levels_completed": completed}
    assert total["score"] > 0
    assert any(each["resets"] for each in games.values())


def test_a_failing_game_reports_why_keeps_its_levels_and_does_not_affect_other_games(arc):
    set_up(arc)
    with socket.create_server(("127.0.0.1", 0)) as server:
        faults = {
            "boom": ("raise KeyError('oops')", "crashed at `right`: KeyError: 'oops'"),
            "exit": ("__import__('os')._exit(3)", "exited with status 3"),
            "loop": ("while True: pass", "ran for more than 1 seconds"),
            "naps": ("__import__('time').sleep(1e6)", "ran for more than 1 seconds"),
            "call": (
                f"__import__('socket').socket().connect({server.getsockname()})",
                "Permission",
            ),
            "read": (f"open({str(arc.folder / 'run.toml')!r})", "run.toml"),
            "typo": ("this is no Python", "did not start: "),
        }
        for name, (fault, _) in faults.items():
            add_game(arc.folder, name, fault)

        (add_game(arc.folder, "gone") / "gone.py").unlink()
        (add_game(arc.folder, "torn") / "metadata.json").write_text('{"game_id": ')
        games, total = play(arc, "--set=games.timeout_seconds=1")

    for name, (_, cause) in faults.items():
        assert cause in games[name]["error"]
        assert games[name]["levels_completed"] == (name != "typo")
    assert "gone.py: no such file" in games["gone"]["error"]
    assert "metadata.json: invalid JSON" in games["torn/v1"]["error"]
    assert games["walk"]["won"]
    assert games["walk"]["error"] is None
    assert total["games"] == 10
    assert total["levels_completed"] == 3 + 6


def test_bad_input_is_refused_with_its_cause(arc):
    set_up(arc)
    (arc.folder / "empty").mkdir()

    for argument, cause in [
        ("--games=nowhere", "there is no folder nowhere"),
        ("--games=empty", "empty holds no games"),
        (f"--set=games.python={sys.executable}", "No module named 'arcengine'"),
        ("--set=games.python=/no/python", "`games.python` must name Python 3.12"),
        ("--set=games.max_actions=0", "`games.max_actions` cannot be 0"),
        ("--set=harness.python=none", "games are played from code"),
        (f"--set=eval.tasks={generated(families=['mase'])}", "did you mean `maze`?"),
        (f"--set=eval.tasks={generated(max_side=3)}", "from 4 to 16"),
        ("--set=env.kind=puzzles", "name their folder with --games"),
    ]:
        assert cause in arc.refusal("play", "run.toml", argument)
    assert play(arc, "--set=env.kind=puzzles", "--games=games/walk")[1]["levels_completed"] == 3


def test_each_generated_level_has_a_solution_that_wins_and_none_that_is_shorter(arc):
    rules = ROOT / "python/arc_train/games"
    families = in_games_python(arc, "tests/reference/shortest_solutions.py", rules)
    assert len(families) == 10
    for family, levels in families.items():
        assert levels, family
        assert all(wins and claimed == found for claimed, wins, found in levels), family


def test_the_explorer_wins_every_family_and_is_deterministic(arc):
    set_up(arc)
    tasks = f"--set=eval.tasks={generated(count=10, max_side=5, grades=[1, 2])}"
    games, total = play(arc, tasks)

    assert len({name.split("-")[0] for name in games}) == 10
    assert total["levels_completed"] == total["levels"] == 20

    for game in games.values():
        pairs = zip(game["level_actions"], game["baseline_actions"], strict=True)
        assert all(taken >= fewest for taken, fewest in pairs)

    assert play(arc, tasks)[0] == games

    games_without_predictor, total = play(arc, tasks, "--set=games.predictor=false")
    assert games_without_predictor != games
    assert total["levels_completed"] == 20


def test_36_clusters_that_toggle_their_neighbours_take_a_few_clicks_each(arc):
    set_up(arc)
    tasks = generated(families=["toggles"], count=3, max_side=6, grades=[3])
    for game in play(arc, f"--set=eval.tasks={tasks}")[0].values():
        # One click probes each cluster, and one more closes the cycle of colours. Solving then
        # takes at most one click on each cluster for each of the two colours.
        assert game["won"]
        assert game["actions"] <= 36 + 1 + 2 * 36


def test_watching_draws_each_board_in_place_of_the_last_and_stores_nothing(arc):
    set_up(arc)
    reading_end, command_end = pty.openpty()
    command = [COMMAND, "play", "run.toml", "--watch", "--max-actions=2"]
    env = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}

    with subprocess.Popen(command, cwd=arc.folder, stdout=command_end, env=env) as process:
        os.close(command_end)
        shown = b""
        with open(reading_end, "rb", 0) as terminal, pytest.raises(OSError):
            while True:
                shown += terminal.read(1 << 16)

    text = shown.decode()
    assert process.returncode == 0
    assert not (arc.folder / "run").exists()
    assert text.count("▀") == 3 * 64 * 32
    assert text.count("\x1b[33F") == 2
    assert "38;2;30;147;255m" in text
    assert re.search(r"walk, \d of 3 levels, action 2: ", text)


def test_python_plays_as_the_command_does(arc, monkeypatch):
    set_up(arc)
    monkeypatch.chdir(arc.folder)

    expected = arc.json("play", "run.toml", "--player=random", "--max-actions=40")
    assert arc_train.Run("run.toml").play("random", games="games", max_actions=40) == expected
