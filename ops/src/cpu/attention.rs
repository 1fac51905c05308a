//! Training attention from the bf16 kernels. They take queries that are the last of their keys, so
//! a prefix needs no call of its own. Their log-sums are to the base 2.

use tch::Tensor;

use super::slices::{filled_with_floats, floats, numbers, numbers_mut, unfilled};
use crate::attention::{Attention, KeysValues, Sequences, by_sequence, joined};
use crate::kernels::{Attended, AttentionGradient, Heads, Kernels, Memory, Queries};

pub(super) fn forward(kernels: Kernels, sequences: Sequences) -> Attention {
    let Sequences { queries, own, lengths, prefix } = sequences;
    let (shape, queries) = (heads_of(queries, &own.keys), queries.contiguous());
    let extended = |mut memory: Memory, keys: &Tensor, values: &Tensor| {
        memory.extend(numbers(&keys.contiguous()), numbers(&values.contiguous()));
        memory
    };
    let mut start = Memory::new(shape.groups, shape.size);
    if let Some(prefix) = prefix {
        start = extended(start, &prefix.keys, &prefix.values);
    }
    let memories: Vec<Memory> = by_sequence([&own.keys, &own.values], lengths)
        .map(|[keys, values]| extended(start.clone(), &keys, &values))
        .collect();
    let each = lengths.iter().zip(&memories);
    let each: Vec<_> =
        each.map(|(&tokens, memory)| Queries { tokens: tokens as usize, memory }).collect();
    let mut output = unfilled(&queries.size());
    let log_sums = filled_with_floats(&queries.size()[..2], |log_sums| {
        kernels.attend(shape, &each, numbers(&queries), numbers_mut(&mut output), log_sums);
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
    let each = |[queries, keys, values, output, log_sums, grad_out]: [Tensor; 6]| {
        let parts = prefix.map(|prefix| [&prefix.keys, &prefix.values]).into_iter();
        let [keys, values] = joined(parts.chain([[&keys, &values]]));
        let (tokens, inputs) = (queries.size()[0], [queries.contiguous(), keys, values]);
        let mut grads = inputs.each_ref().map(|input| unfilled(&input.size()));
        let [queries, keys, values] = inputs.each_ref().map(numbers);
        let (out, log_sums) = (numbers(&output), floats(&log_sums));
        let attended = Attended { queries, keys, values, out, log_sums };
        let [queries, keys, values] = grads.each_mut().map(numbers_mut);
        let room = AttentionGradient { queries, keys, values };
        kernels.attention_gradient(shape, attended, numbers(&grad_out), room);

        let [grad_queries, keys, values] = grads;
        let (earlier, whole) = (keys.size()[0] - tokens, KeysValues { keys, values });
        if let Some(grad_prefix) = &mut grad_prefix {
            **grad_prefix += &whole.map(|x| x.narrow(0, 0, earlier));
        }
        let KeysValues { keys, values } = whole.map(|x| x.narrow(0, earlier, tokens));
        [grad_queries, keys, values]
    };
    let all = [queries, &own.keys, &own.values, &forward.output, &forward.log_sums, grad_out];
    let [grad_queries, keys, values] = joined(by_sequence(all, lengths).map(each));
    (grad_queries, KeysValues { keys, values })
}

fn heads_of(queries: &Tensor, keys: &Tensor) -> Heads {
    let [heads, groups, size] =
        [queries.size()[1], keys.size()[1], keys.size()[2]].map(|n| n as usize);
    Heads { heads, groups, size }
}
