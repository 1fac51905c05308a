"""The HTML report, in a real browser."""

import base64
import gzip
import json
import random
import re
import shutil

import letters
import own_games
import pytest
from browser import Page, chromium
from conftest import options, wait_for
from own_envs import RuledTeacher, calling, in_turn
from records import assistant, read_lines, task, tool, trace, user, write_lines
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait
from tokenizers import Tokenizer

# Text that would run a script or break the page if it were not escaped.
HOSTILE = "</script><img src=x onerror=\"document.title='owned'\"><!-- &amp; \u2028"


@pytest.fixture(scope="module")
def driver():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(driver):
    """Fails the test if a script throws, or if the page's security policy blocks a request."""
    yield Page(driver)
    assert driver.get_log("browser") == []


@pytest.fixture(scope="module")
def run(module_arc, trained):
    """The coin-flip run with its report. Its checkpoints are evaluated out of training order."""
    shutil.copytree(
        trained.folder, module_arc.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("eval")
    )
    for checkpoint in ("rl", "base", "sft"):
        module_arc("eval", "--checkpoint", checkpoint, "--set=eval.samples=8")
    module_arc("report", "run")
    return module_arc.folder / "run"


def rl_episodes(run):
    return [each for path in sorted(run.glob("rl/episodes/*")) for each in read_lines(path)]


def test_each_curve_has_a_point_for_each_step_and_ends_at_the_last_value(page, run):
    page.open(run / "report.html")
    last = read_lines(run / "rl/metrics.jsonl")[-1]
    readouts = dict(zip(page.texts("#rl b"), page.texts("#rl b + span"), strict=True))
    expected = {
        "Reward": last["reward"],
        "Loss": last["loss"],
        "Groups with signal": last["mixed_groups"] / last["groups"],
        "Entropy": last["entropy"],
        "Sampler gap": last["sampler_gap"],
        "Episode tokens": last["episode_tokens"],
        "Tool errors an episode": last["tool_errors"],
        "Sampled tokens a second": last["sampled_tokens"] / last["seconds"],
        "Share of peak FLOPs in updates": last["mfu"],
    }
    for title, value in expected.items():
        shown, step = readouts.pop(title).split(" at ")
        assert float(shown) == pytest.approx(value, rel=1e-5)
        assert step == "8"
        assert len(shown.lstrip("-0.").partition("e")[0]) <= 7

    assert not readouts
    assert len(page.wait("#sft polyline").get_attribute("points").split()) == 150


def test_checkpoints_are_listed_in_training_order_with_their_gains(page, run, module_arc):
    page.open(run / "report.html")
    assert page.texts("#checkpoints td:first-child") == ["base", "sft", "rl"]

    _, sft, _ = module_arc.json("eval", "--set=eval.samples=8")
    cells = page.texts("#checkpoints tbody tr:nth-child(2) td")
    low, high = (100 * end for end in sft["pass_at_1_interval"])

    assert cells[1] == f"{100 * sft['pass_at_1']:.1f}% ({low:.1f} to {high:.1f})"
    assert cells[3].endswith(f"to {100 * sft['versus']['pass_at_1']['high']:+.1f})")

    links = "#checkpoints tbody tr:nth-child(2) td:nth-child(5)"
    assert page.texts(f"{links} button") == sft["versus"]["gained"] != []

    page.wait(f"{links} summary").click()
    page.wait(f"{links} button").click()
    assert page.wait("#episode h3").text == f"{sft['versus']['gained'][0]} eval sft"


