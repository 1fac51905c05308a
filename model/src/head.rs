//! The output layer, over chunks of positions. Logits never exist for a whole sequence.

use tch::{Kind, Tensor};

use crate::decoder::Decoder;

/// 256 MiB in fp32.
pub(crate) const LOGITS_AT_ONCE: i64 = 1 << 26;

impl Decoder {
    /// `[N, vocabulary]` in fp32, from normed states `[N, hidden]`.
    pub(crate) fn logits(&self, normed: &Tensor) -> Tensor {
        normed.matmul(&self.lm_head.tr()).to_kind(Kind::Float)
    }

    /// The log-probability of each of `targets`.
    pub(crate) fn target_logprobs(&self, normed: &Tensor, targets: &Tensor) -> Tensor {
        let chunks: Vec<Tensor> = self
            .chunks(normed, targets)
            .map(|(all, targets)| all.gather(1, &targets, false))
            .collect();
        Tensor::cat(&chunks, 0).squeeze_dim(1)
    }

    /// The same, and the derivative of each by its own row of `normed`: `[N, hidden]`.
    ///
    /// A position's log-probability depends on no other row. So this one pass serves any loss
    /// over log-probabilities, even one that couples the tokens of a sequence.
    pub(crate) fn target_logprobs_and_slopes(
        &self,
        normed: &Tensor,
        targets: &Tensor,
    ) -> (Tensor, Tensor) {
        let (mut logprobs, mut slopes) = (Vec::new(), Vec::new());
        for (mut all, targets) in self.chunks(normed, targets) {
            logprobs.push(all.gather(1, &targets, false));
            let excess = all.exp_().scatter_value_reduce_(1, &targets, -1.0, "add");
            slopes.push(-excess.to_kind(self.runtime.kind).matmul(&self.lm_head));
        }
        (Tensor::cat(&logprobs, 0).squeeze_dim(1), Tensor::cat(&slopes, 0))
    }

    /// Each chunk's log-probabilities of all tokens, and its targets as a column.
    fn chunks(&self, normed: &Tensor, targets: &Tensor) -> impl Iterator<Item = (Tensor, Tensor)> {
        let rows = LOGITS_AT_ONCE / self.config.vocab_size;
        let chunks = normed.split(rows, 0).into_iter().zip(targets.unsqueeze(1).split(rows, 0));
        chunks.map(|(normed, targets)| (self.logits(&normed).log_softmax(-1, None), targets))
    }
}
