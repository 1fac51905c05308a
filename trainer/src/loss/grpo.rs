use tch::Tensor;

use super::ratios::Ratios;

pub(super) fn gain(sample: Ratios) -> (Tensor, Tensor) {
    sample.clip(sample.log_ratio.exp(), sample.bounds(0.2, 0.28))
}