def test_filters_find_episodes_with_their_wrong_cells_and_trained_tokens(page, run, tiny):
    page.open(run / "report.html")
    episodes = rl_episodes(run)
    wrong = [each for each in episodes if each["reward"] == 0]

    assert page.choose(source="rl") == len(episodes)
    assert page.choose(outcome="right") == len(episodes) - len(wrong)
    assert page.choose(source="eval base") == 0
    assert not page.all("#episode *")
    assert page.choose(source="rl", outcome="wrong") == len(wrong)

    index = next(
        at for at, each in enumerate(wrong) if each["trained"] and not each["attempt"]["error"]
    )
    page.all("#list tr")[index].click()
    page.wait("#episode .part")
    # The program returned its input [a, b, 0] and the answer is [0, b, a], so two cells are wrong.
    crosses = [each.get_attribute("d") for each in page.all("[aria-label=prediction] .wrong")]

    assert [cross.split()[0] for cross in crosses] == ["M0.25", "M2.25"]
    assert page.texts("#turns > .part > span") == ["thinking", "python", "result", "says"]
    assert page.texts("#turns > .part > pre:not(.trained)") == ["42"]

    page.show_tokens()
    ids = wrong[index]["input_ids"]
    decode = Tokenizer.from_file(f"{tiny}/tokenizer.json").decode
    spans = [decode(ids[start:end], False) for start, end in wrong[index]["trained_spans"]]

    assert page.texts("#tokens mark") == spans
    assert page.texts("#tokens") == [decode(ids, False)]


def test_text_from_a_model_or_a_file_is_escaped(page, arc, tiny):
    call = {"function": {"name": HOSTILE, "arguments": json.dumps({"code": HOSTILE})}}
    messages = [user(HOSTILE), assistant(HOSTILE, HOSTILE, [call]), tool(HOSTILE)]
    run = arc.folder / "<b>run"
    run.mkdir()
    grids = task([([[1]], [[2]])], [([[1]], [[2]])])
    write_lines(
        run / "traces.jsonl", [trace(*messages, task_id=HOSTILE, error=HOSTILE, task=grids)]
    )

    arc("report", run, "--model", tiny)
    page.open(run / "report.html")
    page.wait("#episode .part")

    assert page.texts("#episode pre") == [HOSTILE] * 6
    assert page.texts("#list button") == [HOSTILE]

    page.show_tokens()
    assert HOSTILE in page.texts("#tokens mark")[0]
    assert not page.all("img, h1 b")
    assert page.driver.title == "<b>run · arc-train"


def test_a_call_in_a_given_turn_is_not_highlighted(page, arc, tiny):
    call = {"function": {"name": "python", "arguments": json.dumps({"code": "given()"})}}
    messages = [user("Q"), assistant("", "", [call]), tool("1"), assistant("Mine.")]
    run = arc.folder / "run"
    run.mkdir()
    write_lines(run / "traces.jsonl", [trace(*messages, format_version=1, given_turns=1)])

    arc("report", run, "--model", tiny)
    page.open(run / "report.html")
    page.wait("#episode .part")

    assert "given()" in page.texts("#episode pre")
    assert page.texts("#episode pre:is(.own, .trained)") == ["Mine."]


def test_a_live_run_is_reported_as_far_as_it_has_come(page, after_sft):
    with after_sft.background("rl", "--set=rl.steps=100000") as process:
        wait_for(lambda: after_sft.steps("rl") >= 2, process)
        after_sft("report", "run", "--out=live.html")
        assert process.poll() is None

    page.open(after_sft.folder / "live.html")
    assert page.choose(source="rl") >= 32
    assert page.all("#rl polyline")
    assert not page.all("#notes li")


def test_an_unfinished_last_line_is_ignored_and_a_broken_line_is_reported(page, arc, run):
    copy = shutil.copytree(run, arc.folder / "run")
    lines = (copy / "rl/metrics.jsonl").read_text().splitlines()
    (copy / "rl/metrics.jsonl").write_text("\n".join([lines[0], "{,}", lines[2], lines[3][:30]]))

    warning = arc("report", "run").stderr
    page.open(copy / "report.html")
    (note,) = page.texts("#notes li")

    assert note.startswith("1 broken")
    assert "rl/metrics.jsonl:2" in note
    assert note in warning
    assert len(page.wait("#rl polyline").get_attribute("points").split()) == 2
    assert "holds no metrics" in arc.refusal("report", "elsewhere")


