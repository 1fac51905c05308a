"""Runs that released versions stored still open. ../shared/released has one of each format."""

import base64
import gzip
import json
import re
import shutil

import pytest
import torch
from coin_flip import weights
from conftest import SHARED, options, required
from peft import PeftModel
from records import read_lines
from transformers import AutoModelForCausalLM

FIRST = "format-1"
LATER = "format-1-8d437ef"


@pytest.fixture
def stored(request, arc):
    """The released folder that the test names. The command runs in a writable copy of it."""
    folder = required(SHARED.parent / "released" / request.param)
    shutil.copytree(folder, arc.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for each in [arc.folder, *arc.folder.rglob("*/")]:
        each.chmod(0o755)
    return folder


def released(*names):
    return pytest.mark.parametrize("stored", names, indirect=True)


@pytest.mark.parametrize(
    ("stored", "run", "stage", "last"),
    [
        (FIRST, "run", "sft", 200),
        (FIRST, "run", "rl", 2),
        (LATER, "run", "sft", 200),
        (LATER, "run", "rl", 3),
        (LATER, "own", "rl", 2),
    ],
    indirect=["stored"],
)
def test_each_stage_resumes_from_its_weights_and_keeps_its_metrics(arc, stored, run, stage, last):
    more = options(**{stage: {"steps": last + 1, "learning_rate": 0}})
    text = arc(stage, f"{run}.toml", *more).stderr
    assert f"resuming after step {last}" in text
    assert "= [] (was unset)" not in text

    *earlier, new = read_lines(arc.folder / run / stage / "metrics.jsonl")
    assert earlier == read_lines(stored / run / stage / "metrics.jsonl")
    assert new["step"] == last + 1
    assert torch.equal(weights(arc.folder / run / stage), weights(stored / run / stage))

    if stage == "sft":
        # Each batch holds all the data, and the learning rate had decayed to nearly 0, so the loss
        # barely changes.
        assert new["loss"] == pytest.approx(earlier[-1]["loss"], rel=1e-3)


@released(FIRST, LATER)
def test_a_bare_command_uses_the_config_of_a_run_that_recorded_no_file(arc, stored):
    (arc.folder / "runs").mkdir(exist_ok=True)
    (arc.folder / "runs/.latest").write_text("run")
    (arc.folder / "run.toml").unlink()

    text = arc("rl", *options(rl={"steps": 4, "patience": 9})).stderr
    assert "using run/config.toml" in text
    assert arc.steps("rl") == 4


@released(LATER)
def test_a_stage_resumes_under_a_corrected_loss_and_records_the_change(arc, stored):
    text = arc("rl", "run.toml", *options(rl={"steps": 4, "loss": "gspo"})).stderr
    assert "begun by an earlier release; from step 4 on" in text

    (upgrade,) = read_lines(arc.folder / "run/rl/upgrades.jsonl")
    assert upgrade["from_step"] == 4
    assert "GSPO" in upgrade["change"]


@released(FIRST)
def test_data_that_a_release_read_differently_resumes_unless_the_user_converts_it(arc, stored):
    # Another fingerprint of the unchanged file stands for another way of reading it.
    state_file = arc.folder / "run/sft/checkpoints/step-000200/state.json"
    state = json.loads(state_file.read_text())
    state["inputs"]["data"] = "0" * 16
    state_file.write_text(json.dumps(state))
    one_more_step = ["sft", "run.toml", "--set=sft.steps=201"]

    (arc.folder / "mine.py").write_text("def convert(record):\n    return record\n")
    refusal = arc.refusal(*one_more_step, "--set=sft.convert=mine.py:convert")
    assert "its data has changed" in refusal

    assert "its files are read as this release reads them" in arc(*one_more_step).stderr


@released(FIRST, LATER)
def test_evaluating_again_reproduces_the_stored_episodes(arc, stored):
    shutil.rmtree(arc.folder / "run/eval")
    oldest = min(stored.glob("run/rl/checkpoints/step-*")).name
    names = ["sft", "rl", f"rl/{oldest}"]

    results = arc.json("eval", "run.toml", *(f"--checkpoint={name}" for name in names))
    assert [result["checkpoint"] for result in results] == names

    for fresh, recorded in zip(results[:2], read_lines(stored / "eval.json"), strict=False):
        assert fresh.keys() >= recorded.keys()
        assert all(fresh[key] == recorded[key] for key in ("score", "pass_at_1", "episode_tokens"))

        path = f"run/eval/{fresh['checkpoint']}/episodes.jsonl"
        played = [episode["input_ids"] for episode in read_lines(arc.folder / path)]
        kept = [episode["input_ids"] for episode in read_lines(stored / path)]
        assert sorted(played) == sorted(kept)


@released(FIRST)
def test_traces_the_report_and_the_export_open(arc, stored):
    arc("distill", "distill.toml")
    path = "distilled/traces.jsonl"
    assert (arc.folder / path).read_bytes() == (stored / path).read_bytes()

    from_parquet = arc.json("mask", "traces.parquet", "--model", "model")
    from_lines = arc.json("mask", path, "--model", "model")
    assert [s["input_ids"] for s in from_parquet] == [s["input_ids"] for s in from_lines] != []

    arc("report", "run")
    files = [*stored.glob("run/rl/episodes/*.jsonl"), *stored.glob("run/eval/*/episodes.jsonl")]
    assert episodes_in(arc.folder / "run/report.html") == sum(len(read_lines(f)) for f in files)

    arc("export", "run.toml", "--out", "exported")
    assert_same_model(stored, arc.folder / "exported", stored / "run/rl/adapter")


@released(LATER)
def test_a_submission_gives_the_same_answers_and_keeps_its_episodes(arc, stored):
    flags = ["--tasks=tasks.jsonl", "--out=submission.json", "--minutes=20"]
    arc("submit", "run.toml", *flags, "--set=submit.max_episodes=4")
    fresh = json.loads((arc.folder / "submission.json").read_text())
    recorded = json.loads((stored / "submission.json").read_text())

    assert fresh == recorded

    kept = read_lines(stored / "run/submit/rl/episodes.jsonl")
    assert read_lines(arc.folder / "run/submit/rl/episodes.jsonl")[: len(kept)] == kept


@released(LATER)
def test_a_run_in_a_python_environment_gives_its_best_checkpoint_report_and_export(arc, stored):
    shutil.rmtree(arc.folder / "own/eval")
    (fresh,) = arc.json("eval", "own.toml", "--checkpoint=best")
    (recorded,) = read_lines(stored / "own-eval.json")

    assert fresh["checkpoint"] == recorded["checkpoint"] == "rl/step-000002"
    assert all(fresh[key] == recorded[key] for key in ("score", "pass_at_1", "episode_tokens"))

    arc("report", "run", "own", "--out=both.html")
    arc("report", "own")
    files = [*stored.glob("own/rl/episodes/*.jsonl"), *stored.glob("own/eval/*/episodes.jsonl")]

    assert episodes_in(arc.folder / "own/report.html") == sum(len(read_lines(f)) for f in files)

    arc("export", "own.toml", "--out", "exported")
    assert_same_model(stored, arc.folder / "exported", stored / "own/rl/adapter")


def episodes_in(report):
    """The number of episodes that are embedded in an HTML report."""
    packs = re.findall(r'id="pack-[\d-]+">([^<]*)', report.read_text())
    return sum(len(json.loads(gzip.decompress(base64.b64decode(pack)))) for pack in packs)


def assert_same_model(stored, *adapters):
    ours, theirs = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(stored / "model"), adapter)
        for adapter in adapters
    )
    ids = torch.arange(100)[None]

    assert torch.equal(ours(ids).logits, theirs(ids).logits)


