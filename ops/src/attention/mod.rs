//! Causal attention for training, over packed sequences that may all continue one shared prefix.
//!
//! Each sequence attends to itself in a causal call. All sequences then attend to the prefix in one
//! call without a mask, and the two results are merged by their log-sum-exps. Each backward call is
//! given the merged output and log-sum-exp, which makes the call's share of the gradient exact.

mod call;
mod fused;
mod packing;
mod unfused;

use std::ops::AddAssign;

use tch::{Device, Kind, Tensor};

use self::call::Call;
use self::fused::Operator;

pub use self::call::Attention;
pub(crate) use self::packing::{concatenate, split_sequences};

/// cuDNN builds a plan for each new length, so sequences shorter than this use FlashAttention.
const SHORTEST_PADDED: i64 = 1024;

/// Keys and values after the rotary embedding, or their gradients: `[K, G, D]` each.
pub struct KeysValues {
    pub keys: Tensor,
    pub values: Tensor,
}

/// The inputs of attention, for sequences that are packed end to end.
#[derive(Clone, Copy)]
pub struct Sequences<'a> {
    /// `[T, H, D]`
    pub queries: &'a Tensor,
    /// The keys and values of the same `T` tokens.
    pub own: &'a KeysValues,
    /// The length of each sequence. The lengths add up to `T`.
    pub lengths: &'a [i64],
    /// The keys and values of a shared prompt that every sequence continues.
    pub prefix: Option<&'a KeysValues>,
}

/// Which of libtorch's kernels compute attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionBackend {
    /// Matrix products and a softmax in fp32, over blocks of queries. Runs on any device.
    Unfused,
    /// FlashAttention. On a GPU it needs bf16 and sm_80.
    Flash,
    /// cuDNN for long sequences, padded to a few lengths, and FlashAttention for the rest. On a CPU
    /// FlashAttention stands in for cuDNN.
    Cudnn,
}

impl KeysValues {
    /// Applies `transform` to the keys and to the values.
    pub fn map(&self, transform: impl Fn(&Tensor) -> Tensor) -> Self {
        Self { keys: transform(&self.keys), values: transform(&self.values) }
    }
}

impl AddAssign<&Self> for KeysValues {
    fn add_assign(&mut self, other: &Self) {
        self.keys += &other.keys;
        self.values += &other.values;
    }
}

impl AttentionBackend {
    /// The default backend: FlashAttention, except for fp32 on a GPU, which it does not support.
    pub fn usual((kind, device): (Kind, Device)) -> Self {
        if device.is_cuda() && kind == Kind::Float { Self::Unfused } else { Self::Flash }
    }

    pub(crate) fn forward(self, sequences: Sequences) -> Attention {
        let Sequences { queries, own, lengths, prefix } = sequences;

        let attend_to_itself = |[queries, keys, values]: [Tensor; 3]| {
            let call = Call { queries: &queries, keys: &keys, values: &values, is_causal: true };
            let Attention { output, log_sums } = self.forward_call(call);
            [output, log_sums]
        };
        let packed = [queries, &own.keys, &own.values];
        let [mut output, mut log_sums] =
            concatenate(split_sequences(packed, lengths).map(attend_to_itself));

        if let Some(KeysValues { keys, values }) = prefix {
            let over_prefix = self.forward_call(Call { queries, keys, values, is_causal: false });
            // [T, H, 1]: the share of each query's softmax that falls on the prefix.
            let prefix_share = (&over_prefix.log_sums - &log_sums).sigmoid().unsqueeze(2);
            let _ = output.lerp_tensor_(&over_prefix.output, &prefix_share.to_kind(output.kind()));
            log_sums = log_sums.logaddexp(&over_prefix.log_sums);
        }
        Attention { output, log_sums }
    }

    pub(crate) fn backward(
        self,
        sequences: Sequences,
        forward: &Attention,
        grad_out: &Tensor,
        grad_prefix: Option<&mut KeysValues>,
    ) -> (Tensor, KeysValues) {
        let Sequences { queries, own, lengths, prefix } = sequences;

        let sequence_gradients = |[queries, keys, values, output, log_sums, grad_out]: [Tensor;
                                      6]| {
            let call = Call { queries: &queries, keys: &keys, values: &values, is_causal: true };
            self.backward_call(call, &Attention { output, log_sums }, &grad_out)
        };
        let packed =
            [queries, &own.keys, &own.values, &forward.output, &forward.log_sums, grad_out];
        let [mut grad_queries, grad_keys, grad_values] =
            concatenate(split_sequences(packed, lengths).map(sequence_gradients));

        if let Some(prefix) = prefix {
            let call =
                Call { queries, keys: &prefix.keys, values: &prefix.values, is_causal: false };
            let [grad_through_prefix, grad_prefix_keys, grad_prefix_values] =
                self.backward_call(call, forward, grad_out);
            grad_queries += grad_through_prefix;
            if let Some(grad_prefix) = grad_prefix {
                *grad_prefix += &KeysValues { keys: grad_prefix_keys, values: grad_prefix_values };
            }
        }
        (grad_queries, KeysValues { keys: grad_keys, values: grad_values })
    }

    fn forward_call(self, call: Call) -> Attention {
        match self.fused_operator(call) {
            Some(fused) => fused.forward(call),
            None => unfused::forward(call),
        }
    }

    /// Returns the gradients of the queries, the keys and the values.
    fn backward_call(self, call: Call, forward: &Attention, grad_out: &Tensor) -> [Tensor; 3] {
        match self.fused_operator(call) {
            Some(fused) => fused.backward(call, forward, grad_out),
            None => unfused::backward(call, forward, grad_out),
        }
    }

    fn fused_operator(self, call: Call) -> Option<Operator> {
        if self == Self::Unfused {
            return None;
        }
        // Only a causal call can be padded. Without the mask, queries would attend to the padding.
        let can_pad = call.is_causal && call.queries.size()[0] >= SHORTEST_PADDED;
        let is_gpu = call.queries.device().is_cuda();
        Some(Operator::new(is_gpu, self == Self::Cudnn && can_pad))
    }
}
