//! The output layer (`lm_head`), for both backends. It scores positions in chunks, so the logits
//! of a whole sequence never exist at once.

use arc_ops::Softmax;
use tch::{Kind, Tensor};

use crate::linear::Linear;
use crate::runtime::Runtime;

/// A GPU's matrix multiplications work in tiles of this many rows.
const TILE_ROWS: i64 = 128;
const GPU_CHUNK_LOGITS: i64 = 1 << 27;
/// A CPU's allocator reuses blocks below 32 MiB. It gets larger ones from the kernel, page by page.
const CPU_CHUNK_BYTES: i64 = 31 << 20;
/// Two tokens are twins if their rows are closer than this share of the mean row's norm.
const TWIN_DISTANCE: f64 = 0.02;

impl Runtime {
    /// How many positions have their logits computed together.
    pub(crate) fn logit_chunk_rows(&self, vocabulary: i64) -> i64 {
        if self.is_gpu() {
            let tiles = (GPU_CHUNK_LOGITS / vocabulary / TILE_ROWS).max(1);
            tiles * TILE_ROWS
        } else {
            CPU_CHUNK_BYTES / self.bytes_per_number() as i64 / vocabulary
        }
    }
}

pub(crate) struct Head {
    /// `[vocabulary, hidden]`
    pub(crate) matrix: Linear,
    /// `[vocabulary]`
    pub(crate) bias: Option<Tensor>,
    /// With a cap, logits become `cap * tanh(logit / cap)`.
    pub(crate) soft_cap: Option<f64>,
    vocabulary: i64,
    pub(crate) runtime: Runtime,
}

/// The result of [`Head::score`].
pub(crate) struct Scores {
    /// fp32 `[N]`
    pub(crate) logprobs: Tensor,
    /// fp32 `[N]`
    pub(crate) entropies: Option<Tensor>,
    /// `[N, hidden]`: the gradient of each position's log-probability with respect to its own
    /// state. No other state affects that log-probability, so scaling these rows gives the gradient
    /// of any loss over log-probabilities, even a loss that couples the tokens of a sequence.
    pub(crate) gradients: Option<Tensor>,
}

impl Head {
    /// `matrix` is `[vocabulary, hidden]`.
    pub(crate) fn new(matrix: Tensor, runtime: Runtime) -> Self {
        let vocabulary = matrix.size()[0];
        Self { matrix: Linear::Dense(matrix), bias: None, soft_cap: None, vocabulary, runtime }
    }

    pub(crate) fn shallow_clone(&self) -> Self {
        let bias = self.bias.as_ref().map(Tensor::shallow_clone);
        Self { matrix: self.matrix.shallow_clone(), bias, ..*self }
    }

    /// Maps final states `[N, hidden]` to `[N, vocabulary]` in one piece, for a sampler's few rows.
    pub(crate) fn logits(&self, states: &Tensor) -> Tensor {
        let logits = self.uncapped_logits(states);
        match self.soft_cap {
            Some(cap) => ((logits.to_kind(Kind::Float) / cap).tanh() * cap).to_kind(logits.kind()),
            None => logits,
        }
    }

    /// The log-probability of each of `targets`, `[N]`, from final states `[N, hidden]`.
    pub(crate) fn logprobs(&self, states: &Tensor, targets: &Tensor) -> Tensor {
        self.score(states, targets, Softmax::default()).logprobs
    }

    /// As [`Head::logprobs`], with the entropies and gradients that `softmax` asks for.
    pub(crate) fn score(&self, states: &Tensor, targets: &Tensor, softmax: Softmax) -> Scores {
        let ops = self.runtime.ops();
        let chunk_rows = self.runtime.logit_chunk_rows(self.vocabulary);
        let weight_chunks = softmax.weights.map(|weights| weights.split(chunk_rows, 0));
        let chunks = states.split(chunk_rows, 0).into_iter().zip(targets.split(chunk_rows, 0));

        let mut logprobs = Vec::new();
        let mut entropies = Vec::new();
        let mut gradients = Vec::new();
        for (index, (states, targets)) in chunks.enumerate() {
            let weights = weight_chunks.as_ref().map(|chunks| &chunks[index]);
            let softmax = Softmax { soft_cap: self.soft_cap, weights, ..softmax };

            let mut logits = self.uncapped_logits(&states); // [chunk_rows, vocabulary]
            let scored = ops.logprobs(&mut logits, &targets, softmax);
            logprobs.push(scored.logprobs);
            entropies.extend(scored.entropy);
            if softmax.gradient {
                // `ops.logprobs` has overwritten the logits with their gradient.
                gradients.push(self.matrix.backward(ops, &logits, None));
            }
        }

        Scores {
            logprobs: Tensor::cat(&logprobs, 0),
            entropies: concatenate_if_any(entropies),
            gradients: concatenate_if_any(gradients),
        }
    }

    /// See [`crate::Decoder::twins_of`].
    pub(crate) fn twins_of(&self, id: u32) -> usize {
        let matrix = self.matrix.matrix(self.runtime.ops());
        let own_row = matrix.get(id.into()).to_kind(Kind::Float);

        let threshold = row_distances(&matrix, &own_row.zeros_like()).mean(None) * TWIN_DISTANCE;
        let near_rows =
            row_distances(&matrix, &own_row).le_tensor(&threshold).sum(None).int64_value(&[]);
        // The token's own row is among the near ones.
        (near_rows as usize).saturating_sub(1)
    }

    fn uncapped_logits(&self, states: &Tensor) -> Tensor {
        let mut logits = self.matrix.forward(self.runtime.ops(), states, None);
        if let Some(bias) = &self.bias {
            logits += bias;
        }
        logits
    }
}

fn concatenate_if_any(parts: Vec<Tensor>) -> Option<Tensor> {
    (!parts.is_empty()).then(|| Tensor::cat(&parts, 0))
}

/// The Euclidean distance of each row from `point`. Only a chunk of rows is ever held in fp32.
fn row_distances(matrix: &Tensor, point: &Tensor) -> Tensor {
    let distances = |rows: &Tensor| {
        (rows.to_kind(Kind::Float) - point).square().sum_dim_intlist(1, false, None).sqrt()
    };
    let by_chunk: Vec<Tensor> = matrix.split(8 * TILE_ROWS, 0).iter().map(distances).collect();
    Tensor::cat(&by_chunk, 0)
}
