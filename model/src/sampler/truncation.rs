use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::{Kind, Tensor};

/// Below any logit, and still finite after a temperature has divided it.
const EXCLUDED: f64 = -1e30;

/// Which tokens may be drawn. As in transformers, the three apply in this order, after the
/// temperature. Tokens that tie with the last one kept are kept too.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize)]
pub struct Truncation {
    /// The likeliest so many. 0 keeps all.
    pub top_k: usize,
    /// The likeliest that have this much probability together.
    #[default = 1.0]
    pub top_p: f64,
    /// Those with at least this share of the likeliest one's probability.
    pub min_p: f64,
}

impl Truncation {
    /// Overwrites the excluded logits of `[N, vocabulary]`. On a GPU it waits for nothing.
    pub(super) fn apply(self, logits: &mut Tensor, temperature: f64) {
        let vocabulary = logits.size()[1];
        let exclude_below = |logits: &mut Tensor, floor: Tensor| {
            let _ = logits.masked_fill_(&logits.lt_tensor(&floor), EXCLUDED);
        };
        let most = if self.top_k == 0 { vocabulary } else { vocabulary.min(self.top_k as i64) };
        if most < vocabulary {
            let floor = logits.topk(most, 1, true, false).0.amin(1, true);
            exclude_below(logits, floor);
        }
        if self.top_p < 1.0 {
            let probabilities = (logits.to_kind(Kind::Float) / temperature).softmax(1, None);
            let (sorted, ids) =
                probabilities.topk(most.min(self.candidates(&probabilities)), 1, true, true);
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

    /// How many tokens top-p can keep at most, as sorting all is slow on a CPU. The tokens below
    /// `(1 - top_p) / vocabulary` add up to less than what it leaves out.
    fn candidates(self, probabilities: &Tensor) -> i64 {
        let vocabulary = probabilities.size()[1];
        if probabilities.device().is_cuda() {
            return vocabulary;
        }
        let is_candidate = probabilities.ge((1.0 - self.top_p) / vocabulary as f64);
        is_candidate.count_nonzero(1).max().int64_value(&[]).max(1)
    }
}