@released(FIRST, LATER)
def test_a_stored_run_keeps_its_gpus_under_a_config_that_now_lists_none(arc, stored):
    def planned_gpus(*settings):
        return arc.json("plan", "run.toml", "--gpu=h100", "--gpus=8", *settings)[0]["gpus"]

    # The run's lists are empty, which meant the first GPU.
    assert planned_gpus() == {"all": 8, "sft": 1, "rl": 1, "servers": 0, "eval": 8}
    assert planned_gpus("--set=run.dir=new")["rl"] == 8

    recorded = arc.folder / "run/config.toml"
    text = recorded.read_text().replace("\nrl = []", "\nrl = [0, 1]")
    text = text.replace("\nservers = []", "\nservers = [2, 3, 4, 5, 6]")
    text = text.replace("\neval = []", "\neval = [7]").replace('api = "none"', 'api = "vllm"')
    # A run folder must not choose the program that a command starts.
    recorded.write_text(text.replace("\ncommand = []", '\ncommand = ["no-such-program"]'))
    # Deterministic mode, which these runs have, cannot use servers.
    any_sampler = "--set=sampler.deterministic=false"
    assert planned_gpus(any_sampler) == {"all": 8, "sft": 1, "rl": 2, "servers": 5, "eval": 1}
    assert planned_gpus(any_sampler, "--set=servers.api=none")["rl"] == 7

    text = arc("plan", "run.toml", "--gpu=h100", "--gpus=8", any_sampler).stderr
    assert '`servers.api` is "vllm"' in text
    assert "no-such-program" not in text
