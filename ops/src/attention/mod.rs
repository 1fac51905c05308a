//! Causal attention over a pack of sequences that may continue one prefix.
//!
//! Each sequence attends to itself in a causal call. All of them attend to the prefix in one call
//! without a mask, and the two results are merged by their log-sums. Each backward call is given
//! the merged result, which makes its share of the gradient exact.

mod call;
mod fused;
mod unfused;

use std::ops::AddAssign;

use tch::{Device, Kind, Tensor};

use self::call::Call;
use self::fused::Operator;

pub use self::call::Attention;
pub(crate) use self::call::{by_sequence, joined};

/// cuDNN builds a plan for each new length. Below this, flash attention serves instead.
const SHORTEST_PADDED: i64 = 1024;

/// Keys and values after the rotary embedding, or their gradients: `[K, G, D]` each.
pub struct KeysValues {
    pub keys: Tensor,
    pub values: Tensor,
}

/// Sequences end to end.
#[derive(Clone, Copy)]
pub struct Sequences<'a> {
    /// `[T, H, D]`
    pub queries: &'a Tensor,
    pub own: &'a KeysValues,
    /// They add up to `T`.
    pub lengths: &'a [i64],
    /// What each of them continues.
    pub prefix: Option<&'a KeysValues>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionBackend {
    /// Products and a softmax in fp32, over blocks of queries. It runs anywhere.
    Unfused,
    /// FlashAttention. On a GPU it needs bf16 and sm_80.
    Flash,
    /// cuDNN for long sequences, padded to a few lengths, and FlashAttention for the rest. On a CPU
    /// FlashAttention stands in for cuDNN.
    Cudnn,
}

impl KeysValues {
    pub fn map(&self, f: impl Fn(&Tensor) -> Tensor) -> Self {
        Self { keys: f(&self.keys), values: f(&self.values) }
    }
}

impl AddAssign<&Self> for KeysValues {
    fn add_assign(&mut self, other: &Self) {
        self.keys += &other.keys;
        self.values += &other.values;
    }
}

impl AttentionBackend {
    /// The fused one that such a device has, if it has one.
    pub fn usual((kind, device): (Kind, Device)) -> Self {
        if device.is_cuda() && kind == Kind::Float { Self::Unfused } else { Self::Flash }
    }

    pub(crate) fn forward(self, sequences: Sequences) -> Attention {
        let Sequences { queries, own, lengths, prefix } = sequences;
        let attend = |[queries, keys, values]: [Tensor; 3]| {
            let call = Call { queries: &queries, keys: &keys, values: &values, is_causal: true };
            let Attention { output, log_sums } = self.forward_call(call);
            [output, log_sums]
        };
        let [mut output, mut log_sums] =
            joined(by_sequence([queries, &own.keys, &own.values], lengths).map(attend));
        if let Some(KeysValues { keys, values }) = prefix {
            let far = self.forward_call(Call { queries, keys, values, is_causal: false });
            let share = (&far.log_sums - &log_sums).sigmoid().unsqueeze(2);
            let _ = output.lerp_tensor_(&far.output, &share.to_kind(output.kind()));
            log_sums = log_sums.logaddexp(&far.log_sums);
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
        let each = |[queries, keys, values, output, log_sums, grad_out]: [Tensor; 6]| {
            let call = Call { queries: &queries, keys: &keys, values: &values, is_causal: true };
            self.backward_call(call, &Attention { output, log_sums }, &grad_out)
        };
        let all = [queries, &own.keys, &own.values, &forward.output, &forward.log_sums, grad_out];
        let [mut grad_queries, keys, values] = joined(by_sequence(all, lengths).map(each));
        if let Some(prefix) = prefix {
            let call =
                Call { queries, keys: &prefix.keys, values: &prefix.values, is_causal: false };
            let [far_queries, keys, values] = self.backward_call(call, forward, grad_out);
            grad_queries += far_queries;
            if let Some(grad_prefix) = grad_prefix {
                *grad_prefix += &KeysValues { keys, values };
            }
        }
        (grad_queries, KeysValues { keys, values })
    }

    fn forward_call(self, call: Call) -> Attention {
        self.operator(call).map_or_else(|| unfused::forward(call), |fused| fused.forward(call))
    }

    fn backward_call(self, call: Call, forward: &Attention, grad_out: &Tensor) -> [Tensor; 3] {
        match self.operator(call) {
            Some(fused) => fused.backward(call, forward, grad_out),
            None => unfused::backward(call, forward, grad_out),
        }
    }

    fn operator(self, call: Call) -> Option<Operator> {
        // Without a mask, padded keys would be attended to.
        let can_pad = call.is_causal && call.queries.size()[0] >= SHORTEST_PADDED;
        let is_gpu = call.queries.device().is_cuda();
        (self != Self::Unfused).then(|| Operator::new(is_gpu, self == Self::Cudnn && can_pad))
    }
}
