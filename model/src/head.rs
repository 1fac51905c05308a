//! The output layer, over chunks of positions. Logits never exist for a whole sequence.

use arc_ops::Softmax;
use tch::{Kind, Tensor};

use crate::linear::Linear;
use crate::runtime::Runtime;

/// A GPU's products work in tiles of this many rows.
const TILE_ROWS: i64 = 128;

impl Runtime {
    /// A CPU's allocator reuses what is below 32 MiB, and gets more from the kernel page by page.
    pub(crate) fn logit_rows_at_once(&self, vocabulary: i64) -> i64 {
        if self.is_gpu() {
            ((1 << 27) / vocabulary / TILE_ROWS).max(1) * TILE_ROWS
        } else {
            (31 << 20) / self.bytes_per_number() as i64 / vocabulary
        }
    }
}

pub(crate) struct Head {
    pub(crate) matrix: Linear,
    pub(crate) bias: Option<Tensor>,
    /// Logits become `cap * tanh(logit / cap)`.
    pub(crate) soft_cap: Option<f64>,
    vocabulary: i64,
    pub(crate) runtime: Runtime,
}

impl Head {
    /// From `[vocabulary, hidden]`.
    pub(crate) fn new(matrix: Tensor, runtime: Runtime) -> Self {
        let vocabulary = matrix.size()[0];
        Self { matrix: Linear::Dense(matrix), bias: None, soft_cap: None, vocabulary, runtime }
    }

    pub(crate) fn shallow_clone(&self) -> Self {
        let bias = self.bias.as_ref().map(Tensor::shallow_clone);
        Self { matrix: self.matrix.shallow_clone(), bias, ..*self }
    }

    /// `[N, vocabulary]`, for a sampler's few rows.
    pub(crate) fn logits(&self, normed: &Tensor) -> Tensor {
        let logits = self.uncapped(normed);
        match self.soft_cap {
            Some(cap) => ((logits.to_kind(Kind::Float) / cap).tanh() * cap).to_kind(logits.kind()),
            None => logits,
        }
    }

    fn uncapped(&self, normed: &Tensor) -> Tensor {
        let mut logits = self.matrix.forward(self.runtime.ops(), normed, None);
        if let Some(bias) = &self.bias {
            logits += bias;
        }
        logits
    }

    pub(crate) fn twins_of(&self, id: u32) -> usize {
        /// Of the rows' mean length.
        const NEAR: f64 = 0.02;
        let head = self.matrix.matrix(self.runtime.ops());
        let own = head.get(id.into()).to_kind(Kind::Float);
        let lengths = |from: &Tensor| {
            let of = |rows: &Tensor| {
                (rows.to_kind(Kind::Float) - from).square().sum_dim_intlist(1, false, None).sqrt()
            };
            Tensor::cat(&head.split(8 * TILE_ROWS, 0).iter().map(of).collect::<Vec<_>>(), 0)
        };
        let near = lengths(&own.zeros_like()).mean(None) * NEAR;
        (lengths(&own).le_tensor(&near).sum(None).int64_value(&[]) as usize).saturating_sub(1)
    }

    /// The log-probability of each of `targets`, from normed states `[N, hidden]`.
    pub(crate) fn logprobs(&self, normed: &Tensor, targets: &Tensor) -> Tensor {
        self.score(normed, targets, Softmax::default()).logprobs
    }

    /// The same, with what else `softmax` asks for.
    pub(crate) fn score(&self, normed: &Tensor, targets: &Tensor, softmax: Softmax) -> Scored {
        let (ops, rows) = (self.runtime.ops(), self.runtime.logit_rows_at_once(self.vocabulary));
        let all_weights = softmax.weights.map(|weights| weights.split(rows, 0));
        let (mut logprobs, mut entropies, mut gradients) = (Vec::new(), Vec::new(), Vec::new());
        let chunks = normed.split(rows, 0).into_iter().zip(targets.split(rows, 0));
        for (chunk, (normed, targets)) in chunks.enumerate() {
            let (weights, soft_cap) = (all_weights.as_ref().map(|all| &all[chunk]), self.soft_cap);
            let mut logits = self.uncapped(&normed);
            let found =
                ops.logprobs(&mut logits, &targets, Softmax { soft_cap, weights, ..softmax });
            logprobs.push(found.logprobs);
            entropies.extend(found.entropy);
            gradients.extend(softmax.gradient.then(|| self.matrix.backward(ops, &logits, None)));
        }
        let joined = |parts: Vec<Tensor>| (!parts.is_empty()).then(|| Tensor::cat(&parts, 0));
        let logprobs = Tensor::cat(&logprobs, 0);
        Scored { logprobs, entropies: joined(entropies), gradients: joined(gradients) }
    }
}

pub(crate) struct Scored {
    pub(crate) logprobs: Tensor,
    pub(crate) entropies: Option<Tensor>,
    /// `[N, hidden]`: that of each position by its own state. As it depends on no other, one pass
    /// serves any loss over log-probabilities, even one that couples the tokens of a sequence.
    pub(crate) gradients: Option<Tensor>,
}
