"""The null GPU itself. If it missed a fault, the tests that run on it would pass wrongly."""

import signal
import sys

import pytest
from command import CheckError, Runs
from null_runs import trace_line
from nullgpu import NullGpu

START = """
import ctypes, torch
torch.cuda.set_device(1)
x = torch.ones(1024, 512, dtype=torch.bfloat16, device="cuda")
"""


def run(folder, program):
    command = [sys.executable, "-c", START + program]
    return trace_line(NullGpu(count=2), Runs(folder), command, folder)


def test_the_trace_records_flops_waits_memory_and_contexts(tmp_path):
    program = """
(x @ x.T).sum().item()
x.neg_()
torch.ones(1 << 20).pin_memory().to("cuda", non_blocking=True)
x.neg_()
torch.ones(1 << 20).to("cuda", non_blocking=True)
print(torch.cuda.max_memory_reserved())
"""
    done = run(tmp_path, program).checked()
    (trace,) = done.traces

    assert trace.flops() == 2 * 1024 * 1024 * 512
    assert trace.contexts() == [1]
    assert trace.peak_bytes() == pytest.approx(int(done.stdout), rel=1e-3)

    # The host waits when it reads the sum, and three launches later when it copies pageable memory.
    after_sum, before_copy = trace.waits()
    assert before_copy - after_sum == 3


def test_a_host_that_reads_device_memory_dies(tmp_path):
    done = run(tmp_path, "ctypes.string_at(x.data_ptr(), 8)")
    assert done.status == -signal.SIGSEGV


def test_a_wait_during_a_capture_is_rejected_even_if_the_program_goes_on(tmp_path):
    program = """
try:
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.current_stream().synchronize()
except RuntimeError:
    pass
"""

    with pytest.raises(CheckError, match="cudaStreamSynchronize during a capture"):
        run(tmp_path, program).checked()
