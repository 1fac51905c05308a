"""`model.kernels = "triton"`: the GPU's kernels and calls, in Triton's interpreter."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from coin_flip import set_up
from command import Runs
from conftest import options
from gradients import errors, first_step, next_gradient, peft_gradient, peft_model
from records import read_lines
from workloads import write_description, write_random_model, write_traces

pytestmark = pytest.mark.slow
TRITON = options(model={"kernels": "triton"})
# No width is a power of two. The MLP and the vocabulary each take several tiles.
ODD_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 1072,
    "vocab_size": 9001,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
}


@pytest.fixture(scope="module")
def odd_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    write_random_model(write_description(folder / "description"), folder / "model", **ODD_SIZES)
    return Runs(folder, {"model.name": folder / "model", "model.dtype": "fp32"})


@pytest.mark.parametrize("share_prompt", [False, True])
def test_gradients_match_peft_at_sizes_that_are_not_multiples_of_a_block(odd_runs, share_prompt):
    runs = odd_runs | {
        "sft.data": write_traces(odd_runs.scratch / "t.jsonl", [103, 118], share_prompt)
    }
    start = first_step(runs)
    ours = next_gradient(runs | {"model.kernels": "triton"}, start)
    worst, _ = errors(ours, peft_gradient(peft_model(runs, start), runs.samples()))
    print(f"the worst matrix differs by {worst:.1e}")

    assert worst < 1e-4


def test_sft_rl_and_eval_give_what_plain_operators_do(after_sft):
    settings = options(sft={"steps": 151}, rl={"steps": 1, "groups": 1}, eval={"samples": 2})
    settings += options(sampler={"deterministic": True})
    results = []

    for kernels in ("plain", "triton"):
        run = after_sft.folder / kernels
        shutil.copytree(after_sft.folder / "run", run)
        arguments = [
            "run.toml",
            *settings,
            *options(model={"kernels": kernels}, run={"dir": kernels}),
        ]
        for command in (["sft"], ["rl"], ["eval", "--checkpoint=rl"]):
            assert "twin" not in after_sft(*command, *arguments).stderr

        steps = [read_lines(run / stage / "metrics.jsonl")[-1] for stage in ("sft", "rl")]
        episodes = read_lines(run / "eval/rl/episodes.jsonl")
        results.append((steps, sorted(episode["input_ids"] for episode in episodes)))

    (plain, plain_episodes), (fused, fused_episodes) = results
    assert fused_episodes == plain_episodes

    _, fused_rl = fused
    assert fused_rl["grad_norm"] > 0
    assert fused_rl["sampler_gap"] < 1e-4
    for ours, theirs in zip(fused, plain, strict=True):
        for key in ("step", "trained_tokens", "loss", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-2, abs=1e-5), key


def test_the_decoding_kernels_match_torch_on_extreme_inputs():
    cases = Path(__file__).with_name("interpreted_kernels.py")
    line = [sys.executable, "-m", "pytest", "--noconftest", "-pno:cacheprovider", "-q", str(cases)]
    done = subprocess.run(line, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


def sft_with_fault(arc, fault, *arguments):
    """Runs one SFT step in a process that has first run the Python code in `fault`."""
    program = f"import sys\n{fault}\nfrom arc_train.launcher import main\nsys.exit(main())"
    command = [sys.executable, "-c", program, "sft", "run.toml", "--set=sft.steps=1", *arguments]
    return subprocess.run(command, cwd=arc.folder, capture_output=True, text=True)


def test_a_kernel_that_fails_or_differs_is_reported_and_replaced_by_its_plain_twin(arc, tiny):
    set_up(arc.folder, tiny)
    faults = """
from arc_train import kernels
kernels.load(interpret=True)
from arc_train.kernels import norm, rope
sound = norm._forward
norm._forward = lambda *arguments: sound(*arguments) * 1.001
def refuse(*_): raise RuntimeError("Failed to find C compiler")
rope._launch = refuse
"""
    done = sft_with_fault(arc, faults, *TRITON)
    first, second = [line for line in done.stderr.splitlines() if "plain twin" in line]

    assert "RMSNorm" in first
    assert re.search(r"differs from the twin by 1\.\de-3", first)
    assert "rotary embedding" in second
    assert "Failed to find C compiler" in second
    assert done.returncode == 0
    assert "panicked" not in done.stderr

    arc("sft", "run.toml", *options(sft={"steps": 1}, run={"dir": "plain"}))
    ours = read_lines(arc.folder / "run/sft/metrics.jsonl")[0]
    plain = read_lines(arc.folder / "plain/sft/metrics.jsonl")[0]

    assert ours["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-5)


def test_asking_for_triton_where_it_is_missing_is_refused(arc, tiny):
    set_up(arc.folder, tiny)
    done = sft_with_fault(arc, "sys.modules['triton'] = None", *TRITON)
    assert done.returncode == 2
    assert "cannot load the Triton kernels" in done.stderr
