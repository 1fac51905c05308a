//! The output layer, over chunks of positions. Logits never exist for a whole sequence.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use crate::decoder::Decoder;
use crate::runtime::Runtime;
use crate::slices::{numbers, numbers_mut};

impl Runtime {
    /// A CPU's allocator reuses what is below 32 MiB, and gets more from the kernel page by page.
    pub(crate) fn logits_at_once(&self) -> i64 {
        if self.is_gpu() { 1 << 27 } else { (31 << 20) / self.bytes_per_number() as i64 }
    }
}

impl Decoder {
    /// The log-probability of each of `targets`, from normed states `[N, hidden]`.
    pub(crate) fn target_logprobs(&self, normed: &Tensor, targets: &Tensor) -> Tensor {
        let chunks = self.chunks(normed, targets, false).map(|(logprobs, _)| logprobs);
        Tensor::cat(&chunks.collect::<Vec<_>>(), 0)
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
        let slopes = |(logprobs, by_logits): (Tensor, Tensor)| {
            (logprobs, by_logits.mm(&self.lm_head.matrix()))
        };
        let (logprobs, slopes): (Vec<_>, Vec<_>) =
            self.chunks(normed, targets, true).map(slopes).unzip();
        (Tensor::cat(&logprobs, 0), Tensor::cat(&slopes, 0))
    }

    /// Each chunk's log-probabilities and, if they are wanted, their gradients by the logits.
    fn chunks(
        &self,
        normed: &Tensor,
        targets: &Tensor,
        wants_slopes: bool,
    ) -> impl Iterator<Item = (Tensor, Tensor)> {
        let rows = self.runtime.logits_at_once() / self.config.vocab_size;
        normed.split(rows, 0).into_iter().zip(targets.split(rows, 0)).map(
            move |(normed, targets)| {
                let mut logits = self.lm_head.apply(&normed, self.runtime);
                if let Some(kernels) = self.runtime.kernels_for(self.config.vocab_size) {
                    let targets = Vec::<i64>::try_from(targets).expect("they are a list of ids");
                    let mut logprobs = vec![0.0; targets.len()];
                    kernels.score(numbers_mut(&mut logits), &targets, &mut logprobs);
                    return (Tensor::from_slice(&logprobs), logits);
                }
                let (mut all, targets) =
                    (logits.log_softmax(-1, Kind::Float), targets.unsqueeze(1));
                let logprobs = all.gather(1, &targets, false).squeeze_dim(1);
                if wants_slopes {
                    logits.copy_(&all.exp_().neg_().scatter_value_reduce_(1, &targets, 1.0, "add"));
                }
                (logprobs, logits)
            },
        )
    }

    /// A token for each row, found by inverting the cumulative distribution at a uniform number,
    /// and its log-probability. The randomness comes from Rust, so each sequence has its own.
    pub(crate) fn draw(
        &self,
        normed: &Tensor,
        temperature: f64,
        uniform: &[f32],
    ) -> Result<Vec<(u32, f32)>> {
        let (logits, greedy) = (self.lm_head.apply(normed, self.runtime), temperature == 0.0);
        let drawn = match self.runtime.kernels_for(self.config.vocab_size).filter(|_| !greedy) {
            Some(kernels) => kernels.draw(numbers(&logits), temperature as f32, uniform),
            None => {
                let logprobs = (logits.to_kind(Kind::Float)
                    / if greedy { 1.0 } else { temperature })
                .log_softmax(-1, None);
                let ids =
                    if greedy { logprobs.argmax(-1, true) } else { invert(&logprobs, uniform) };
                // One transfer from the device for both. fp32 holds ids below 2^24 exactly.
                let both =
                    Tensor::cat(&[ids.to_kind(Kind::Float), logprobs.gather(1, &ids, false)], 1);
                Vec::<f32>::try_from(both.flatten(0, -1))?
                    .chunks(2)
                    .map(|pair| (pair[0] as u32, pair[1]))
                    .collect()
            }
        };
        ensure!(
            drawn.iter().all(|(_, logprob)| !logprob.is_nan()),
            "the model's output is not a number"
        );
        Ok(drawn)
    }
}

fn invert(logprobs: &Tensor, uniform: &[f32]) -> Tensor {
    let cumulative = logprobs.exp().cumsum(-1, Kind::Float);
    let last = cumulative.size()[1] - 1;
    let points = Tensor::from_slice(uniform).to(logprobs.device()).unsqueeze(1);
    (points * cumulative.narrow(1, last, 1))
        .searchsorted(&cumulative, false, true, "right", None::<Tensor>)
        .clamp_max(last)
}
