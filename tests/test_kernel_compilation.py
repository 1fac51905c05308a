"""Every Triton kernel compiles for real cards at Qwen3-14B's shapes. That needs no GPU."""

import re
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from arc_train import kernels
from triton.backends.compiler import GPUTarget
from workloads import QWEN3_14B

HIDDEN = QWEN3_14B["hidden_size"]
INNER = QWEN3_14B["intermediate_size"]
VOCABULARY = QWEN3_14B["vocab_size"]
ADAPTER_PARAMETERS = 128_450_560
MATRICES = [(7168, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
# The most shared memory that a thread block may use, by compute capability.
SHARED_KIB = {80: 163, 89: 99, 90: 227}

# The operators that do not launch just the kernel of their own name.
KERNELS_OF = {
    "add_rms_norm": ["rms_norm"],
    "add_rms_norm_with_lora": ["add_rms_norm_and_shrink", "expand"],
    "lora_term": ["shrink", "expand"],
    "nf4_linear": ["nf4_linear", "add_splits"],
    "swiglu_with_lora": ["swiglu_and_shrink", "expand"],
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def call_every_operator(tokens, has_fp8):
    """Calls each operator with the shapes and views that a transformer block passes to it."""
    ops = torch.ops.arc_train
    fp32 = torch.float32

    x = empty(tokens, HIDDEN)
    weight = empty(HIDDEN)
    ops.rms_norm(x, weight, 1e-6)
    ops.add_rms_norm(x, x, weight, 1e-6)
    for grad_residual in (None, x):
        ops.rms_norm_backward(x, weight, 1e-6, x, grad_residual)

    angles = [empty(tokens, 64, dtype=fp32)] * 2
    for heads in empty(tokens, 56, 128).split([40, 8, 8], 1)[:2]:
        out = ops.rope(heads, empty(128), 1e-6, *angles)
        ops.rope_backward(heads, empty(128), 1e-6, *angles, out)
    queries, keys, _ = empty(tokens, 56, 128).split([40, 8, 8], 1)
    ops.rope_queries_and_keys(queries, empty(128), 1e-6, keys, empty(128), 1e-6, *angles)

    table = empty(tokens, dtype=torch.int32)
    queries, _, values = empty(tokens, 56, 128).split([40, 8, 8], 1)
    tiles = empty(tokens, 3 + 3 * 12, dtype=torch.int32)
    pages = empty(8, 4000 + tokens, 64, 128)
    codes = empty(*pages.shape, dtype=torch.uint8)
    scales = empty(*pages.shape[:3], 1)
    for cache in [(pages, pages, None, None), (codes, codes, scales, scales)]:
        ops.store_pages(*cache, out, values, table)
        ops.merge_parts(queries, *ops.attend_pages(queries, *cache, tiles, table, tokens), table)

    gate_up = empty(tokens, 2 * INNER)
    ops.swiglu_backward(gate_up, ops.swiglu(gate_up))

    # LoRA of rank 32 on one projection, and on the two of `gate_up`.
    ops.lora_term(x, empty(32, HIDDEN), empty(HIDDEN, 32))
    ops.swiglu_with_lora(gate_up, empty(32, INNER), empty(HIDDEN, 32))
    ops.add_rms_norm_with_lora(x, x, weight, 1e-6, empty(64, HIDDEN), empty(2 * INNER, 64))

    logits = empty(tokens, VOCABULARY)
    for uniforms in (None, empty(tokens, dtype=fp32)):
        ops.draw_tokens(logits, uniforms, 0.7)
    targets = empty(tokens, dtype=torch.int64)
    for options in [(None, False, None), (None, True, None)]:
        ops.logprobs(logits, targets, *options)
    ops.logprobs(logits, targets, 30.0, True, empty(tokens, 2, dtype=fp32))

    ops.adamw(*[empty(ADAPTER_PARAMETERS, dtype=fp32)] * 4, *[0.5] * 7)

    for rows, columns in MATRICES:
        blocks = rows * columns // 64
        nf4 = [empty(blocks, 32, dtype=torch.uint8), empty(blocks, 1), empty(16)]
        ops.expand_nf4(*nf4)
        # The two matrices with the most outputs: one has its inputs split, and the other has not.
        if rows > HIDDEN:
            ops.nf4_linear(empty(tokens, columns), *nf4, empty(tokens, rows))
        if has_fp8:
            ops.quantize_fp8(empty(tokens, columns), None)
            ops.quantize_fp8(empty(tokens, rows), empty(rows, 1, dtype=fp32))
            ops.transpose_fp8(empty(rows, columns, dtype=torch.float8_e4m3fn))


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """A function that makes kernel launches compile for a compute capability, and run nothing.

    It returns the dictionary in which the compiled kernels are collected.
    """
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels.load(interpret=False)
    compiled = {}
    launch = triton.JITFunction.run

    def run(self, *arguments, **options):
        kernel = launch(self, *arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    def use(capability):
        driver = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", run)
        return compiled

    return use


def computes_rows_in_32_bits(kernel):
    """Whether the row index (the grid's first axis) is used without being widened to 64 bits."""
    code = kernel.asm["ttir"]
    (index,) = set(re.findall(r"(%\w+) = tt.get_program_id x", code))
    uses = re.findall(rf"= ([\w.]+) [^=\n]*{index}\b", code)
    return set(uses) != {"arith.extsi"} or re.search(r"arith.trunci .*i64", code) is not None


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_each_kernel_compiles_once_for_all_lengths_with_64_bit_offsets(compile_for, capability):
    compiled = compile_for(capability)
    has_fp8 = capability >= 89
    call_every_operator(131_072, has_fp8)
    after_first_length = dict(compiled)
    for tokens in (1, 16, 2047, 8192):
        call_every_operator(tokens, has_fp8)

    assert compiled == after_first_length

    registered = {name.split("::")[1] for name in kernels.launch._LIBRARY._op_defs}
    called = [name for name in registered if has_fp8 or "fp8" not in name]
    expected = {kernel for name in called for kernel in KERNELS_OF.get(name, [name])}
    assert {kernel.name[1:] for kernel in compiled.values()} == expected
    for kernel in compiled.values():
        assert kernel.asm["cubin"]
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 1024 * SHARED_KIB[capability], kernel.name
        assert not computes_rows_in_32_bits(kernel), kernel.name


def test_a_kernel_with_32_bit_offsets_would_be_noticed(compile_for):
    @triton.jit
    def narrow(x):
        tl.store(x + tl.program_id(0) * 34816, 0.0)

    compiled = compile_for(90)
    narrow[(1,)](empty(1))

    assert computes_rows_in_32_bits(*compiled.values())
