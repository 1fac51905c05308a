"""The generated references, `init`, completions, and the links between the docs."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from conftest import COMMAND
from records import assistant, trace, user, write_lines

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("topic", ["config", "commands"])
def test_the_reference_is_current(arc, topic):
    printed = arc("reference", topic, env={"COLUMNS": "61"}).stdout
    assert printed == (ROOT / f"docs/{topic}.md").read_text(), "run scripts/reference"


def test_init_shows_every_key_with_the_default_that_a_run_resolves(arc, tiny):
    arc("init", "--model", tiny)
    text = (arc.folder / "arc-train.toml").read_text()
    # `init` writes the defaults as comments.
    shown = tomllib.loads(re.sub(r"(?m)^#(?=\w+ = )", "", text))
    write_lines(arc.folder / "runs.jsonl", [trace(user("Q"), assistant("A"))])
    arc("sft", "arc-train.toml", "--set=sft.data=runs.jsonl")

    resolved = tomllib.loads((arc.folder / "runs/default/config.toml").read_text())
    resolved["sft"]["data"] = []
    for stage in ("distill", "rl", "eval"):
        resolved[stage]["tasks"] = [entry["source"] for entry in resolved[stage]["tasks"]]

    assert shown == resolved
    assert "exists" in arc.refusal("init")
    assert (arc.folder / "arc-train.toml").read_text() == text


@pytest.mark.parametrize("shipped", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.stem)
def test_init_has_every_shipped_config(arc, shipped):
    arc("init", "--preset", shipped.stem)
    assert (arc.folder / "arc-train.toml").read_text() == shipped.read_text()


@pytest.mark.parametrize("preset", ["smollm2-cpu", "smollm2-rl"])
def test_the_small_presets_need_no_other_file(arc, preset):
    arc("init", "--preset", preset)
    (plan,) = arc.json("plan", "arc-train.toml")
    assert all(stage["playable"] == stage["tasks"] > 0 for stage in plan["tasks"])


@pytest.mark.parametrize(
    ("words", "expected"), [("puzzles sh", ["show"]), ("eval --wat", ["--watch"])]
)
def test_bash_completes_commands_and_flags(words, expected):
    *_, previous, last = ["arc-train", *words.split()]
    script = f"""
        source <('{COMMAND}' completions bash)
        COMP_WORDS=(arc-train {words}); COMP_CWORD=2
        $(complete -p arc-train | grep -o -- '-F [^ ]*' | cut -c4-) arc-train {last} {previous}
        echo "${{COMPREPLY[@]}}"
    """

    assert subprocess.check_output(["bash", "-c", script], text=True).split() == expected


def test_every_link_in_the_docs_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
                anchors = [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
