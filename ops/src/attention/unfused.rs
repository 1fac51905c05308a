//! Attention from products and a softmax, in fp32. Only one block of queries has scores at a time,
//! so memory is linear in the length.

use tch::{Kind, Tensor};

use super::call::{Attention, Call, future_mask, joined};

const QUERY_BLOCK: i64 = 128;

/// Some queries with the keys that they see. The heads that share keys are rows of one product.
struct Block {
    start: i64,
    count: i64,
    /// `[G, H/G * count, D]`, scaled.
    queries: Tensor,
    /// `[G, seen, D]`
    keys: Tensor,
    values: Tensor,
    /// `[G, H/G * count, seen]`
    scores: Tensor,
}

pub(super) fn forward(call: Call) -> Attention {
    let [output, log_sums] = joined(blocks(call).map(|mut block| {
        let log_sums = block.scores.logsumexp(2, true);
        let output = block.scores.g_sub_(&log_sums).exp_().bmm(&block.values);
        [block.by_token(&output), block.by_token(&log_sums).squeeze_dim(2)]
    }));
    Attention { output: output.to_kind(call.queries.kind()), log_sums }
}

pub(super) fn backward(call: Call, forward: &Attention, grad_out: &Tensor) -> [Tensor; 3] {
    let zeros = || by_group(call.keys).zeros_like();
    let (grad_keys, grad_values) = (zeros(), zeros());
    let [grad_queries] = joined(blocks(call).map(|mut block| {
        let [grad_out, output, log_sums] =
            [grad_out, &forward.output, &forward.log_sums.unsqueeze(2)]
                .map(|x| rows(x, block.start, block.count, call));
        let weights = block.scores.g_sub_(&log_sums).exp_();
        let mean = (&grad_out * output).sum_dim_intlist(2, true, None);
        let grad_scores =
            grad_out.bmm(&block.values.transpose(1, 2)).g_sub_(&mean).g_mul_(&weights);
        let seen = |all: &Tensor| all.narrow(1, 0, block.keys.size()[1]);
        let _ = seen(&grad_values).g_add_(&weights.transpose(1, 2).bmm(&grad_out));
        let _ = seen(&grad_keys).g_add_(&grad_scores.transpose(1, 2).bmm(&block.queries));
        [block.by_token(&(grad_scores.bmm(&block.keys) * scale(call)))]
    }));
    [grad_queries, grad_keys.transpose(0, 1), grad_values.transpose(0, 1)]
        .map(|grad| grad.to_kind(call.queries.kind()))
}

fn blocks(call: Call<'_>) -> impl Iterator<Item = Block> {
    let (tokens, keys, values) =
        (call.queries.size()[0], by_group(call.keys), by_group(call.values));
    (0..tokens).step_by(QUERY_BLOCK as usize).map(move |start| {
        let count = QUERY_BLOCK.min(tokens - start);
        let seen = if call.is_causal { start + count } else { keys.size()[1] };
        let queries = rows(call.queries, start, count, call) * scale(call);
        let [keys, values] = [&keys, &values].map(|all| all.narrow(1, 0, seen));
        let scores = queries.bmm(&keys.transpose(1, 2));
        if call.is_causal {
            let mut diagonal = scores.view([-1, count, seen]).narrow(2, start, count);
            diagonal += future_mask(count, count, (Kind::Float, scores.device()));
        }
        Block { start, count, queries, keys, values, scores }
    })
}

impl Block {
    /// The inverse of [`rows`].
    fn by_token(&self, x: &Tensor) -> Tensor {
        x.view([-1, self.count, x.size()[2]]).transpose(0, 1)
    }
}

/// Some tokens of `[T, H, n]` as `[G, H/G * count, n]`.
fn rows(x: &Tensor, start: i64, count: i64, call: Call) -> Tensor {
    by_group(&x.narrow(0, start, count)).reshape([call.keys.size()[1], -1, x.size()[2]])
}

fn by_group(x: &Tensor) -> Tensor {
    x.transpose(0, 1).to_kind(Kind::Float).contiguous()
}

fn scale(call: Call) -> f64 {
    (call.queries.size()[2] as f64).sqrt().recip()
}
