use tch::Tensor;

use super::ratios::Ratios;

pub(super) fn gain(sample: Ratios) -> (Tensor, Tensor) {
    let ratio = sample.log_ratio.dot(sample.weights).exp().expand_as(sample.logprobs);
    sample.clip(ratio, sample.bounds(3e-4, 4e-4))
}
