"""What commands ask of null GPUs: which cards they take, and how they meet a machine's faults."""

import json
import os
import subprocess
import sys

import pytest
from command import STAND_IN_REWARD, Runs
from conftest import wait_for
from null_runs import stand_in_servers, trace_command, trace_line
from nullgpu import NullGpu, Trace, read_traces
from nullgpu.traces import DRAW
from records import flip_task
from workloads import COMMAND, metrics, write_description, write_empty_model, write_traces

pytestmark = pytest.mark.slow
MIB = 1 << 20
NODE = NullGpu(count=8, stop_token=258)
ONE_GPU = NullGpu(stop_token=258)
# Qwen3-14B's heads in a model that starts quickly.
NARROW = {"hidden_size": 640, "intermediate_size": 2176, "vocab_size": 1024, "num_hidden_layers": 4}
NARROW |= {"num_attention_heads": 5, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def description(tmp_path_factory):
    return write_description(tmp_path_factory.mktemp("sizes") / "description")


@pytest.fixture
def runs(tmp_path, description):
    model = write_empty_model(description, tmp_path / "model", **NARROW)
    traces = write_traces(tmp_path / "traces.jsonl", [300, 200])
    settings = {"model.name": model, "sft.data": traces, "sft.steps": 1, "eval.samples": 1}
    return Runs(tmp_path, settings | {"harness.prompt": "brief", "episode.max_tokens": 400})


def test_ranks_take_the_listed_gpus_and_their_parent_takes_none(runs):
    done = trace_command(NODE, runs | {"devices.sft": [5, 3]}, "sft").checked()
    assert done.contexts() == [[5], [3]]
    for rank in done.traces:
        assert {"broadcast", "reduce"} == {event["name"] for event in rank.of("collective")}


def test_without_lists_rl_divides_the_gpus_between_trainer_and_servers_and_keeps_that(runs):
    runs |= {"rl.start_from": "base", "rl.steps": 1, "rl.groups": 2, "rl.group_size": 2}
    runs |= {"rl.tasks": runs.new_folder() / "task.json", "eval.overlaps": "allow"}
    (runs.settings["rl.tasks"]).write_text(json.dumps(flip_task()))
    runs |= STAND_IN_REWARD | stand_in_servers(20)
    folder = runs.new_folder()

    def rl_on(gpus, steps):
        node = NullGpu(count=gpus, stop_token=258)
        done = trace_command(node, runs | {"rl.steps": steps}, "rl", folder).checked()
        assert len(metrics(done.run, "rl")) == steps
        return done.contexts(), done.stderr.count("http://") // 2

    assert rl_on(gpus=3, steps=1) == ([[0]], 2)
    assert rl_on(gpus=8, steps=2) == ([[0]], 2)
    # One GPU has no room for a server, so it samples and trains in turn.
    assert rl_on(gpus=1, steps=3) == ([[0]], 0)


@pytest.mark.parametrize(("gpus", "taken"), [(8, 7), (1, 0)])
def test_solve_takes_the_gpu_of_evaluations_if_the_machine_has_it(runs, gpus, taken):
    folder = runs.new_folder()
    config, *settings = (runs | {"devices.eval": [7]}).arguments(folder)
    line = [*COMMAND, "solve", str(folder / "task.json"), f"--config={config}", *settings]
    done = trace_line(NullGpu(count=gpus, stop_token=258), runs, line, folder).checked()
    assert done.contexts() == [[taken]]


def test_watching_scores_each_checkpoint_on_its_own_gpu_beside_training(runs):
    runs |= {"devices.sft": [2], "devices.eval": [6], "sft.steps": 3, "sft.checkpoint_every": 1}
    folder = runs.new_folder()
    line = [*COMMAND, "eval", "--watch", *runs.arguments(folder)]
    env = os.environ | NODE.environment(folder / "watcher")
    with subprocess.Popen(line, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert trace_command(NODE, runs, "sft", folder).checked().contexts() == [[2]]
            wait_for(lambda: len(list(folder.glob("run/eval/*/result.json"))) == 3, watcher)
        finally:
            watcher.terminate()
        assert "CUDA graphs" not in watcher.stderr.read()
    (trace,) = read_traces(folder / "watcher")
    assert trace.contexts() == [6] and trace.of("replay") and not trace.of("rejected")


def test_an_old_driver_is_named_and_stops_only_what_needs_a_gpu(runs):
    folder = runs.new_folder()
    runs.run("sft", folder)
    old = NullGpu(fault="old-driver")

    refused = trace_command(old, runs, "eval", folder)
    assert refused.status == 2 and "supports CUDA 12.8" in refused.stderr
    assert "hint: install driver 580 or later" in refused.stderr
    findings = trace_command(old, runs, "doctor", folder, ["--json"]).stdout.splitlines()
    assert "driver 580" in json.loads(findings[0])["hint"]

    trace_command(
        old, runs, "export", folder, ["--out=exported", "--merge", "--allow-lost-update"]
    ).checked()
    assert (runs.scratch / "exported/config.json").exists()


def test_commands_that_run_no_model_hold_no_context(runs):
    tasks = runs.scratch / "turn.json"
    tasks.write_text(json.dumps(flip_task()))
    runs |= {"episode.max_tokens": 30_000, "harness.prompt": "full"}
    runs |= {"distill.tasks": tasks, "eval.overlaps": "allow", "teacher.api": "search"}
    assert trace_command(NODE, runs, "distill").checked().contexts() == []


def test_without_cudnn_training_goes_on_with_flash_attention(runs):
    runs |= {"sft.data": write_traces(runs.scratch / "long.jsonl", [2000]), "sft.max_tokens": 2000}
    done = trace_command(NullGpu(fault="broken-cudnn"), runs, "sft")
    (warning,) = [line for line in done.stderr.splitlines() if "cuDNN" in line]
    assert done.status == 0 and warning.startswith("warning: cuDNN's attention is not used")
    assert "twin" not in done.stderr and done.steps()[0].kernels("flash_bwd")


def test_the_plain_cache_builds_no_cudnn_plans(runs):
    done = trace_command(ONE_GPU, runs | {"model.kernels": "plain"}, "eval").checked()
    _, *sampling = done.traces[0].split_after(DRAW)[1:]
    # The first stretch has the trial of the cache, after those of training's attention.
    assert len(sampling) > 2 and not any(step.of("cudnn_plan") for step in sampling)


def test_fp8_on_an_a100_names_the_gpu_as_the_cause(runs):
    runs |= {"model.quantization": "fp8"}
    done = trace_command(NullGpu("a100"), runs, "doctor", arguments=["--json"])
    (kernels,) = [each for each in map(json.loads, done.stdout.splitlines()) if "twin" in str(each)]
    assert "need sm_89 or later" in kernels["detail"] and "this is sm_80" in kernels["detail"]
    assert "`model.quantization`" in kernels["hint"] and "compiler" not in kernels["hint"]


def test_a_kernel_that_triton_cannot_compile_is_named_with_the_compilers_reason(runs):
    """Without our own check of the card, the FP8 kernel reaches the compiler."""
    program = """
from arc_train import kernels, launcher
kernels.load(interpret=False)
kernels.fp8._check_has_fp8 = lambda device: None
exit(launcher.main())
"""
    folder = runs.new_folder()
    arguments = (runs | {"model.quantization": "fp8"}).arguments(folder)
    line = [sys.executable, "-c", program, "sft", *arguments]
    done = trace_line(NullGpu("a100"), runs, line, folder)
    (warning,) = [each for each in done.stderr.splitlines() if "plain twin" in each]
    assert done.status == 0 and "Triton cannot compile quantize_fp8: " in warning
    assert "fp8e4nv not supported" in warning


def test_weights_cross_in_large_pinned_pieces_that_the_host_seldom_waits_for(runs, description):
    model = write_empty_model(
        description, runs.scratch / "wide", fill_on_device=False, num_hidden_layers=1
    )
    weights = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    runs |= {"model.name": model, "lora.rank": 1, "devices.peak_tflops": 1}
    step = trace_command(NullGpu(), runs, "sft").checked().steps()[0]

    uploads = [each for each in step.of("copy") if each["direction"] == "upload"]
    pieces = [each for each in uploads if each["bytes"] > 8 * MIB]
    assert sum(each["bytes"] for each in pieces) == pytest.approx(weights, rel=0.01)
    assert not any(each["pageable"] for each in pieces) and len(pieces) < weights / (48 * MIB)
    places = [at for at, event in enumerate(step.events) if event in pieces]
    loading = Trace(None, step.events[places[0] : places[-1]])
    assert len(loading.waits()) < len(pieces) / 6


def test_weights_that_do_not_fit_get_one_line_and_a_hint(runs, description):
    runs |= {"model.name": write_empty_model(description, runs.scratch / "whole")}
    done = trace_command(NullGpu("l4"), runs, "sft")
    error, hint = done.stderr.splitlines()[-2:]
    assert done.status == 1 and error.startswith("error: cannot load the model: memory ran out")
    assert hint.startswith("hint: `arc-train plan` names the setting")


def test_a_cache_that_is_cut_to_what_is_free_leaves_room_for_a_step(runs, description):
    """Qwen3's vocabulary makes the logits of 64 episodes larger than any gap that is left."""
    sizes = NARROW | {"vocab_size": 151_936}
    runs |= {"model.name": write_empty_model(description, runs.scratch / "large", **sizes)}
    runs |= {"eval.samples": 64, "episode.max_tokens": 32_768, "sampler.memory_gb": 8}
    done = trace_command(NullGpu(memory_mib=1500, stop_token=258), runs, "eval")
    assert done.status == 0 and "memory is short: the KV cache has" in done.stderr, done.stderr


def test_a_sample_that_never_fits_gets_torchs_account_and_a_hint(runs):
    runs |= {"sft.data": write_traces(runs.scratch / "long.jsonl", [30_000])}
    runs |= {"sft.max_tokens": 30_000, "devices.peak_tflops": 1}
    done = trace_command(NullGpu(memory_mib=1000), runs, "sft")
    error, hint = done.stderr.splitlines()[-2:]
    assert done.status == 1 and hint.startswith("hint: `arc-train plan` names the setting")
    assert error.startswith("error: memory ran out: ") and "unwrap" not in error


def test_a_retry_after_running_out_of_memory_waits_for_the_copies_in_flight(runs):
    """One pass packs both samples, and the retry takes them one at a time."""
    runs |= {"sft.data": write_traces(runs.scratch / "long.jsonl", [30_000] * 2)}
    runs |= {"sft.max_tokens": 30_000, "trainer.micro_batch_tokens": 60_000}
    runs |= {"trainer.offload": True, "devices.peak_tflops": 1}
    needed = trace_command(NullGpu(), runs, "sft").checked().traces[0].peak_bytes()
    # With its context of 520 MiB it lacks 150, so the forward pass fits and the backward pass not.
    small = NullGpu(memory_mib=needed // MIB + 520 - 150)
    done = trace_command(small, runs, "sft").checked()
    assert "ran out of memory, and was taken again" in done.stderr
    assert metrics(done.run, "sft")[0]["trained_tokens"] > 0

    events = done.traces[0].events
    failure = max(at for at, event in enumerate(events) if event["event"] == "out_of_memory")
    in_flight = set()
    for at, event in enumerate(events):
        if event["event"] == "copy" and event["stream"] != 0:
            in_flight.add(event["stream"])
        elif event["event"] == "stream_waits" and event["stream"] == 0:
            in_flight.discard(event["awaited"])
        elif at == failure:
            assert in_flight
        elif at > failure and event["event"] == "kernel":
            assert not in_flight
            break
