"""Several ranks under the real torchrun, over Gloo."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time

import psutil
import pytest
from coin_flip import flat, set_up
from conftest import COMMAND, options, ranks_of, wait_for
from records import assistant, read_lines, trace, user, write_lines
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow
TWO_RANKS = options(devices={"cpu_ranks": 2})
ENDLESS = options(sft={"steps": 10**6, "checkpoint_every": 10**6})


def take_result(arc, stage, step):
    """Returns a stage's optimiser state and metrics, and deletes the stage.

    AdamW's running means are weighted sums of the gradients and of their squares, so equal states
    show equal gradients.
    """
    folder = arc.folder / "run" / stage
    state = flat(folder / f"checkpoints/step-{step:06}/optimizer.safetensors")[:-1]
    metrics = read_lines(folder / "metrics.jsonl")
    shutil.rmtree(folder)
    keys = ["loss", "grad_norm", "trained_tokens", "validation_loss", "reward", "kl"]
    return state, [line.get(key, 0) for line in metrics for key in keys]


def assert_same(one, other):
    state, metrics = one
    other_state, other_metrics = other
    assert (state - other_state).norm() < 1e-4 * state.norm()
    assert metrics == pytest.approx(other_metrics, rel=1e-4, abs=1e-6)


@pytest.fixture
def uneven_sft(arc, tiny):
    """An SFT command on traces of very uneven lengths. Each epoch's last step idles a rank."""
    set_up(arc.folder, tiny)
    answers = ["0", "7" * 99, "12" * 20, "3" * 5]
    traces = [trace(user(f"Q{len(answer)}"), assistant(answer, "T")) for answer in answers]
    write_lines(arc.folder / "traces.jsonl", traces)
    return ["sft", "run.toml", *options(sft={"steps": 4, "batch_size": 2, "validation": 0.25})]


def test_two_nodes_on_loopback_give_the_sft_gradients_of_one_process(arc, uneven_sft):
    arc(*uneven_sft)
    alone = take_result(arc, "sft", 4)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [COMMAND.with_name("torchrun"), "--nnodes=2", "--nproc-per-node=1", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]

    # The second node has the config and the model, but neither the data nor the run folder.
    other = arc.folder / "other"
    other.mkdir()
    shutil.copy(arc.folder / "run.toml", other)

    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={rank}", COMMAND, *uneven_sft], cwd=cwd, env=env)
        for rank, cwd in enumerate([arc.folder, other])
    ]

    assert [node.wait() for node in nodes] == [0, 0]

    assert_same(alone, take_result(arc, "sft", 4))
    assert [path.name for path in other.iterdir()] == ["run.toml"]


def test_two_ranks_give_the_rl_gradients_and_the_scores_of_one(after_sft):
    arc = after_sft
    command = ["rl", *options(rl={"steps": 2, "updates": 2, "kl": 0.1}, eval={"samples": 6})]
    command += options(sampler={"max_episodes": 3})

    arc(*command)
    alone = take_result(arc, "rl", 2)
    assert "the first of 2 ranks" in arc(*command, *TWO_RANKS).stderr

    assert_same(alone, take_result(arc, "rl", 2))

    scores = arc.json("eval", "--checkpoint", "base", "--checkpoint", "sft", *TWO_RANKS)
    shutil.rmtree(arc.folder / "run/eval")
    one = options(devices={"cpu_ranks": 1})

    assert arc.json("eval", "--checkpoint", "base", "--checkpoint", "sft", *one) == scores
    assert 0 < scores[1]["pass_at_1"] < 1


@pytest.mark.parametrize("blow", ["kill a rank", "terminate torchrun"])
def test_a_job_that_is_ended_says_why_saves_and_leaves_no_rank(arc, tiny, blow):
    set_up(arc.folder, tiny)
    with arc.background("sft", "run.toml", *ENDLESS, *TWO_RANKS) as job:
        wait_for(lambda: arc.steps("sft") >= 3, job)
        ranks = ranks_of(job)
        if blow == "kill a rank":
            ranks[1].kill()
        else:
            job.send_signal(signal.SIGTERM)
        text = job.communicate()[1]

    assert job.returncode == (1 if blow == "kill a rank" else 143), text
    assert ("rank 1 died of SIGKILL" in text) == (blow == "kill a rank")
    assert f"step {arc.steps('sft')} is saved" in text
    assert "Traceback" not in text
    assert not any(rank.is_running() for rank in ranks)

    # A single process can resume the checkpoint of two ranks.
    last = options(sft={"steps": arc.steps("sft") + 1})
    assert "resuming after step" in arc("sft", "run.toml", *last).stderr


def cpu_seconds(process):
    """User and system time."""
    return sum(process.cpu_times()[:2])