def test_of_12000_episodes_10000_are_taken_evenly_and_only_a_page_is_drawn(page, arc, run):
    large_run = arc.folder / "run"
    episode = rl_episodes(run)[0]
    (large_run / "rl/episodes").mkdir(parents=True)
    for step in range(1, 121):
        episodes = [{**episode, "task_id": f"t{step}-{n}"} for n in range(100)]
        write_lines(large_run / f"rl/episodes/step-{step:06}.jsonl", episodes)

    assert "a sample of 10000 of the 12000" in arc("report", "run").stderr

    page.open(large_run / "report.html")
    assert page.choose(source="rl") == 10_000
    assert len(page.all("body *:not(script)")) < 1000

    page.wait("[name=step]").send_keys("120")
    assert 75 <= page.choose() <= 92

    page.wait("#later").click()
    assert page.wait("#episode h3").text == f"{page.texts('#list button')[0]} rl step 120"


def test_the_tokens_shown_as_trained_are_those_that_each_step_trained(page, run):
    html = (run / "report.html").read_text()
    encoded = dict(re.findall(r'id="([\w-]+)">([^<]*)</script', html))
    packs = {
        name: json.loads(gzip.decompress(base64.b64decode(text))) for name, text in encoded.items()
    }
    shown = dict.fromkeys([None, *range(1, 9)], 0)
    for row in packs["run"]["episodes"]:
        (segment,) = packs[f"pack-{row['pack']}"][row["place"]]["segments"]
        shown[row["step"]] += sum(span["tokens"] for span in segment["spans"] if span["trained"])

    metrics = read_lines(run / "rl/metrics.jsonl")
    assert shown == {None: 0} | {line["step"]: line["trained_tokens"] for line in metrics}

    page.open(run / "report.html")
    page.choose(source="eval sft")
    page.wait("#episode .part")

    assert not page.all("#episode .trained")
    assert "not trained" in page.wait("#episode mark").text


def test_the_url_holds_the_filters_the_episode_and_the_view(page, run):
    def seen():
        """The count's text, the index of the selected row, and 1 if the token view is open."""
        page.wait("#episode h3")
        current = [row.get_attribute("aria-current") for row in page.all("#list tr")].index("true")
        return page.wait("#count").text, current, len(page.all("#tokens"))

    page.open(run / "report.html")
    page.choose(source="rl", outcome="right")
    page.wait("#later").click()
    page.all("#list tr")[3].click()
    turn_view = seen()
    page.show_tokens()
    token_view = seen()
    page.driver.refresh()

    assert seen() == token_view == (turn_view[0], 3, 1)
    assert turn_view[0].startswith("26")

    page.driver.back()
    page.wait("#episode .part")
    assert seen() == turn_view


def test_any_steps_exact_value_can_be_read_by_keyboard(page, run):
    page.open(run / "report.html")
    page.wait("#sft svg").send_keys(Keys.HOME, Keys.RIGHT)
    shown, step = page.wait("#sft b + span").text.split(" at ")
    loss = read_lines(run / "sft/metrics.jsonl")[1]["loss"]

    assert float(shown) == pytest.approx(loss, rel=1e-5)
    assert step == "2"


def test_any_steps_exact_value_can_be_read_by_touch(page, run):
    page.open(run / "report.html")
    chart = page.wait("#sft svg")
    page.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", chart)
    finger = ActionBuilder(page.driver, mouse=PointerInput("touch", "finger"))
    finger.pointer_action.move_to(chart).pointer_down().pointer_up()
    finger.perform()
    shown, step = page.wait("#sft b + span").text.split(" at ")

    assert 40 < int(step) < 110

    loss = read_lines(run / "sft/metrics.jsonl")[int(step) - 1]["loss"]
    assert float(shown) == pytest.approx(loss, rel=1e-5)


