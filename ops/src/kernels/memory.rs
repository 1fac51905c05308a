//! Keys and values in blocks of [`BLOCK`] tokens, in the layout that attention's products read.
//!
//! For each group, a block holds the transposed keys, `[D, BLOCK]`, and then the values,
//! `[BLOCK, D]`. Both are in the [`Paired`] layout.

use std::sync::Arc;

use crate::kernels::aligned::Aligned;
use crate::kernels::cpu::{Bf16, WIDTH_STEP};
use crate::kernels::layout::{Paired, paired_index};

/// The number of tokens in a block.
pub(crate) const BLOCK: usize = 64;

/// One sequence's keys and values in one layer. A clone shares all its blocks, and a shared block
/// is copied when it is written to.
#[derive(Clone)]
pub struct Memory {
    groups: usize,
    head_size: usize,
    tokens: usize,
    blocks: Vec<Arc<Aligned<Bf16>>>,
}

/// One group's share of a block.
#[derive(Clone, Copy)]
pub(crate) struct KvBlock<'a> {
    /// `[D, BLOCK]`
    pub(crate) keys: Paired<'a>,
    /// `[BLOCK, D]`
    pub(crate) values: Paired<'a>,
}

impl Memory {
    /// An empty sequence with `groups` key/value heads. `head_size` must be a multiple of
    /// [`WIDTH_STEP`].
    pub fn new(groups: usize, head_size: usize) -> Self {
        assert!(head_size.is_multiple_of(WIDTH_STEP));
        Self { groups, head_size, tokens: 0, blocks: Vec::new() }
    }

    /// Appends tokens. `keys` and `values` are `[tokens, G, D]` each.
    pub fn extend(&mut self, keys: &[Bf16], values: &[Bf16]) {
        let token_width = self.groups * self.head_size;
        for (keys, values) in keys.chunks(token_width).zip(values.chunks(token_width)) {
            let offset = self.tokens % BLOCK;
            if offset == 0 {
                self.blocks.push(Arc::new(new_block(self.groups, self.head_size)));
            }
            let last_block =
                self.blocks.last_mut().expect("a block has been pushed for this token");
            let block: &mut Aligned<Bf16> = Arc::make_mut(last_block);
            write_token(block, offset, self.head_size, keys, values);
            self.tokens += 1;
        }
    }

    /// Keeps only the first `tokens` tokens.
    pub fn truncate(&mut self, tokens: usize) {
        self.tokens = self.tokens.min(tokens);
        self.blocks.truncate(self.tokens.div_ceil(BLOCK));
    }

    pub(crate) fn tokens(&self) -> usize {
        self.tokens
    }

    /// Past the sequence's last token, a block holds zeros or truncated tokens.
    #[inline(always)]
    pub(crate) fn block(&self, block: usize, group: usize) -> KvBlock<'_> {
        read_block(&self.blocks[block], group, self.head_size)
    }
}

/// A block of zeros.
pub(crate) fn new_block(groups: usize, head_size: usize) -> Aligned<Bf16> {
    Aligned::zeros(2 * groups * head_size * BLOCK)
}

/// Writes one token's keys and values, `[G, D]` each, as token number `offset` of a block.
pub(crate) fn write_token(
    block: &mut [Bf16],
    offset: usize,
    head_size: usize,
    keys: &[Bf16],
    values: &[Bf16],
) {
    let heads = keys.chunks(head_size).zip(values.chunks(head_size));
    for (group_data, (key, value)) in block.chunks_mut(2 * head_size * BLOCK).zip(heads) {
        let (block_keys, block_values) = group_data.split_at_mut(head_size * BLOCK);

        // The key is a column of its matrix, so its elements stay together in pairs.
        for (two_rows, pair) in block_keys.chunks_exact_mut(2 * BLOCK).zip(key.chunks_exact(2)) {
            two_rows[2 * offset..][..2].copy_from_slice(pair);
        }

        // The value is a row of its matrix, so it is interleaved with a neighbouring token's value.
        let row = block_values[paired_index(offset, 0, head_size)..].iter_mut().step_by(2);
        for (target, source) in row.zip(value) {
            *target = *source;
        }
    }
}

/// One group's keys and values in a block.
#[inline(always)]
pub(crate) fn read_block(block: &[Bf16], group: usize, head_size: usize) -> KvBlock<'_> {
    let half = head_size * BLOCK;
    let (keys, values) = block[2 * half * group..][..2 * half].split_at(half);
    KvBlock {
        keys: Paired { data: keys, width: BLOCK },
        values: Paired { data: values, width: head_size },
    }
}
