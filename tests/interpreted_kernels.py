"""The decoding kernels in Triton's interpreter, against torch, on inputs that trials leave out.

test_triton.py runs this file in a process of its own, because the first import of Triton decides
whether a process interprets kernels or compiles them.
"""

import math

import pytest
import torch
from arc_train import kernels

kernels.load(interpret=True)
ops = torch.ops.arc_train
# The interpreter computes with numpy, which warns of each NaN and infinity.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
PAGE = 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fp8_cache_of(keys, values):
    """One page with `[T, 1, D]` keys and values: the bytes of both, and then the scales of both."""
    tokens, _, size = keys.shape
    codes = [torch.zeros(1, 1, PAGE, size, dtype=torch.uint8) for _ in range(2)]
    scales = [torch.zeros(1, 1, PAGE, 1, dtype=torch.bfloat16) for _ in range(2)]
    ops.store_pages(*codes, *scales, keys, values, torch.arange(tokens, dtype=torch.int32))
    return *codes, *scales


def attend_page(query, cache, position):
    """The attention of one query, `[D]`, to a cache's only page."""
    tile = torch.tensor([[0, 1, 0, 0, position, 0]], dtype=torch.int32)
    partials, _ = ops.attend_pages(query[None, None], *cache, tile, tile[0, :1], 1)
    return partials[0, 0]


def test_the_fp8_cache_rounds_every_number_as_torch_does_and_reads_it_back():
    # Each finite E4M3 number and the midpoints, at which ties go to the even neighbour.
    positive = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    positive = torch.cat([positive, (positive[1:] + positive[:-1]) / 2])
    numbers = torch.cat([positive, -positive])
    expected = numbers.to(torch.float8_e4m3fn)

    cache = fp8_cache_of(numbers[None, None], numbers[None, None] * 8)

    assert torch.equal(cache[0][0, 0, 0], expected.view(torch.uint8))
    assert torch.equal(attend_page(torch.zeros_like(numbers), cache, 0), expected.float() * 8)


def test_a_key_channel_far_beyond_the_range_of_e4m3_does_not_saturate():
    keys = torch.randn(PAGE, 1, 32)
    keys[:, 0, 5] = torch.linspace(2000, 6000, PAGE)
    values = torch.randn(PAGE, 1, 32)
    query = torch.randn(32) / 4
    query[5] = 0.004

    def exact_attention(keys):
        return (keys[:, 0] @ query / math.sqrt(32)).softmax(0) @ values[:, 0]

    expected = exact_attention(keys)
    ours = attend_page(query, fp8_cache_of(keys, values), PAGE - 1)

    # E4M3 rounds a value by up to a sixteenth.
    assert (ours - expected).norm() < expected.norm() / 16
    assert (exact_attention(keys.clamp(-448, 448)) - expected).norm() > expected.norm() / 4


def test_the_fp8_cache_keeps_zeros_and_does_not_hide_a_nan():
    zeros = torch.zeros(2, 1, 32)
    values = zeros.clone()
    values[1, 0, 3] = torch.nan

    assert not attend_page(torch.ones(32), fp8_cache_of(zeros, zeros), 1).any()
    assert attend_page(torch.ones(32), fp8_cache_of(zeros, values), 1)[3].isnan()
