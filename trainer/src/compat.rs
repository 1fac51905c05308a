//! Items of earlier releases.

use crate::batches::deal;
use crate::sample::Sample;

/// Deals the samples' indices to `ranks` ranks, so that each computes about as many tokens.
#[deprecated(note = "use `balance_by_flops`, which counts attention too")]
pub fn balance(samples: &[Sample], ranks: usize) -> Vec<Vec<usize>> {
    deal(samples, ranks, |_, tokens, _| tokens as f64)
}