def test_on_a_phone_an_episode_comes_into_view_and_a_search_ignores_case(page, arc, run):
    (arc.folder / "run/rl/episodes").mkdir(parents=True)
    garbled = [user("Q"), assistant("<tool_call>{"), tool("Error") | {"is_error": True}]
    episodes = [
        rl_episodes(run)[0] | {"task_id": f"ed98d7{n:02}", "messages": garbled} for n in range(25)
    ]
    write_lines(arc.folder / "run/rl/episodes/step-000001.jsonl", episodes)

    arc("report", "run")
    with page.on_a_phone():
        page.open(arc.folder / "run/report.html")
        page.all("#list button")[1].click()
        top_script = (
            "return document.querySelector('#episode h3')?.getBoundingClientRect().top ?? -1"
        )
        wait_for(lambda: "ed98d701" in page.wait("#episode h3").text)
        heading_top = page.driver.execute_script(top_script)
        assert 0 <= heading_top < page.driver.execute_script("return innerHeight")

        page.wait("[name=task]").send_keys(" ED98 D707 ")
        assert page.choose() == 1
        assert page.texts("#list td")[-1] == "1"


def test_rows_segments_and_named_rewards_are_shown(page, after_sft):
    arc = after_sft
    code = "def odd(completion_ids): return [sum(completion_ids[0]) % 2 * 7 - 2]"
    (arc.folder / "mine.py").write_text(code)
    write_lines(arc.folder / "rows.jsonl", [{"prompt": "Go.", "note": HOSTILE}])
    sections = {
        "env": {"kind": "python", "rewards": "mine.py:odd"},
        "eval": {"tasks": "rows.jsonl"},
    }
    sections |= {"rl": {"tasks": "rows.jsonl", "steps": 1, "group_size": 16}}

    arc("rl", "run.toml", *options(**sections))
    with RuledTeacher(in_turn(HOSTILE)) as teacher:
        personas = options(
            harness={"personas": ["analyst", "tester"]}, episode={"max_tokens": 2000}
        )
        personas += options(teacher={"api": "chat", "model": "ruled", "probe": False})
        arc(*teacher.command("eval", *options(**sections), *personas, "--set=eval.samples=1"))

    arc("report", "run")
    page.open(arc.folder / "run/report.html")
    assert {"Pass rate", "reward/odd"} <= set(page.texts("#rl figcaption b"))
    assert "Mean reward" in page.texts("#checkpoints th")

    played = read_lines(arc.folder / "run/rl/episodes/step-000001.jsonl")
    assert page.choose(source="rl", outcome="right") == sum(each["reward"] == 5 for each in played)
    assert "odd 5" in page.wait("#facts").text
    assert HOSTILE in page.texts(".fields pre")

    sources = page.texts("option")
    (name,) = (
        source for source in sources if source.startswith("eval teacher ruled under harness")
    )

    assert page.choose(source=name, outcome="") == 2

    page.wait("#episode h4")
    page.show_tokens()
    assert page.texts("#tokens h4") == ["Segment 1 of 2", "Segment 2 of 2"]
    assert "The analyst reports:" in page.texts("#tokens pre")[1]


def test_unreadable_tool_calls_count_as_tool_errors(page, arc):
    broken = [assistant("<tool_call>{"), tool("Error: it cannot be read") | {"is_error": True}]
    (arc.folder / "run/rl/episodes").mkdir(parents=True)
    episode = trace(user("Q"), *broken, *broken, assistant("A"), task_id="t", reward=0)
    write_lines(arc.folder / "run/rl/episodes/step-000001.jsonl", [episode])

    arc("report", "run")
    page.open(arc.folder / "run/report.html")
    assert page.texts("#list td")[-1] == "2"


