"""What released versions stored still opens. ../shared/released has a run of each format."""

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


@pytest.fixture(params=["format-1"])
def stored(request, arc):
    """The released folder. The command runs in a writable copy of it."""
    folder = required(SHARED.parent / "released" / request.param)
    shutil.copytree(folder, arc.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for each in [arc.folder, *arc.folder.rglob("*/")]:
        each.chmod(0o755)
    return folder


@pytest.mark.parametrize(("stage", "last"), [("sft", 200), ("rl", 2)])
def test_each_stage_resumes_from_its_weights_and_keeps_its_metrics(arc, stored, stage, last):
    more = options(**{stage: {"steps": last + 1, "learning_rate": 0}})
    assert f"resuming after step {last}" in arc(stage, "run.toml", *more).stderr
    *earlier, new = read_lines(arc.folder / "run" / stage / "metrics.jsonl")
    assert earlier == read_lines(stored / "run" / stage / "metrics.jsonl")
    assert new["step"] == last + 1
    assert torch.equal(weights(arc.folder / "run" / stage), weights(stored / "run" / stage))
    if stage == "sft":
        # The batch is the whole data, and the rate had fallen to nearly 0.
        assert new["loss"] == pytest.approx(earlier[-1]["loss"], rel=1e-3)


def test_evaluating_again_plays_the_stored_episodes(arc, stored):
    shutil.rmtree(arc.folder / "run/eval")
    names = ["sft", "rl", "rl/step-000001"]
    results = arc.json("eval", "run.toml", *(f"--checkpoint={name}" for name in names))
    assert [result["checkpoint"] for result in results] == names
    for ours, theirs in zip(results[:2], read_lines(stored / "eval.json"), strict=False):
        assert ours.keys() >= theirs.keys()
        assert all(ours[key] == theirs[key] for key in ("score", "pass_at_1", "episode_tokens"))
        path = f"run/eval/{ours['checkpoint']}/episodes.jsonl"
        played, kept = (
            [e["input_ids"] for e in read_lines(f / path)] for f in (arc.folder, stored)
        )
        assert sorted(played) == sorted(kept)


def test_traces_the_report_and_the_export_open(arc, stored):
    arc("distill", "distill.toml")
    path = "distilled/traces.jsonl"
    assert (arc.folder / path).read_bytes() == (stored / path).read_bytes()
    from_parquet = arc.json("mask", "traces.parquet", "--model", "model")
    from_lines = arc.json("mask", path, "--model", "model")
    assert [s["input_ids"] for s in from_parquet] == [s["input_ids"] for s in from_lines] != []
    arc("report", "run")
    packs = re.findall(r'id="pack-\d+">([^<]*)', (arc.folder / "run/report.html").read_text())
    shown = sum(len(json.loads(gzip.decompress(base64.b64decode(pack)))) for pack in packs)
    files = [*stored.glob("run/rl/episodes/*"), *stored.glob("run/eval/*/episodes.jsonl")]
    assert shown == sum(len(read_lines(file)) for file in files)

    arc("export", "run.toml", "--out", "exported")
    ids = torch.tensor([from_lines[0]["input_ids"]])
    ours, theirs = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(stored / "model"), adapter)
        for adapter in (arc.folder / "exported", stored / "run/rl/adapter")
    )
    assert torch.equal(ours(ids).logits, theirs(ids).logits)
