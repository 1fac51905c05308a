//! Top-k, top-p and min-p sampling, as a mask on the logits.

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::{Kind, Tensor};

/// The logit of an excluded token. It is below any real logit, and stays finite when it is divided
/// by a temperature.
const EXCLUDED: f64 = -1e30;

/// Which tokens may be drawn. As in transformers, the three filters apply in this order, after the
/// temperature. Tokens that tie with the last kept token are kept too.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize)]
pub struct Truncation {
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest of the likeliest tokens that have this much probability together.
    #[default = 1.0]
    pub top_p: f64,
    /// Keeps the tokens that have at least this share of the likeliest token's probability.
    pub min_p: f64,
}

impl Truncation {
    /// Overwrites the excluded tokens' `logits`, `[N, vocabulary]`. It never waits for a GPU.
    pub(super) fn apply(self, logits: &mut Tensor, temperature: f64) {
        let vocabulary = logits.size()[1];
        let top_k = if self.top_k == 0 { vocabulary } else { vocabulary.min(self.top_k as i64) };

        if top_k < vocabulary {
            let floor = logits.topk(top_k, 1, true, false).0.amin(1, true);
            exclude_below(logits, floor);
        }

        if self.top_p < 1.0 {
            let probabilities = (logits.to_kind(Kind::Float) / temperature).softmax(1, None);
            let candidates = top_k.min(self.top_p_candidates(&probabilities));
            let (sorted, ids) = probabilities.topk(candidates, 1, true, true); // [N, candidates]

            // A token is beyond the nucleus if the likelier tokens reach `top_p` without it.
            let is_beyond = (sorted.cumsum(1, None) - &sorted).ge(self.top_p);
            let floor =
                logits.gather(1, &ids, false).masked_fill(&is_beyond, f64::INFINITY).amin(1, true);
            exclude_below(logits, floor);
        }

        if self.min_p > 0.0 {
            let floor = logits.amax(1, true).to_kind(Kind::Float) + temperature * self.min_p.ln();
            exclude_below(logits, floor);
        }
    }

    /// An upper bound on how many tokens top-p keeps in any row, as sorting the whole vocabulary is
    /// slow on a CPU. All tokens below a probability of `(1 - top_p) / vocabulary` together have
    /// less than the `1 - top_p` that is left out, so none of them is kept.
    fn top_p_candidates(self, probabilities: &Tensor) -> i64 {
        let vocabulary = probabilities.size()[1];
        if probabilities.device().is_cuda() {
            return vocabulary;
        }

        let is_candidate = probabilities.ge((1.0 - self.top_p) / vocabulary as f64);
        is_candidate.count_nonzero(1).max().int64_value(&[]).max(1)
    }
}

/// Excludes each row's tokens whose logits are below that row's `floor`, `[N, 1]`.
fn exclude_below(logits: &mut Tensor, floor: Tensor) {
    let _ = logits.masked_fill_(&logits.lt_tensor(&floor), EXCLUDED);
}