def test_every_metric_has_a_chart_or_is_named_as_always_zero_and_the_time_adds_up(page, run):
    page.open(run / "report.html")
    lines = read_lines(run / "rl/metrics.jsonl")
    # This key is not a number, so it has no chart.
    del lines[0]["has_tools"]
    zeros = {key for key in lines[0] if all(line.get(key, 0) == 0 for line in lines)}
    named = set(page.wait("#rl-zeros").text.removeprefix("Always 0: ").split(", "))

    assert "tool_errors/timeout" in named
    assert zeros - {"tool_errors"} <= named <= zeros
    # Two more charts show ratios of metrics, and `step` has no chart because it is the x axis.
    assert len(page.all("[id^=rl] figure")) + len(named) == len(lines[0]) + 2 - 1

    seconds = sum(line["update_seconds"] for line in lines)
    share = round(100 * seconds / sum(line["seconds"] for line in lines))
    assert page.texts("#time span")[1].endswith(f" s ({share}%)")
    assert 90 <= sum(int(each.split("(")[1][:-2]) for each in page.texts("#time span")) <= 102


def test_a_groups_best_and_worst_episode_stand_side_by_side(page, run):
    page.open(run / "report.html")
    group = [each for each in read_lines(run / "rl/episodes/step-000001.jsonl") if each["trained"]]
    episode_number = 8 * group[0]["group"] + 1
    page.driver.get(f"{(run / 'report.html').as_uri()}#episode=rl+step+1:{episode_number}")
    page.wait("#compare").click()
    page.wait("#extremes article")
    best, worst = page.all("#extremes article")

    assert best.text.startswith("Best reward 1")
    assert worst.text.startswith("Worst reward 0")
    assert "r[::-1]" in best.text
    assert best.rect["y"] == worst.rect["y"]
    assert page.all("#extremes .trained")
    assert page.all("#extremes .grids")
    assert not page.all("#extremes .own")

    page.driver.refresh()
    link = page.wait("#extremes article + article a")
    assert link.text == f"{group[0]['task_id']} · rl step 1"

    link.click()
    wait_for(lambda: not page.all("#extremes article"))
    assert page.wait("#facts").text.startswith("reward 0")


def test_runs_are_overlaid_with_the_settings_that_differ_and_what_went_wrong(page, run, module_arc):
    other = run.parent / "second/run"
    shutil.copytree(run, other)
    config = (other / "config.toml").read_text().replace("rank = 16", "rank = 8")
    (other / "config.toml").write_text(config.replace("localhost", "user:secret@localhost"))
    first = read_lines(run / "rl/metrics.jsonl")[0]
    broken = {"reward": 0.125, "tool_errors/malformed": 1}
    lines = [first | {"step": n, "reward": 0.75} | (broken if n > 9 else {}) for n in range(1, 15)]
    write_lines(other / "rl/metrics.jsonl", lines)
    collapse = {"after_step": 9, "evidence": HOSTILE, "back_to": 4}
    write_lines(other / "rl/collapses.jsonl", [collapse])

    module_arc("report", "run", "second/run", "--out=both.html")
    page.open(run.parent / "both.html")

    assert page.texts("#runs th") == ["", f"{run.parent.name}/run", "second/run"]
    assert page.texts("#runs tbody tr:first-child td") == ["lora.rank", "16", "8"]
    assert page.texts("#runs td:first-child")[1:] == ["pass@1 on tasks.jsonl"]

    curves = page.all("#rl figure:first-child polyline")
    assert [len(curve.get_attribute("points").split()) for curve in curves] == [8, 14]
    assert len({curve.value_of_css_property("stroke") for curve in curves}) == 2
    assert page.texts("#curves .legend span") == page.texts("#runs th")[1:]

    first_entropy = read_lines(run / "rl/metrics.jsonl")[0]["entropy"]
    entropy = page.all("#rl figure")[page.texts("#rl b").index("Entropy")]
    shown = entropy.find_element(By.CSS_SELECTOR, ".colour-1").text

    assert float(shown) == pytest.approx(first_entropy, rel=1e-5)
    assert page.choose(source="second/run: rl") == len(rl_episodes(run))

    found = [each for each in page.texts("#findings li") if each.startswith("second/run: ")]
    assert f"Collapsed after step 9: {HOSTILE}. It went back to step 4" in found[0]
    assert "A falling reward since step 10: `reward` went from 0.750 to 0.125" in found[1]
    assert "More malformed calls since step 10" in found[2]
    assert "To try: lower" in found[2]
    assert "holds no metrics" in module_arc.refusal("report", "run", "missing")


