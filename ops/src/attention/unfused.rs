//! Attention from matrix products and a softmax, in fp32. Scores are held for only one block of
//! queries at a time, so memory is linear in the sequence length.
//!
//! The query heads that share keys become rows of one product, so the keys are never repeated. In
//! shapes, `R` is the number of such rows in a block: `H / G` times the block's tokens.

use tch::{Device, Kind, Tensor};

use super::call::{Attention, Call};
use super::packing::concatenate;

/// The most tokens in a block.
const QUERY_BLOCK: i64 = 128;

/// The queries of some consecutive tokens, with the keys that they see and their masked scores.
struct Block {
    first_token: i64,
    tokens: i64,
    /// `[G, R, D]`, already multiplied by `1 / sqrt(D)`.
    queries: Tensor,
    /// `[G, visible keys, D]`
    keys: Tensor,
    /// `[G, visible keys, D]`
    values: Tensor,
    /// `[G, R, visible keys]`
    scores: Tensor,
}

pub(super) fn forward(call: Call) -> Attention {
    let attend = |mut block: Block| {
        let log_sums = block.scores.logsumexp(2, true); // [G, R, 1]
        let weights = block.scores.g_sub_(&log_sums).exp_(); // the softmax, in place of the scores
        let output = weights.bmm(&block.values); // [G, R, D]
        [block.ungroup(&output), block.ungroup(&log_sums).squeeze_dim(2)]
    };
    let [output, log_sums] = concatenate(blocks(call).map(attend));
    Attention { output: output.to_kind(call.queries.kind()), log_sums }
}

/// Returns the gradients of the queries, the keys and the values.
pub(super) fn backward(call: Call, forward: &Attention, grad_out: &Tensor) -> [Tensor; 3] {
    let grad_keys = heads_first_fp32(call.keys).zeros_like(); // [G, K, D]
    let grad_values = heads_first_fp32(call.keys).zeros_like(); // [G, K, D]

    // Returns the gradient of the block's queries, and adds to `grad_keys` and `grad_values`.
    let block_gradient = |mut block: Block| {
        let block_rows = |x: &Tensor| grouped_rows(x, block.first_token, block.tokens, call);
        let grad_out = block_rows(grad_out); // [G, R, D]
        let output = block_rows(&forward.output); // [G, R, D]
        let log_sums = block_rows(&forward.log_sums.unsqueeze(2)); // [G, R, 1]

        // The softmax's backward pass: grad_scores = weights * (grad_weights - delta), where delta
        // is the weighted mean of grad_weights, and equals sum(grad_out * output).
        let weights = block.scores.g_sub_(&log_sums).exp_(); // [G, R, visible keys]
        let delta = (&grad_out * output).sum_dim_intlist(2, true, None); // [G, R, 1]
        let grad_scores =
            grad_out.bmm(&block.values.transpose(1, 2)).g_sub_(&delta).g_mul_(&weights);

        let visible = |grad: &Tensor| grad.narrow(1, 0, block.keys.size()[1]);
        let _ = visible(&grad_values).g_add_(&weights.transpose(1, 2).bmm(&grad_out));
        let _ = visible(&grad_keys).g_add_(&grad_scores.transpose(1, 2).bmm(&block.queries));
        let grad_queries = grad_scores.bmm(&block.keys) * score_scale(call); // [G, R, D]
        [block.ungroup(&grad_queries)]
    };
    let [grad_queries] = concatenate(blocks(call).map(block_gradient));

    [grad_queries, grad_keys.transpose(0, 1), grad_values.transpose(0, 1)]
        .map(|grad| grad.to_kind(call.queries.kind()))
}

/// The call's blocks. Each block's scores are computed only when the iterator reaches the block.
fn blocks(call: Call<'_>) -> impl Iterator<Item = Block> {
    let all_tokens = call.queries.size()[0];
    let all_keys = heads_first_fp32(call.keys); // [G, K, D]
    let all_values = heads_first_fp32(call.values); // [G, K, D]

    (0..all_tokens).step_by(QUERY_BLOCK as usize).map(move |first_token| {
        let tokens = QUERY_BLOCK.min(all_tokens - first_token);
        let visible = if call.is_causal { first_token + tokens } else { all_keys.size()[1] };
        let queries = grouped_rows(call.queries, first_token, tokens, call) * score_scale(call);
        let keys = all_keys.narrow(1, 0, visible);
        let values = all_values.narrow(1, 0, visible);

        let scores = queries.bmm(&keys.transpose(1, 2));
        if call.is_causal {
            // Only the block's own keys can come after one of its queries.
            let mut diagonal = scores.view([-1, tokens, visible]).narrow(2, first_token, tokens);
            diagonal += causal_mask(tokens, scores.device());
        }
        Block { first_token, tokens, queries, keys, values, scores }
    })
}

impl Block {
    /// The inverse of [`grouped_rows`]: `[G, R, n]` to `[tokens, H, n]`.
    fn ungroup(&self, x: &Tensor) -> Tensor {
        x.view([-1, self.tokens, x.size()[2]]).transpose(0, 1)
    }
}

/// Takes some consecutive tokens of `[T, H, n]`, and returns them as fp32 `[G, R, n]`.
fn grouped_rows(x: &Tensor, first_token: i64, tokens: i64, call: Call) -> Tensor {
    let groups = call.keys.size()[1];
    heads_first_fp32(&x.narrow(0, first_token, tokens)).reshape([groups, -1, x.size()[2]])
}

/// `[T, heads, n]` to contiguous fp32 `[heads, T, n]`.
fn heads_first_fp32(x: &Tensor) -> Tensor {
    x.transpose(0, 1).to_kind(Kind::Float).contiguous()
}

/// fp32 `[tokens, tokens]`: minus infinity where a key comes after its query, and zero elsewhere.
fn causal_mask(tokens: i64, device: Device) -> Tensor {
    Tensor::full([tokens, tokens], f64::NEG_INFINITY, (Kind::Float, device)).triu(1)
}

/// `1 / sqrt(D)`
fn score_scale(call: Call) -> f64 {
    (call.queries.size()[2] as f64).sqrt().recip()
}
