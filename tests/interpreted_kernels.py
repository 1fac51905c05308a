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


# One split; several, of which the last is partly empty; and more tokens than one tile holds.
@pytest.mark.parametrize(("tokens", "inputs"), [(1, 128), (3, 19 * 64), (70, 192)])
@pytest.mark.parametrize("has_addend", [False, True])
def test_the_nf4_product_equals_the_product_with_the_dequantised_matrix(tokens, inputs, has_addend):
    outputs = 70
    levels = torch.randn(16)
    indices = torch.randint(16, (outputs * inputs // 64, 64))
    scales = torch.rand(len(indices), 1)
    codes = (indices[:, ::2] * 16 + indices[:, 1::2]).to(torch.uint8)
    x = torch.randn(tokens, inputs)
    addend = torch.randn(tokens, outputs) if has_addend else None

    ours = ops.nf4_linear(x, codes, scales, levels, addend)

    expected = x @ (levels[indices] * scales).view(outputs, inputs).T
    torch.testing.assert_close(ours - addend if has_addend else ours, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("tokens", "width", "rank"), [(1, 8, 1), (17, 600, 70)])
def test_lora_terms_equal_two_products_with_the_norm_or_swiglu(tokens, width, rank):
    x = torch.randn(tokens, width)
    other = torch.randn(tokens, width) * 3
    weight = torch.randn(width)
    down = torch.randn(rank, width) / math.sqrt(width)
    up = torch.randn(150, rank) / math.sqrt(rank)

    ours = [
        ops.lora_term(x, down, up),
        *ops.add_rms_norm_with_lora(x, other, weight, 1e-6, down, up),
        *ops.swiglu_with_lora(torch.cat([x, other], 1), down, up),
    ]

    update = (up @ down).T
    normed = torch.rms_norm(x + other, [width], weight, 1e-6)
    gated = torch.nn.functional.silu(x) * other
    expected = [x @ update, x + other, normed, normed @ update, gated, gated @ update]
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


# The kernel takes three tiles for this vocabulary, of which the last is partly empty.
VOCABULARY = 20_000
LAST_UNIFORM = 1 - 2**-24


def draw(logits, uniforms, temperature=1.0):
    """The ids and log-probabilities that are drawn from one row of logits with each uniform."""
    drawn = ops.draw_tokens(logits.expand(len(uniforms), -1), torch.tensor(uniforms), temperature)
    return drawn[:, 0].long(), drawn[:, 1]


def test_a_draw_is_the_token_at_which_the_cumulative_probability_passes_the_uniform():
    logits = torch.randn(VOCABULARY) * 3
    logprobs = (logits.double() / 0.7).log_softmax(0)
    probabilities = logprobs.exp()
    expected = probabilities.topk(30).indices
    midpoints = (probabilities.cumsum(0) - probabilities / 2)[expected]

    ids, ours = draw(logits, midpoints.tolist(), 0.7)

    assert torch.equal(ids, expected)
    torch.testing.assert_close(ours.double(), logprobs[expected], atol=1e-5, rtol=0)


@pytest.mark.parametrize("excluded", [-1e30, -math.inf])
def test_no_uniform_draws_an_excluded_token(excluded):
    logits = torch.full([VOCABULARY], excluded)
    logits[9000:9100] = torch.randn(100)

    ids, logprobs = draw(logits, [0.0, LAST_UNIFORM, 1.0])

    assert ids.tolist() == [9000, 9099, 9099]
    assert logprobs.isfinite().all()


def test_greedy_decoding_takes_the_first_of_the_likeliest_tokens():
    logits = torch.randn(1, VOCABULARY)
    logits[0, [9001, 9500, 19_999]] = 7

    ((token, logprob),) = ops.draw_tokens(logits, None, 1.0).tolist()

    assert token == 9001
    assert logprob == pytest.approx(logits.log_softmax(1)[0, 9001].item(), abs=1e-5)


@pytest.mark.parametrize("uniforms", [None, torch.full([4], 0.1)])
def test_logits_without_a_distribution_give_nan_and_an_id_within_the_vocabulary(uniforms):
    logits = torch.randn(4, VOCABULARY)
    logits[0, -1] = torch.nan
    logits[1] = torch.nan
    logits[2, 5] = torch.inf
    logits[3] = -torch.inf

    ids, logprobs = ops.draw_tokens(logits, uniforms, 1.0).T

    assert logprobs.isnan().all()
    assert ((ids >= 0) & (ids < VOCABULARY)).all()
