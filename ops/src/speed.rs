//! What a device can do at best, measured in a fraction of a second.

use std::time::Instant;

use tch::{Device, Kind, Tensor};

/// A larger product is tried until one takes this long.
const ENOUGH_SECONDS: f64 = 0.005;

/// Floating-point operations a second, in large matrix products.
pub fn measure_flops(options: (Kind, Device)) -> f64 {
    let mut best: f64 = 0.0;
    for side in [256, 512, 1024, 2048, 4096, 8192] {
        // A GPU multiplies zeros and ones at a higher clock than it does real numbers.
        let x = Tensor::rand([side, side], options) - 0.5;
        let other = -&x;
        let seconds = least_seconds(options.1, || x.mm(&other.tr()));
        best = best.max(2.0 * (side as f64).powi(3) / seconds);
        if seconds > ENOUGH_SECONDS {
            break;
        }
    }
    best
}

/// Bytes read from memory a second.
pub fn measure_bandwidth(device: Device) -> f64 {
    let larger_than_any_cache = Tensor::ones([1 << 26], (Kind::Float, device));
    f64::from(4 << 26) / least_seconds(device, || larger_than_any_cache.sum(None))
}

/// The least of a few runs. The first may compile or plan something.
pub(crate) fn least_seconds<T>(device: Device, work: impl Fn() -> T) -> f64 {
    let synchronize = || {
        if let Device::Cuda(index) = device {
            tch::Cuda::synchronize(index as i64);
        }
    };
    let once = |_| {
        synchronize();
        let started = Instant::now();
        drop(work());
        synchronize();
        started.elapsed().as_secs_f64()
    };
    (0..4).map(once).fold(f64::INFINITY, f64::min)
}
