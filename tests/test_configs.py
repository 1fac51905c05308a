"""Configs as people write them, and the errors for what cannot work."""

import json
import re
import shutil
import socket
import tomllib
from pathlib import Path

import pytest
from conftest import options
from records import assistant, call, flip_task, tool, trace, user, write_lines
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[1]


@pytest.fixture
def config(arc, tiny):
    write_lines(arc.folder / "tasks.jsonl", [flip_task()])
    sections = "".join(
        f'[{stage}]\ntasks = ["tasks.jsonl"]\n' for stage in ("distill", "rl", "eval")
    )
    sections += 'overlaps = "allow"\n'
    path = arc.folder / "run.toml"
    path.write_text(f'# Größe\n[model]\nname = "{tiny}"\n[episode]\nmax_tokens = 777\n{sections}')
    return path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows_is_read(arc, config, encoding):
    config.write_bytes(config.read_text().replace("\n", "\r\n\r\n").encode(encoding))
    assert arc.json("plan", config)[0]["episode_tokens"] == 777


def test_set_accepts_values_whose_quotes_the_shell_removed(arc, config):
    for name in ("a.jsonl", "b.jsonl"):
        write_lines(arc.folder / name, [trace(user("Q"), assistant("A"))])
    settings = ["sft.data=[a.jsonl, b.jsonl]", "sft.steps=1", "sft.warmup=.5", "run.dir=2026"]
    settings += ["rl.tasks=other.jsonl", "sft.rename_tools.run=python", "rl.clip.high=1"]

    arc("sft", config, *(part for setting in settings for part in ("--set", setting)))

    resolved = tomllib.loads((arc.folder / "2026" / "config.toml").read_text())
    assert resolved["sft"]["data"] == ["a.jsonl", "b.jsonl"]
    assert resolved["sft"]["warmup"] == 0.5
    assert resolved["sft"]["rename_tools"] == {"run": "python"}
    assert resolved["rl"]["tasks"] == [{"source": "other.jsonl"}]
    assert resolved["rl"]["clip"]["high"] == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[sft]\nlearnig_rate = 1e-4", "unknown key `sft.learnig_rate`.*`learning_rate`"),
        ("[lroa]\nrank = 8", "unknown key `lroa`.*`lora`"),
        ("[sft]\nrank = 8", "unknown key `sft.rank`.*`lora.rank`"),
        ("[sft]\nepochs = 'two'", "run.toml: `sft.epochs`: invalid type"),
        ("[sft]\nbatch_size = -1", "run.toml: `sft.batch_size`"),
        ("[sft]\nbatch_size = 0", "`sft.batch_size` cannot be 0"),
        ("[sft]\nlearning_rate = nan", "`sft.learning_rate` cannot be NaN"),
        ("[sampler]\ntemperature = 0.6", "`sampler.temperature` cannot be set.*bias its gradient"),
        ("[servers]\ntop_p = 0.8", "`servers.top_p` cannot be set.*bias its gradient"),
        ("[servers]\nurls = ['http://a']", "without `servers.api`"),
        ("[devices]\nsft = [0, 0]", "names a GPU twice"),
        ("[trainer]\noffload = true\nrecompute = false", "`trainer.offload`"),
        ("[sft]\ndecay = 'cos'", "`sft.decay`.*`cosine`"),
        ("[sft]\n\ndata = traces", "run.toml:15: "),
        ("[sft]\ndata = ['gone.jsonl']", "cannot read gone.jsonl: no such file"),
        ("", "no traces at runs/default/traces.jsonl.*distill"),
    ],
)
def test_a_mistake_in_a_config_is_named(arc, config, text, expected):
    config.write_text(config.read_text() + text)

    assert re.search(expected, arc.refusal("sft", config), re.S)
    assert not (arc.folder / "runs").exists()


def test_mistakes_on_the_command_line_are_named(arc, config):
    assert "cannot read gone.toml: no such file" in arc.refusal("sft", "gone.toml")
    assert "did you mean `epochs`" in arc.refusal("sft", config, "--set", "sft.epoch=1")
    assert "has no value" in arc.refusal("sft", config, "--set", "sft.epochs")
    assert "is not a folder" in arc.refusal("sft", config, "--set", "model.name=./gone")
    assert "no run has been trained" in arc.refusal("rl")
    assert "run `arc-train sft` first" in arc.refusal("rl", config)