def slow_down(process, until):
    """Limits the process to about a thirtieth of a core, as if its model were large."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while not until():
            process.suspend()
            time.sleep(0.3)
            used = cpu_seconds(process)
            process.resume()
            wait_for(lambda: until() or cpu_seconds(process) > used)  # noqa: B023


def test_the_leader_abandons_the_step_and_saves_when_a_rank_dies(arc, tiny):
    set_up(arc.folder, tiny)
    traces = [trace(user(f"{n} " + "7" * 200), assistant("A", "T")) for n in range(800)]
    write_lines(arc.folder / "traces.jsonl", traces)
    long_steps = options(sft={"batch_size": 800}, trainer={"micro_batch_tokens": 1})

    with arc.background("sft", "run.toml", *ENDLESS, *TWO_RANKS, *long_steps) as job:
        wait_for(lambda: arc.steps("sft") >= 1, job)
        leader, follower = ranks_of(job)
        # Once the follower is computing again, the next step's samples have been distributed.
        used = cpu_seconds(follower)
        wait_for(lambda: cpu_seconds(follower) > used + 0.2, job)
        follower.kill()
        slow_down(leader, until=(arc.folder / "run/sft/checkpoints").exists)
        text = job.communicate()[1]

    assert "rank 1 has died" in text, text
    assert f"step {arc.steps('sft')} is saved" in text, text


def test_a_mistake_that_only_the_leader_sees_is_reported_once(arc, tiny):
    set_up(arc.folder, tiny)
    text = arc.refusal("sft", "run.toml", *TWO_RANKS, *options(sft={"data": "gone.jsonl"}))
    assert text.count("error: ") == 1
    assert "gone.jsonl" in text


def test_a_frozen_rank_is_named_and_the_job_saves_and_ends(arc, tiny):
    set_up(arc.folder, tiny)
    impatient = "--set=devices.patience_seconds=10"

    with arc.background("sft", "run.toml", *ENDLESS, *TWO_RANKS, impatient) as job:
        wait_for(lambda: arc.steps("sft") >= 3, job)
        leader, follower = ranks_of(job)
        follower.suspend()
        wait_for(lambda: not leader.is_running())
        # torchrun would kill the follower too, but only after half a minute.
        follower.kill()
        text = job.communicate()[1]

    assert job.returncode == 1, text
    assert "rank 1 has been silent for 10 seconds" in text, text
    assert f"step {arc.steps('sft')} is saved" in text
    assert "Traceback" not in text


def launch_failing_ranks(arc, arguments, folders):
    """Starts a rank of a two-rank job in each folder, without torchrun.

    Every rank must fail. Returns the stderr of each.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    env = os.environ | env | {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    ranks = [
        subprocess.Popen(
            [COMMAND, *arguments],
            cwd=arc.folder / folder,
            env=env | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, folder in enumerate(folders)
    ]
    texts = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1] * len(ranks), texts
    return texts


def test_joining_ends_if_a_rank_never_comes(arc, tiny):
    set_up(arc.folder, tiny)
    (text,) = launch_failing_ranks(
        arc, ["sft", "run.toml", "--set=devices.patience_seconds=2"], ["."]
    )

    assert "not all ranks joined within 10 seconds" in text


def test_a_sampler_failure_on_a_follower_ends_the_job_with_its_cause(arc, tiny):
    for folder in ("leader", "follower"):
        shutil.copytree(tiny, arc.folder / folder / "model")
        set_up(arc.folder / folder, "model")

    path = arc.folder / "follower/model/model.safetensors"
    save_file({name: tensor * float("nan") for name, tensor in load_file(path).items()}, path)
    text, _ = launch_failing_ranks(
        arc, ["eval", "run.toml", "--set=eval.samples=2"], ["leader", "follower"]
    )

    assert "rank 1 failed: the model's output is not a number" in text


def test_balanced_steps_cover_each_epoch_and_outlast_a_change_of_the_setting(arc, tiny):
    set_up(arc.folder, tiny)
    traces = [trace(user(f"Q{n}"), assistant("7" * (1 + n * n % 61), "T")) for n in range(42)]
    write_lines(arc.folder / "traces.jsonl", traces)

    def trained_tokens(*stretches):
        for steps, balance_ranks in stretches:
            settings = {"steps": steps, "batch_size": 4, "balance_ranks": balance_ranks}
            arc("sft", "run.toml", *options(sft=settings))
        lines = read_lines(arc.folder / "run/sft/metrics.jsonl")
        shutil.rmtree(arc.folder / "run")
        return [line["trained_tokens"] for line in lines]

    # An epoch has 11 steps, which is one whole window of 8 and a short one.
    plain = trained_tokens((22, 1))
    balanced = trained_tokens((22, 2))
    assert sum(balanced[:11]) == sum(balanced[11:]) == sum(plain[:11])
    assert max(balanced[:8]) - min(balanced[:8]) < (max(plain[:8]) - min(plain[:8])) / 2
    assert trained_tokens((3, 2), (22, 1)) == balanced
