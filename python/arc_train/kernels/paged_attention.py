"""Attention over a paged KV cache, whose keys and values are `[G, pages, PAGE, D]` each.

`ops/src/kv_cache` divides a step into *tiles*. A tile is some query tokens and a run of pages that
they attend to. The tokens may be from one sequence, or from several that share a prefix. One
token's attention over one tile is a *part*. `attend_pages` computes the parts, and `merge_parts`
merges each token's parts by their log-sum-exps.

Four int32 tables describe a step, with -1 in unused entries:

- `slots`: where each token's key and value are stored, as `page * PAGE + offset`.
- `pages`: the pages of all tiles, end to end.
- `tiles`: a row for each tile. The row starts with the tile's offset in `pages`, its number of
  pages and the position of its first key. Three entries for each token follow: the token's index in
  the step, its position in its sequence, and the part that receives its result.
- `first_parts`: the parts of token `t` are those from `first_parts[t]` up to `first_parts[t + 1]`.

An FP8 cache holds E4M3 numbers as bytes, and a bf16 scale for each token and head,
`[G, pages, PAGE, 1]`. `ops/src/kv_cache/fp8.rs` defines the format. Other caches have no scales.

No launch depends on the contents of the tables, so a CUDA graph can replay a step.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import e4m3
from .launch import MIN_DOT_SIZE, Pointer, Scalar, Tile, load_fp32, operator, program_rows, tiling

# The elements that one program merges. A decoding step has few elements in all, so programs must be
# small to fill the GPU.
MERGE_TILE = 1024


@triton.jit
def _store_heads(
    pages: Pointer, scales: Pointer, heads: Tile, slot: Tile, row_mask: Tile,
    SIZE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores `heads`, `[ROWS, COLUMNS]`. `slot`, `[ROWS, 1]`, counts the slots of all groups."""
    column = tl.arange(0, COLUMNS)[None, :]
    if scales is not None:
        exact = heads.to(tl.float32)
        # The magnitudes are compared as integers, because a maximum of floats would ignore a NaN.
        magnitude_bits = exact.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        largest = tl.max(magnitude_bits, 1)[:, None].to(tl.float32, bitcast=True)
        largest = tl.where(largest < 1e-30, 1e-30, largest)
        scale = e4m3.round_to_fraction_bits(largest * (1 / e4m3.LARGEST), 7, 0.0)  # [ROWS, 1]
        tl.store(scales + slot, scale, row_mask)
        heads = e4m3.encode(tl.div_rn(exact, scale))
    tl.store(pages + slot * SIZE + column, heads, row_mask & (column < SIZE))