def test_an_architecture_that_the_native_back_end_lacks_is_named(arc, config, tiny):
    model = shutil.copytree(tiny, arc.folder / "model")
    (model / "config.json").write_text(json.dumps({"model_type": "gpt2"}))

    refusal = arc.refusal("sft", config, *options(model={"name": "model", "backend": "native"}))

    assert "the architecture `gpt2` is not supported" in refusal


def test_an_unreachable_hub_is_named(arc, config):
    # A port that is bound but not listening refuses connections, and no other process can take it.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(arc.folder), "no_proxy": "127.0.0.1"}
        text = arc("sft", config, "--set", "model.name=some/model", status=1, env=env).stderr

    assert "cannot download `some/model` from the model hub" in text
    assert "\nhint: " in text
    assert "Traceback" not in text


def test_a_cached_model_opens_without_waiting_for_an_unreachable_hub(arc, config, tiny):
    repository = arc.folder / "models--some--model"
    commit = "a" * 40
    shutil.copytree(tiny, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    write_lines(arc.folder / "one.jsonl", [trace(user("Q"), assistant("A"))])

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(arc.folder), "no_proxy": "127.0.0.1"}
        settings = options(model={"name": "some/model"}, sft={"data": "one.jsonl"})
        text = arc("sft", config, *settings, env=env).stderr

    assert "Retrying" not in text


def test_a_run_keeps_its_revision_when_the_hubs_main_moves(arc, config, tiny):
    repository = arc.folder / "models--some--model"
    old_commit = "a" * 40
    new_commit = "b" * 40
    shutil.copytree(tiny, repository / "snapshots" / old_commit)
    new_weights = shutil.copytree(tiny, repository / "snapshots" / new_commit) / "model.safetensors"
    save_file({name: -tensor for name, tensor in load_file(new_weights).items()}, new_weights)
    (repository / "refs").mkdir()
    write_lines(arc.folder / "one.jsonl", [trace(user("Q"), assistant("A"))])
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(arc.folder)}
    command = ["sft", config, *options(model={"name": "some/model"}, sft={"data": "one.jsonl"})]

    (repository / "refs/main").write_text(old_commit)

    arc(*command, "--set=sft.steps=1", env=env)

    (repository / "refs/main").write_text(new_commit)
    assert "resuming after step 1" in arc(*command, "--set=sft.steps=2", env=env).stderr

    arc(*command, *options(run={"dir": "named"}, model={"revision": old_commit}), env=env)
    manifest = json.loads((arc.folder / "named/manifest.json").read_text())
    assert manifest["model"]["revision"] == old_commit


def test_plan_reports_the_share_of_traces_that_fit_and_end_in_an_answer(arc, config):
    step = [assistant("", "T", [call("1")]), tool("1")]
    endings = [[assistant("A")], [assistant("A" * 900)], [], [assistant("B")]]
    write_lines(arc.folder / "t.jsonl", [trace(user("Q"), *step, *ending) for ending in endings])

    (plan,) = arc.json("plan", config, "--set", "sft.data=t.jsonl", "--set", "sft.too_long=cut")

    audit = plan["sft"]["audit"]
    assert plan["sft"]["fits_and_answers"] == 0.5
    assert audit["kept"] == 4
    assert audit["cut"] == 1
    assert not (arc.folder / "runs").exists()


def test_the_shipped_qwen_config_plans_without_weights(arc, qwen3):
    settings = ["--set", f"model.name={qwen3}", "--set", "sampler.memory_gb=40"]

    (plan,) = arc.json("plan", ROOT / "configs/qwen14b.toml", *settings)

    assert round(plan["parameters"] / 1e9, 1) == 14.8
    assert [tasks["tasks"] for tasks in plan["tasks"]] == [1000, 1000, 120]
    # 8 episodes x 32,768 tokens x 40 layers x 8 heads x 128 numbers x (key, value) x 2 bytes.
    assert plan["cache_bytes"] == 8 * 32768 * 40 * 8 * 128 * 2 * 2
