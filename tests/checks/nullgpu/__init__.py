"""The null GPU: stand-ins for the CUDA libraries, on which an unchanged program takes its CUDA
path through the real libtorch_cuda, the real allocator and the real Triton compiler.

tests/README.md says what it shows and what it cannot.

    driver/         the stand-ins, in C
    build.py        compiles them
    machine.py      `NullGpu`, the environment that a program runs on them in
    traces.py       what such a program asked of the GPUs
    with_data.py    computes each operator on the CPU, so that results are real
"""

from nullgpu.machine import NullGpu
from nullgpu.traces import Trace, read_traces

__all__ = ["NullGpu", "Trace", "read_traces"]