def test_a_game_is_replayed_frame_by_frame_beside_the_turn_that_acted(arc, tiny, page):
    own_games.set_up(arc, tiny)
    codes = ["act('right')", f"act('left'); act('down')  # {HOSTILE}"]
    chat = options(teacher={"api": "chat", "model": "ruled", "probe": False})

    with RuledTeacher(in_turn(*([calling("python", code=code)] for code in codes))) as teacher:
        url = f"--set=teacher.url={teacher.url}/v1"
        arc("play", "run.toml", "--player=teacher", "--max-actions=3", url, *chat)

    arc("play", "run.toml")
    arc("report", "run", "--out=report.html")
    page.open(arc.folder / "report.html")

    def shown():
        """The player's column on the canvas, the caption, and the code of the turn that acted."""
        read = """const copy = new OffscreenCanvas(64, 64).getContext('2d');
            copy.drawImage(arguments[0], 0, 0);
            return [...copy.getImageData(0, 8, 64, 1).data]"""
        reds = page.driver.execute_script(read, page.wait("#replay canvas"))[::4]
        return reds.index(30), page.wait("#replay figcaption").text, page.texts("#thinking pre")

    assert page.choose(source="play teacher") == 1

    WebDriverWait(page.driver, 60).until(lambda _: "in 3 actions" in "".join(page.texts("#replay")))
    assert shown() == (0, "the start · level 1 of 3", [])

    page.wait("[aria-label='Next action']").click()
    assert shown() == (4, "action 1: right · level 1 of 3", codes[:1])

    page.wait("#replay input").send_keys(Keys.END)
    assert shown() == (0, "action 3: down · level 1 of 3 · lost", codes[1:])
    assert "lost" in page.wait("#facts").text
    assert "answered" not in page.wait("#facts").text

    page.wait("#replay input").send_keys(Keys.LEFT, Keys.LEFT)
    assert shown()[0] == 4

    assert page.choose(source="play explorer") == 1

    WebDriverWait(page.driver, 60).until(
        lambda _: "3 of 3 levels" in "".join(page.texts("#replay"))
    )
    page.wait("#replay button:nth-of-type(3)").click()
    WebDriverWait(page.driver, 60).until(lambda _: shown()[1].endswith("won"))


def test_the_page_opens_with_whether_training_helped_and_the_best_checkpoint(page, run, module_arc):
    flags = ["--checkpoint=base", "--checkpoint=rl", "--set=eval.samples=8"]
    base, last = module_arc.json("eval", *flags)
    export_log = module_arc("export", "run.toml", "--checkpoint=best", "--out=b").stderr
    (best,) = re.findall(r"best is (\S+)", export_log)
    change = last["versus"]["pass_at_1"]
    with page.on_a_phone():
        page.open(run / "report.html")
        verdict, rl_summary = page.texts("#verdict p")
        assert page.box("#verdict")["bottom"] < 600

    # With only two tasks, the confidence interval includes 0.
    assert change["low"] < 0
    assert verdict.startswith("Training made no clear difference")
    assert (
        f"{100 * base['pass_at_1']:.1f}% (base) to {100 * last['pass_at_1']:.1f}% (rl)" in verdict
    )
    assert f"{100 * change['low']:+.1f} to {100 * change['high']:+.1f}" in verdict
    assert (best if "/" in best else "that it began with") in rl_summary


def test_a_clear_gain_is_reported_and_binary_rewards_get_wilson_intervals(page, guesser):
    letters.write_reward(guesser.folder, "float(answer in ('A', 'B', 'C') and n != 200)")
    guesser("eval", "run.toml", "--set=eval.samples=1", "--set=eval.temperature=0")
    guesser("report", "run")
    page.open(guesser.folder / "run/report.html")

    assert page.texts("#verdict b") == ["Training helped", "sft"]
    # The Wilson intervals for 0 of 25 and for 24 of 25.
    assert page.texts("#checkpoints td:last-child") == ["0 (0 to 0.133)", "0.96 (0.805 to 0.993)"]


