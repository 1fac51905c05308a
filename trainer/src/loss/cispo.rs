use tch::Tensor;

use super::ratios::Ratios;

pub(super) fn gain(sample: Ratios) -> (Tensor, Tensor) {
    let (ratio, (low, high)) = (sample.log_ratio.detach().exp(), sample.bounds(1.0, 4.0));
    let weight = ratio.clamp(low, high);
    (&weight * sample.logprobs, weight.ne_tensor(&ratio))
}
