use std::sync::Arc;

use crate::kernels::aligned::Aligned;
use crate::kernels::cpu::{Bf16, WIDTH_STEP};
use crate::kernels::product::{Paired, paired_place};

pub(crate) const BLOCK: usize = 64;

/// One sequence's keys and values in one layer, laid out for the products that read them.
/// A clone shares all its blocks.
#[derive(Clone)]
pub struct Memory {
    groups: usize,
    size: usize,
    tokens: usize,
    /// For each group, `[D, BLOCK]` of keys and then `[BLOCK, D]` of values.
    blocks: Vec<Arc<Aligned<Bf16>>>,
}

impl Memory {
    /// For `groups` heads of keys, each of that size.
    pub fn new(groups: usize, size: usize) -> Self {
        assert!(size.is_multiple_of(WIDTH_STEP));
        Self { groups, size, tokens: 0, blocks: Vec::new() }
    }

    /// Adds tokens, each `[G, D]`.
    pub fn extend(&mut self, keys: &[Bf16], values: &[Bf16]) {
        let Self { groups, size, .. } = *self;
        for (keys, values) in keys.chunks(groups * size).zip(values.chunks(groups * size)) {
            let at = self.tokens % BLOCK;
            if at == 0 {
                self.blocks.push(Arc::new(Aligned::zeros(2 * groups * size * BLOCK)));
            }
            let block = Arc::make_mut(self.blocks.last_mut().expect("there is a block"));
            write_token(block, at, size, keys, values);
            self.tokens += 1;
        }
    }

    pub fn truncate(&mut self, tokens: usize) {
        self.tokens = self.tokens.min(tokens);
        self.blocks.truncate(self.tokens.div_ceil(BLOCK));
    }

    pub(crate) fn tokens(&self) -> usize {
        self.tokens
    }

    /// A block's keys and values. Places past the last token hold zeros or former tokens.
    #[inline(always)]
    pub(crate) fn block(&self, block: usize, group: usize) -> (Paired<'_>, Paired<'_>) {
        read_block(&self.blocks[block], group, self.size)
    }
}

/// Puts one token's keys and values, `[G, D]` each, at that place of a block.
pub(crate) fn write_token(
    block: &mut [Bf16],
    at: usize,
    size: usize,
    keys: &[Bf16],
    values: &[Bf16],
) {
    let heads = keys.chunks(size).zip(values.chunks(size));
    for (both, (key, value)) in block.chunks_mut(2 * size * BLOCK).zip(heads) {
        let (keys, values) = both.split_at_mut(size * BLOCK);
        for (row, pair) in keys.chunks_exact_mut(2 * BLOCK).zip(key.chunks_exact(2)) {
            row[2 * at..][..2].copy_from_slice(pair);
        }
        let places = values[paired_place(at, 0, size)..].iter_mut().step_by(2);
        places.zip(value).for_each(|(place, number)| *place = *number);
    }
}

/// One group's keys and values in a block.
#[inline(always)]
pub(crate) fn read_block(block: &[Bf16], group: usize, size: usize) -> (Paired<'_>, Paired<'_>) {
    let half = size * BLOCK;
    let (keys, values) = block[2 * half * group..][..2 * half].split_at(half);
    (Paired { numbers: keys, width: BLOCK }, Paired { numbers: values, width: size })
}