def test_back_undoes_typing_and_a_link_to_a_missing_episode_says_so(page, run):
    page.open(run / "report.html")
    rl_count = page.choose(source="rl")
    page.wait("[name=task]").send_keys("tasks-1")

    assert page.choose() < rl_count

    page.driver.back()
    wait_for(lambda: page.wait("[name=task]").get_attribute("value") == "")
    assert page.choose() == rl_count

    page.driver.get(f"{(run / 'report.html').as_uri()}#episode=rl+step+99:1")
    assert "rl step 99:1" in page.wait("#missing:not(:empty)").text
    assert not page.all("#episode *")


def test_on_a_phone_names_stay_in_view_numbers_stay_whole_and_back_returns_to_the_list(page, run):
    with page.on_a_phone():
        page.open(run / "report.html")
        assert page.driver.execute_script("return document.documentElement.scrollWidth") <= 375

        page.driver.execute_script(
            "arguments[0].scrollLeft = 999", page.wait("#checkpoints .scroll")
        )
        assert page.box("#checkpoints td")["left"] >= 0
        assert page.box("#checkpoints td")["height"] < 40

        button = page.all("#list button")[2]
        page.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", button)
        list_top = page.box("#list")["top"]
        button.click()
        wait_for(lambda: page.box("#list")["top"] < list_top)
        page.driver.back()
        WebDriverWait(page.driver, 20).until(lambda _: abs(page.box("#list")["top"] - list_top) < 2)


def test_a_replay_marks_a_click(arc, page):
    board = {"action": None, "levels_completed": 0, "pixels": [[0, "0" * 4096]]}
    click = {"action": "click 12,40", "levels_completed": 0, "pixels": []}
    game = {
        "replay": [board, click],
        "levels": 1,
        "levels_completed": 0,
        "actions": 1,
        "won": False,
    }
    (arc.folder / "run/rl/episodes").mkdir(parents=True)
    episode = trace(user("Q"), assistant("A"), task_id="t", game=game)
    write_lines(arc.folder / "run/rl/episodes/step-000001.jsonl", [episode])

    arc("report", "run")
    page.open(arc.folder / "run/report.html")
    page.wait("[aria-label='Next action']").click()
    ring = page.box("#replay .click")
    canvas = page.box("#replay canvas")
    cell = [
        64 * (ring[start] + ring[size] / 2 - canvas[start]) / canvas[size]
        for start, size in [("x", "width"), ("y", "height")]
    ]

    assert cell == pytest.approx([12.5, 40.5], abs=0.2)


def test_long_episodes_are_sampled_evenly_to_keep_the_page_within_its_bytes(page, arc):
    noise = random.Random(0)
    (arc.folder / "run/rl/episodes").mkdir(parents=True)
    for step in range(1, 101):
        answers = [noise.randbytes(10_000).hex() for _ in range(8)]
        episodes = [trace(user("Q"), assistant(answer), task_id="t") for answer in answers]
        write_lines(arc.folder / f"run/rl/episodes/step-{step:06}.jsonl", episodes)

    assert "of the 800 episodes" in arc("report", "run", "--max-megabytes=2").stderr
    assert 1.7e6 < (arc.folder / "run/report.html").stat().st_size < 2.1e6

    page.open(arc.folder / "run/report.html")
    while page.wait("#later").is_enabled():
        page.wait("#later").click()

    assert int(page.texts("#list td:nth-child(2)")[-1].split()[-1]) > 90


def test_scores_under_different_settings_give_no_verdict(page, guesser):
    for checkpoint, temperature in [("base", 0), ("sft", 1)]:
        settings = options(eval={"samples": 1, "temperature": temperature})
        guesser("eval", "run.toml", "--checkpoint", checkpoint, *settings)

    guesser("report", "run")
    page.open(guesser.folder / "run/report.html")
    assert page.texts("#verdict b") == ["Whether training helped is not known yet."]
