"""The null GPU: stand-ins for the CUDA libraries, for testing CUDA code without a GPU.

On the stand-ins, an unchanged program takes its CUDA path through the real libtorch_cuda, the real
allocator and the real Triton compiler. tests/README.md explains what this can and cannot show.

    driver/            the stand-ins, in C
    build.py           compiles the stand-ins
    machine.py         `NullGpu`, the environment variables that make a program use them
    traces.py          reads the log of a program's CUDA calls
    with_data.py       computes each operator on the CPU, so that results are real
    cpu_operators.py   CPU versions of CUDA operators, for with_data.py
    traffic.py         counts the bytes that each launch moves
    startup/           turns on with_data.py or traffic.py when Python starts
"""

from nullgpu.machine import NullGpu
from nullgpu.traces import Trace, read_traces

__all__ = ["NullGpu", "Trace", "read_traces"]
