//! Training attention on the bf16 CPU kernels.
//!
//! The kernels accept more keys than queries, and take the queries to be the last tokens. A shared
//! prefix is therefore put in front of each sequence's keys, and needs no call of its own. The
//! kernels' log-sum-exps are to the base 2, so [`backward`] takes only results of [`forward`].

use tch::Tensor;

use super::slices::{bf16_slice, bf16_slice_mut, empty_bf16, f32_slice, new_f32};
use crate::attention::{Attention, KeysValues, Sequences, concatenate, split_sequences};
use crate::kernels::{Attended, AttentionGradient, Heads, Kernels, Memory, Queries};

pub(super) fn forward(kernels: Kernels, sequences: Sequences) -> Attention {
    let Sequences { queries, own, lengths, prefix } = sequences;
    let shape = heads_of(queries, &own.keys);
    let queries = queries.contiguous();

    let mut prefix_memory = Memory::new(shape.groups, shape.size);
    if let Some(prefix) = prefix {
        append(&mut prefix_memory, &prefix.keys, &prefix.values);
    }
    let mut memories = Vec::new();
    for [keys, values] in split_sequences([&own.keys, &own.values], lengths) {
        // The clone shares the prefix's blocks.
        let mut memory = prefix_memory.clone();
        append(&mut memory, &keys, &values);
        memories.push(memory);
    }
    let sequences: Vec<Queries> = lengths
        .iter()
        .zip(&memories)
        .map(|(&tokens, memory)| Queries { tokens: tokens as usize, memory })
        .collect();

    let mut output = empty_bf16(&queries.size()); // [T, H, D]
    let log_sums = new_f32(&queries.size()[..2], |log_sums| {
        let out = bf16_slice_mut(&mut output);
        kernels.attend(shape, &sequences, bf16_slice(&queries), out, log_sums);
    });
    Attention { output, log_sums }
}

pub(super) fn backward(
    kernels: Kernels,
    sequences: Sequences,
    forward: &Attention,
    grad_out: &Tensor,
    mut grad_prefix: Option<&mut KeysValues>,
) -> (Tensor, KeysValues) {
    let Sequences { queries, own, lengths, prefix } = sequences;
    let shape = heads_of(queries, &own.keys);

    let sequence_gradients = |[queries, keys, values, output, log_sums, grad_out]: [Tensor; 6]| {
        // The kernel takes the prefix and the sequence as one run of `K` keys.
        let prefix_part = prefix.map(|prefix| [&prefix.keys, &prefix.values]);
        let [keys, values] = concatenate(prefix_part.into_iter().chain([[&keys, &values]]));
        let queries = queries.contiguous();

        let mut grad_queries = empty_bf16(&queries.size()); // [T, H, D]
        let mut grad_keys = empty_bf16(&keys.size()); // [K, G, D]
        let mut grad_values = empty_bf16(&values.size()); // [K, G, D]
        let attended = Attended {
            queries: bf16_slice(&queries),
            keys: bf16_slice(&keys),
            values: bf16_slice(&values),
            out: bf16_slice(&output),
            log_sums: f32_slice(&log_sums),
        };
        let gradient = AttentionGradient {
            queries: bf16_slice_mut(&mut grad_queries),
            keys: bf16_slice_mut(&mut grad_keys),
            values: bf16_slice_mut(&mut grad_values),
        };
        kernels.attention_gradient(shape, attended, bf16_slice(&grad_out), gradient);

        // Divide the `K` rows between the prefix and the sequence again.
        let tokens = queries.size()[0];
        let prefix_tokens = keys.size()[0] - tokens;
        let grad_all = KeysValues { keys: grad_keys, values: grad_values };
        if let Some(grad_prefix) = &mut grad_prefix {
            **grad_prefix += &grad_all.map(|grad| grad.narrow(0, 0, prefix_tokens));
        }
        let grad_own = grad_all.map(|grad| grad.narrow(0, prefix_tokens, tokens));
        [grad_queries, grad_own.keys, grad_own.values]
    };

    let packed = [queries, &own.keys, &own.values, &forward.output, &forward.log_sums, grad_out];
    let [grad_queries, grad_keys, grad_values] =
        concatenate(split_sequences(packed, lengths).map(sequence_gradients));
    (grad_queries, KeysValues { keys: grad_keys, values: grad_values })
}

/// Appends `[tokens, G, D]` keys and values.
fn append(memory: &mut Memory, keys: &Tensor, values: &Tensor) {
    memory.extend(bf16_slice(&keys.contiguous()), bf16_slice(&values.contiguous()));
}

fn heads_of(queries: &Tensor, keys: &Tensor) -> Heads {
    Heads {
        heads: queries.size()[1] as usize,
        groups: keys.size()[1] as usize,
        size: keys.size()[2] as usize,
    }
}