@triton.jit(do_not_specialize=["tokens", "capacity"])
def _store_pages(
    keys: Pointer, values: Pointer, key_scales: Pointer, value_scales: Pointer,
    new_keys: Pointer, new_values: Pointer, slots: Pointer,
    tokens: Scalar, capacity: Scalar,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one key/value head of one token. `capacity` is the number of slots in the cache."""
    row = program_rows(ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    token = row // GROUPS
    group = row % GROUPS
    mask = (token < tokens) & (column < SIZE)

    in_token = group * SIZE + column
    k = tl.load(new_keys + token * KEY_STRIDE + in_token, mask, 0.0)
    v = tl.load(new_values + token * VALUE_STRIDE + in_token, mask, 0.0)
    slot = group * capacity + tl.load(slots + token, token < tokens, 0)
    _store_heads(keys, key_scales, k, slot, token < tokens, SIZE, COLUMNS)
    _store_heads(values, value_scales, v, slot, token < tokens, SIZE, COLUMNS)


@triton.jit(do_not_specialize=["page_count"])
def _attend_pages(
    queries: Pointer, keys: Pointer, values: Pointer, key_scales: Pointer, value_scales: Pointer,
    tiles: Pointer, pages: Pointer, partials: Pointer, log_sums: Pointer, page_count: Scalar,
    SCALE: tl.constexpr, HEADS: tl.constexpr, PER_GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    HAS_CONVERSIONS: tl.constexpr,
) -> None:  # fmt: skip
    """A program attends one tile with one key/value head. A row is one of the `PER_GROUP` query
    heads that share that head, for one of the tile's tokens."""
    tile = tiles + tl.program_id(0).to(tl.int64) * (3 + 3 * TOKENS)
    group = tl.program_id(1)
    tile_page_count = tl.load(tile + 1)

    # The rows that pad the table have a count of -1.
    if tile_page_count > 0:
        tile_pages = pages + tl.load(tile)
        first_key = tl.load(tile + 2)

        # Read each row's entry in the table, and then its query.
        row = tl.arange(0, ROWS)
        column = tl.arange(0, COLUMNS)[None, :]
        entry = tile + 3 + 3 * (row // PER_GROUP)
        has_entry = row < TOKENS * PER_GROUP
        token = tl.load(entry, has_entry, -1)  # [ROWS]
        position = tl.load(entry + 1, has_entry, -1)  # [ROWS]
        head = group * PER_GROUP + row % PER_GROUP  # [ROWS]
        mask = (token >= 0)[:, None] & (column < SIZE)
        query_start = queries + (token.to(tl.int64) * HEADS + head)[:, None] * SIZE
        q = tl.load(query_start + column, mask, 0.0)  # [ROWS, COLUMNS]

        # An online softmax to the base 2, one page at a time.
        key = tl.arange(0, PAGE)
        in_page = key[:, None] * SIZE + column
        row_max = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        weighted = tl.zeros([ROWS, COLUMNS], tl.float32)
        for index in range(tile_page_count):
            page = group.to(tl.int64) * page_count + tl.load(tile_pages + index)
            page_start = page * (PAGE * SIZE)
            k = tl.load(keys + page_start + in_page, column < SIZE, 0.0)  # [PAGE, COLUMNS]
            v = tl.load(values + page_start + in_page, column < SIZE, 0.0)  # [PAGE, COLUMNS]
            if key_scales is not None:
                k = e4m3.decode(k, q.dtype, HAS_CONVERSIONS)
                v = e4m3.decode(v, q.dtype, HAS_CONVERSIONS)
                key_scale = tl.load(key_scales + page * PAGE + key).to(tl.float32)  # [PAGE]
                value_scale = tl.load(value_scales + page * PAGE + key).to(tl.float32)  # [PAGE]

            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE  # [ROWS, PAGE]
            if key_scales is not None:
                scores *= key_scale[None, :]
            is_visible = (first_key + index * PAGE + key)[None, :] <= position[:, None]
            scores = tl.where(is_visible, scores, float("-inf"))

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            total = total * rescale + tl.sum(weights, 1)
            if key_scales is not None:
                weights *= value_scale[None, :]
            weighted *= rescale[:, None]
            weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
            row_max = new_max

        # A token may see no key of this tile. Its part then gets no weight in the merge.
        total = tl.maximum(total, 1e-30)
        part_head = tl.load(entry + 2, has_entry, -1).to(tl.int64) * HEADS + head
        tl.store(partials + part_head[:, None] * SIZE + column, weighted / total[:, None], mask)
        tl.store(log_sums + part_head, row_max + tl.log2(total), token >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _merge_parts(
    partials: Pointer, log_sums: Pointer, first_parts: Pointer, out: Pointer, tokens: Scalar,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token."""
    row = program_rows(ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    token = row // HEADS
    head = row % HEADS
    first_part = tl.load(first_parts + token, token < tokens, 0)
    part_count = tl.load(first_parts + token + 1, token < tokens, 0) - first_part

    # An online softmax over the parts, whose scores are their log-sum-exps.
    row_max = tl.full([ROWS, 1], -1e30, tl.float32)
    total = tl.zeros([ROWS, 1], tl.float32)
    weighted = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in range(tl.max(part_count)):
        part_head = (first_part + index).to(tl.int64) * HEADS + head
        has_part = index < part_count
        log_sum = tl.load(log_sums + part_head, has_part, float("-inf"))

        new_max = tl.maximum(row_max, log_sum)
        weight = tl.exp2(log_sum - new_max)
        rescale = tl.exp2(row_max - new_max)
        partial = load_fp32(partials + part_head * SIZE + column, has_part & (column < SIZE))
        weighted = weighted * rescale + weight * partial
        row_max = new_max
        total = total * rescale + weight

    merged = weighted / tl.maximum(total, 1e-30)
    tl.store(out + row * SIZE + column, merged, (token < tokens) & (column < SIZE))


@operator("keys", "values", "key_scales", "value_scales")
def store_pages(
    keys: Tensor, values: Tensor, key_scales: Tensor | None, value_scales: Tensor | None,
    new_keys: Tensor, new_values: Tensor, slots: Tensor,
) -> None:  # fmt: skip
    """Writes `new_keys` and `new_values`, `[T, G, D]` each, into the cache at `slots`."""
    groups, page_count, page_tokens, head_size = keys.shape
    if not (new_keys[0].is_contiguous() and new_values[0].is_contiguous()):
        raise ValueError("each token's heads must be contiguous in memory")

    tokens = len(slots)
    tile = tiling(head_size)
    grid = (triton.cdiv(tokens * groups, tile["ROWS"]),)
    _store_pages[grid](
        keys, values, key_scales, value_scales, new_keys, new_values, slots,
        tokens, page_count * page_tokens,
        new_keys.stride(0), new_values.stride(0), groups, head_size, **tile,
    )  # fmt: skip


@operator()
def attend_pages(
    queries: Tensor, keys: Tensor, values: Tensor, key_scales: Tensor | None,
    value_scales: Tensor | None, tiles: Tensor, pages: Tensor, parts: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Attends `queries`, `[T, H, D]`, tile by tile. Returns each part's attention,
    `[parts, H, D]`, and its log-sum-exp to the base 2, `[parts, H]`. Both are fp32."""
    heads = queries.shape[1]
    groups, page_count, page_tokens, head_size = keys.shape
    partials = queries.new_empty(parts, heads, head_size, dtype=torch.float32)
    log_sums = partials.new_empty(parts, heads)

    tile_tokens = tiles.shape[1] // 3 - 1
    heads_per_group = heads // groups
    rows = max(MIN_DOT_SIZE, triton.next_power_of_2(tile_tokens * heads_per_group))
    columns = max(MIN_DOT_SIZE, triton.next_power_of_2(head_size))
    scale = math.log2(math.e) / math.sqrt(head_size)
    # Each pipeline stage holds a page of keys and a page of values in shared memory.
    stages = 3 if columns * queries.element_size() <= 256 else 1

    grid = (len(tiles), groups)
    _attend_pages[grid](
        queries.contiguous(), keys, values, key_scales, value_scales, tiles, pages,
        partials, log_sums, page_count,
        scale, heads, heads_per_group, head_size, page_tokens, tile_tokens, rows, columns,
        e4m3.has_conversions(), num_stages=stages,
    )  # fmt: skip
    return partials, log_sums


@operator()
def merge_parts(queries: Tensor, partials: Tensor, log_sums: Tensor, first_parts: Tensor) -> Tensor:
    """Merges the results of `attend_pages` for each token. `queries` gives only the shape and the
    dtype of the result."""
    tokens, heads, head_size = queries.shape
    out = queries.new_empty(queries.shape)

    columns = triton.next_power_of_2(head_size)
    rows = max(1, MERGE_TILE // columns)
    grid = (triton.cdiv(tokens * heads, rows),)
    _merge_parts[grid](
        partials, log_sums, first_parts, out, tokens, heads, head_size, rows, columns
    )
    return out
