"""Runs whose files are damaged, that collapse, that run out of memory, or that are started anew."""

import hashlib
import json
import os
import re
import resource
import shutil
import signal
import tomllib

import psutil
import pytest
import torch
from coin_flip import set_up, weights
from conftest import Command, options, ranks_of, wait_for
from records import assistant, read_lines, trace, user, write_lines
from sampling_server import SamplingServer

SHORT_SFT = ["sft", "run.toml", *options(sft={"steps": 6, "checkpoint_every": 2})]


@pytest.fixture(scope="module")
def short_run(module_arc, tiny):
    set_up(module_arc.folder, tiny)
    module_arc(*SHORT_SFT)
    return module_arc.folder


@pytest.fixture
def stage(arc, short_run):
    """Copies the run with six steps of SFT, and returns the folder of its SFT stage."""
    shutil.copytree(short_run, arc.folder, dirs_exist_ok=True)
    return arc.folder / "run/sft"


def zero_blocks(path):
    """Overwrites 16 KiB in the middle of the file with zeros."""
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(16 << 10))


def checkpoint_steps(stage):
    return [int(path.name.removeprefix("step-")) for path in sorted(stage.glob("checkpoints/*"))]


@pytest.mark.parametrize("damage", [zero_blocks, lambda path: os.truncate(path, 100), os.remove])
@pytest.mark.parametrize("file", ["optimizer.safetensors", "adapter/adapter_model.safetensors"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(arc, stage, file, damage):
    unbroken = weights(stage)
    damage(stage / "checkpoints/step-000006" / file)

    text = arc(*SHORT_SFT).stderr
    assert "warning: a damaged checkpoint" in text
    assert file in text
    assert "after step 4" in text
    assert torch.equal(weights(stage), unbroken)
    assert checkpoint_steps(stage) == [2, 4, 6]
    assert (stage / "set-aside/step-000006-1/state.json").exists()


def test_checksums_are_sha256_and_a_changed_adapter_is_refused_and_restored(arc, stage):
    path = stage / "adapter/adapter_model.safetensors"
    unbroken = weights(stage)
    sums = json.loads((stage / "adapter/checksums.json").read_text())

    assert sums[path.name] == hashlib.sha256(path.read_bytes()).hexdigest()

    export = ["export", "run.toml", "--out=out"]
    config = stage / "adapter/adapter_config.json"
    unchanged = config.read_text()
    config.write_text(unchanged + "\n")

    assert "adapter_config.json does not match its checksum" in arc.refusal(*export)

    config.write_text(unchanged)
    zero_blocks(path)
    for command in (export, ["rl", "run.toml"], ["eval", "run.toml", "--checkpoint=sft"]):
        assert f"{path.name} does not match its checksum" in arc.refusal(*command)

    arc(*SHORT_SFT)
    assert torch.equal(weights(stage), unbroken)


def test_an_unreadable_adapter_is_refused_before_anything_is_stored(arc, stage):
    (stage / "adapter/checksums.json").unlink()
    (stage / "adapter/adapter_model.safetensors").unlink()

    for command in (["rl", "run.toml"], ["eval", "run.toml", "--checkpoint=sft"]):
        assert "adapter_model.safetensors" in arc.refusal(*command)
    assert not (stage.parent / "rl").exists()
    assert not list(stage.parent.glob("eval/sft/*.jsonl"))


def test_lines_zeroed_by_a_power_cut_are_set_aside_and_played_again(after_sft):
    arc = after_sft
    command = ["eval", "run.toml", "--checkpoint=sft", "--set=eval.samples=2"]

    (unbroken,) = arc.json(*command)
    journal = arc.folder / "run/eval/sft/episodes.jsonl"
    first, second, *rest = journal.read_bytes().splitlines(keepends=True)
    zeroed_start = bytes(len(first) - 9) + first[-9:]
    zeroed_end = rest[0][:50] + bytes(4096)
    journal.write_bytes(zeroed_start + second + zeroed_end)
    (arc.folder / "run/eval/sft/result.json").write_bytes(bytes(100))
    done = arc(*command, "--json")

    assert "torn lines (2) are set aside" in done.stderr
    assert "after 1 episodes" in done.stderr
    assert json.loads(done.stdout) == unbroken


def test_a_stored_episode_with_a_changed_digit_is_played_again(after_sft):
    arc = after_sft
    command = ["eval", "run.toml", "--checkpoint=sft", "--set=eval.samples=2"]

    (unbroken,) = arc.json(*command)
    journal = arc.folder / "run/eval/sft/episodes.jsonl"
    journal.write_text(journal.read_text().replace('"input_ids":[', '"input_ids":[7,', 1))
    done = arc(*command, "--json")

    assert "torn lines (1) are set aside" in done.stderr
    assert json.loads(done.stdout) == unbroken


def test_the_record_says_which_settings_made_which_steps(arc, stage):
    def rate(path):
        return tomllib.loads(path.read_text())["sft"]["learning_rate"]

    faster = options(sft={"learning_rate": 0.5})
    assert "nothing is trained with `sft.learning_rate` = 0.5" in arc(*SHORT_SFT, *faster).stderr
    assert rate(stage.parent / "config.toml") == 3e-3

    refusal = arc.refusal(*SHORT_SFT, "--set=sft.steps=5")
    assert "has taken 6 steps, and the config asks for 5" in refusal

    text = arc(*SHORT_SFT, *faster, "--set=sft.steps=7").stderr
    assert "from step 7 on, `sft.learning_rate` = 0.5" in text

    rates = {path.stem: rate(path) for path in stage.glob("configs/*")}
    assert rates == {"from-step-000001": 3e-3, "from-step-000007": 0.5}


def test_a_stages_log_has_its_notes_and_its_error(arc, stage):
    arc.refusal(*SHORT_SFT, "--set=sft.batch_size=1")
    first, second = (stage.parent / "logs/sft.log").read_text().split("starts, as process")[1:]
    assert "4 traces" in first
    assert "GMT  done" in first
    assert "GMT  error: cannot resume run/sft: its batch_size has changed from 4 to 1" in second


def test_sighup_saves_and_rl_starts_from_the_unfinished_stage_only_by_name(after_sft):
    arc = after_sft
    endless = options(sft={"steps": 10**6, "learning_rate": 0})

    with arc.background("sft", "run.toml", *endless) as job:
        wait_for(lambda: arc.steps("sft") > 151, job)
        job.send_signal(signal.SIGHUP)
        text = job.communicate()[1]

    assert job.returncode == 128 + signal.SIGHUP
    assert f"step {arc.steps('sft')} is saved" in text

    name = f"sft/step-{arc.steps('sft'):06}"
    assert f'"{name}"' in arc.refusal("rl", "run.toml")

    arc("rl", "run.toml", *options(rl={"start_from": name, "steps": 1}))


def test_a_collapse_keeps_the_healthy_checkpoint_and_rl_can_restart_from_it(after_sft):
    arc = after_sft
    stage = after_sft.folder / "run/rl"
    rl = ["rl", "run.toml", *options(run={"keep_checkpoints": 1}, rl={"groups": 1, "refills": 3})]

    arc(*rl, *options(rl={"steps": 1, "learning_rate": 1e-6}))
    healthy = weights(stage)
    for _ in range(2):
        text = arc(*rl, *options(rl={"steps": 20, "learning_rate": 0.5}), status=1).stderr
        assert "collapsed after step 2" in text
        assert "`arc-train rl --from-step 1`" in text
        assert checkpoint_steps(stage)[0] == 1
        assert torch.equal(weights(stage), healthy)

    arc(*rl, "--from-step=1", *options(rl={"steps": 3, "learning_rate": 1e-6}))
    assert [line["reward"] > 0 for line in read_lines(stage / "metrics.jsonl")] == [True] * 3
    assert list(stage.glob("set-aside/*/metrics.jsonl"))


def test_rl_resumes_with_new_harness_keys_but_not_with_another_prompt_wording(arc, trained):
    shutil.copytree(trained.folder, arc.folder, dirs_exist_ok=True)
    checkpoint = arc.folder / "run/rl/checkpoints/step-000008"
    for sums in checkpoint.rglob("checksums.json"):
        sums.unlink()

    # An earlier release recorded fewer keys of the harness.
    state = json.loads((checkpoint / "state.json").read_text())
    state["inputs"]["harness"] = {"prompt": "brief"}
    (checkpoint / "state.json").write_text(json.dumps(state))

    assert "resuming after step 8" in arc("rl", "run.toml").stderr

    record = json.loads((checkpoint / "adapter/arc_train.json").read_text())
    record["harness"]["wording"] = "earlier"
    (checkpoint / "adapter/arc_train.json").write_text(json.dumps(record))

    assert "its harness has changed: wording" in arc.refusal("rl", "run.toml")


def test_a_failure_in_a_steps_second_update_saves_the_step_before(after_sft, tiny):
    arc = after_sft
    stage = after_sft.folder / "run/rl"

    class Drifting(SamplingServer):
        """From step 2 on, returns wrong log-probabilities for the prompt in `self.second`."""

        def route(self, path, body):
            status, answer = super().route(path, body)
            if path == "/completions" and arc.steps("rl") and body["prompt"][:60] == self.second:
                logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
                logprobs[:] = [logprob - 1 for logprob in logprobs]
            return status, answer

    with Drifting(tiny) as server:
        server.second = None
        servers = {"api": "vllm", "urls": server.url, "staleness": 0}
        rl = ["rl", "run.toml", *options(servers=servers)]
        rl += options(rl={"updates": 2, "steps": 2, "group_size": 12})
        arc(*rl)
        expected = weights(stage / "checkpoints/step-000001")
        episodes = [e for e in read_lines(stage / "episodes/step-000002.jsonl") if e["trained"]]
        first = episodes[0]["input_ids"][:60]
        second = episodes[-1]["input_ids"][:60]

        # Train again, and let the server spoil the second group of step 2.
        shutil.rmtree(stage)
        server.second = second
        text = arc(*rl, "--set=rl.checkpoint_every=9", status=1).stderr

    assert first != second
    assert "step 1 is saved" in text
    assert torch.equal(weights(stage), expected)


def test_a_moved_model_keeps_its_evaluations_and_a_changed_one_is_evaluated_again(after_sft, tiny):
    arc = after_sft

    def episodes_with(model):
        settings = options(model={"name": model}, eval={"samples": 1})
        arc("eval", "run.toml", "--checkpoint=base", *settings)
        return len(read_lines(arc.folder / "run/eval/base/episodes.jsonl"))

    moved = shutil.copytree(tiny, arc.folder / "moved", copy_function=shutil.copyfile)
    assert [episodes_with(str(tiny)), episodes_with("moved")] == [2, 2]

    zero_blocks(moved / "model.safetensors")
    assert episodes_with("moved") == 4


def sft_with_memory_limit(arc, traces, ranks):
    """Runs one SFT step, with a single micro-batch on each rank. Returns its status and stderr.

    The last rank's memory may grow by only 400 MiB from the moment that the data is read.
    """
    write_lines(arc.folder / "traces.jsonl", traces)
    # The command blocks on reading this pipe until the limit is set.
    gate = arc.folder / "gate.jsonl"
    os.mkfifo(gate)
    settings = options(
        sft={"steps": 1, "batch_size": len(traces), "data": ["traces.jsonl", gate.name]}
    )
    settings += options(
        trainer={"micro_batch_tokens": 10**6, "recompute": False}, episode={"max_tokens": 4096}
    )
    settings += options(devices={"peak_tflops": 1, "cpu_ranks": ranks})
    with arc.background("sft", "run.toml", *settings) as job:
        with gate.open("w"):
            process = ranks_of(job)[-1] if ranks > 1 else psutil.Process(job.pid)
            limit = process.memory_info().data + (400 << 20)
            process.rlimit(resource.RLIMIT_DATA, (limit, limit))
        text = job.communicate()[1]
    return job.returncode, text


LONG_TRACES = [trace(user(f"{n} " + "7" * 900), assistant("A", "T")) for n in range(150)]


@pytest.fixture(scope="module")
def unlimited_step(tmp_path_factory, tiny):
    """The metrics of a step on `LONG_TRACES` without a memory limit."""
    arc = Command(tmp_path_factory.mktemp("usual"))
    set_up(arc.folder, tiny)
    write_lines(arc.folder / "traces.jsonl", LONG_TRACES)
    settings = options(sft={"steps": 1, "batch_size": 150}, episode={"max_tokens": 4096})
    arc("sft", "run.toml", *settings)
    return read_lines(arc.folder / "run/sft/metrics.jsonl")[0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_runs_out_of_memory_is_retried_and_gives_the_same_gradient(
    arc, tiny, unlimited_step, ranks
):
    set_up(arc.folder, tiny)
    status, text = sft_with_memory_limit(arc, LONG_TRACES, ranks)
    assert status == 0, text
    assert "step 1 ran out of memory" in text, text
    assert "error" not in text, text

    (retried,) = read_lines(arc.folder / "run/sft/metrics.jsonl")
    assert retried["grad_norm"] == pytest.approx(unlimited_step["grad_norm"], rel=1e-4)


def test_openmps_threads_spin_only_briefly_unless_the_user_has_chosen(arc, monkeypatch):
    # An earlier test may have set this variable by using the Python API.
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)

    def spins(**env):
        text = arc("--version", env={"OMP_DISPLAY_ENV": "verbose", **env}).stderr
        return int(re.search(r"GOMP_SPINCOUNT = '(\d+)'", text)[1])

    # libgomp's own default is 300,000, with which a busy neighbour makes a run ten times slower.
    assert spins() <= 10_000
    assert spins(GOMP_SPINCOUNT="77777") == 77_777
    assert spins(OMP_WAIT_POLICY="passive") == 0


def test_a_terminated_import_leaves_no_draft(arc):
    pipe = arc.folder / "in.jsonl"
    os.mkfifo(pipe)

    with arc.background("traces", "import", pipe, "--out=out.jsonl") as job, pipe.open("w"):
        job.terminate()
        job.wait()

    assert os.listdir(arc.folder) == ["in.jsonl"]
