//! Measures a device's peak FLOPs and memory bandwidth, in a fraction of a second.

use std::time::Instant;

use tch::{Device, Kind, Tensor};

/// [`measure_flops`] tries ever larger products until one takes this long.
const ENOUGH_SECONDS: f64 = 0.005;
const TIMED_RUNS: usize = 4;

/// Floating-point operations per second, in large matrix products.
pub fn measure_flops(options: (Kind, Device)) -> f64 {
    let (_, device) = options;
    let mut best_flops: f64 = 0.0;
    for side in [256, 512, 1024, 2048, 4096, 8192] {
        // The factors are random because a GPU multiplies zeros and ones at a higher clock rate.
        let left = Tensor::rand([side, side], options) - 0.5;
        let right = -&left;
        let seconds = fastest_run_seconds(device, || left.mm(&right.tr()));
        best_flops = best_flops.max(2.0 * (side as f64).powi(3) / seconds);
        if seconds > ENOUGH_SECONDS {
            break;
        }
    }
    best_flops
}

/// Bytes read from the device's memory per second.
pub fn measure_bandwidth(device: Device) -> f64 {
    let length: i64 = 1 << 26;
    let larger_than_any_cache = Tensor::ones([length], (Kind::Float, device));
    let bytes = (4 * length) as f64;
    bytes / fastest_run_seconds(device, || larger_than_any_cache.sum(None))
}

/// Times `work` a few times and returns the fastest run, since the first run may have to compile a
/// kernel or build a plan.
pub(crate) fn fastest_run_seconds<T>(device: Device, work: impl Fn() -> T) -> f64 {
    let mut fastest = f64::INFINITY;
    for _ in 0..TIMED_RUNS {
        synchronize(device);
        let started = Instant::now();
        drop(work());
        synchronize(device);
        fastest = fastest.min(started.elapsed().as_secs_f64());
    }
    fastest
}

fn synchronize(device: Device) {
    if let Device::Cuda(index) = device {
        tch::Cuda::synchronize(index as i64);
    }
}
