"""Attention over a paged KV cache, whose keys and values are `[G, pages, PAGE, D]` each.

`ops/src/kv_cache` divides a step into tiles. A tile is some query tokens, of one sequence or of
several that share a prefix, and a run of pages. Its row in `tiles` is:

    its start in `pages`, its number of pages, the position of its first key,
    and for each token: its place in the step, its position, the part that gets its result

with -1 for what is unused. A token's parts lie together, from `first_parts[token]` on, and are
merged by their log-sums. No launch depends on what the tables hold, so a CUDA graph can replay it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Pointer, Scalar, load_fp32, operator, program_rows, tiling

# `tl.dot` takes no side shorter than this.
SHORTEST = 16
# The numbers that one program merges. A decoding step has few, and should still fill the GPU.
MERGED = 1024


@triton.jit(do_not_specialize=["tokens", "capacity"])
def _store_pages(
    keys: Pointer, values: Pointer, new_keys: Pointer, new_values: Pointer, slots: Pointer,
    tokens: Scalar, capacity: Scalar,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    token, group = row // GROUPS, row % GROUPS
    mask, within = (token < tokens) & (column < SIZE), group * SIZE + column
    to = (group * capacity + tl.load(slots + token, token < tokens, 0)) * SIZE + column
    tl.store(keys + to, tl.load(new_keys + token * KEY_STRIDE + within, mask), mask)
    tl.store(values + to, tl.load(new_values + token * VALUE_STRIDE + within, mask), mask)


@triton.jit(do_not_specialize=["page_count"])
def _attend_pages(
    queries: Pointer, keys: Pointer, values: Pointer, tiles: Pointer, pages: Pointer,
    sums: Pointer, log_sums: Pointer, page_count: Scalar,
    SCALE: tl.constexpr, HEADS: tl.constexpr, SHARED: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile, group = tiles + tl.program_id(0).to(tl.int64) * (3 + 3 * TOKENS), tl.program_id(1)
    count = tl.load(tile + 1)
    if count > 0:
        run, first_key = pages + tl.load(tile), tl.load(tile + 2)
        row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        entry, is_entry = tile + 3 + 3 * (row // SHARED), row < TOKENS * SHARED
        token, position = tl.load(entry, is_entry, -1), tl.load(entry + 1, is_entry, -1)
        head, mask = group * SHARED + row % SHARED, (token >= 0)[:, None] & (column < SIZE)
        q = tl.load(
            queries + (token.to(tl.int64) * HEADS + head)[:, None] * SIZE + column, mask, 0.0
        )

        key = tl.arange(0, PAGE)
        within = key[:, None] * SIZE + column
        peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        weighted = tl.zeros([ROWS, COLUMNS], tl.float32)
        for index in range(count):
            page = (group.to(tl.int64) * page_count + tl.load(run + index)) * (PAGE * SIZE)
            k = tl.load(keys + page + within, column < SIZE, 0.0)
            v = tl.load(values + page + within, column < SIZE, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
            is_seen = (first_key + index * PAGE + key)[None, :] <= position[:, None]
            scores = tl.where(is_seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            weighted *= fade[:, None]
            weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
            peak, total = new_peak, total * fade + tl.sum(weights, 1)

        # A token may see no key of its tile, and its part then weighs nothing.
        total = tl.maximum(total, 1e-30)
        part = tl.load(entry + 2, is_entry, -1).to(tl.int64) * HEADS + head
        tl.store(sums + part[:, None] * SIZE + column, weighted / total[:, None], mask)
        tl.store(log_sums + part, peak + tl.log2(total), token >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _merge_parts(
    sums: Pointer, log_sums: Pointer, first_parts: Pointer, out: Pointer, tokens: Scalar,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    token, head = row // HEADS, row % HEADS
    first = tl.load(first_parts + token, token < tokens, 0)
    count = tl.load(first_parts + token + 1, token < tokens, 0) - first
    peak, total = tl.full([ROWS, 1], -1e30, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    weighted = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in range(tl.max(count)):
        part, is_part = (first + index).to(tl.int64) * HEADS + head, index < count
        log_sum = tl.load(log_sums + part, is_part, float("-inf"))
        new_peak = tl.maximum(peak, log_sum)
        weight, fade = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
        own = load_fp32(sums + part * SIZE + column, is_part & (column < SIZE))
        weighted = weighted * fade + weight * own
        peak, total = new_peak, total * fade + weight
    merged = weighted / tl.maximum(total, 1e-30)
    tl.store(out + row * SIZE + column, merged, (token < tokens) & (column < SIZE))


@operator("keys", "values")
def store_pages(
    keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, slots: Tensor
) -> None:
    """Stores `[T, G, D]` of each at `slots`, which count the tokens of all pages."""
    groups, pages, page, size = keys.shape
    if not (new_keys[0].is_contiguous() and new_values[0].is_contiguous()):
        raise ValueError("the heads of a token must lie side by side")
    tile = tiling(size)
    _store_pages[(triton.cdiv(len(slots) * groups, tile["ROWS"]),)](
        keys, values, new_keys, new_values, slots, len(slots), pages * page,
        new_keys.stride(0), new_values.stride(0), groups, size, **tile,
    )  # fmt: skip


@operator()
def attend_pages(
    queries: Tensor, keys: Tensor, values: Tensor, tiles: Tensor, pages: Tensor, parts: int
) -> tuple[Tensor, Tensor]:
    """Each part's attention, `[parts, H, D]`, and its log-sum to the base 2."""
    heads, (groups, page_count, page, size) = queries.shape[1], keys.shape
    tokens, shared = tiles.shape[1] // 3 - 1, heads // groups
    rows, columns = (max(SHORTEST, triton.next_power_of_2(n)) for n in (tokens * shared, size))
    sums = queries.new_empty(parts, heads, size, dtype=torch.float32)
    log_sums = sums.new_empty(parts, heads)
    # Each stage holds a page of keys and one of values in shared memory.
    stages = 3 if columns * keys.element_size() <= 256 else 1
    _attend_pages[(len(tiles), groups)](
        queries.contiguous(), keys, values, tiles, pages, sums, log_sums, page_count,
        math.log2(math.e) / math.sqrt(size), heads, shared, size, page, tokens, rows, columns,
        num_stages=stages,
    )  # fmt: skip
    return sums, log_sums


@operator()
def merge_parts(queries: Tensor, sums: Tensor, log_sums: Tensor, first_parts: Tensor) -> Tensor:
    """The result of `attend_pages` for each token, in the shape and type of `queries`."""
    (tokens, heads, size), out = queries.shape, queries.new_empty(queries.shape)
    columns = triton.next_power_of_2(size)
    rows = max(1, MERGED // columns)
    _merge_parts[(triton.cdiv(tokens * heads, rows),)](
        sums, log_sums, first_parts, out, tokens, heads, size, rows, columns
    )
    return out
