//! Finds and claims this machine's devices, and measures their memory, through `arc_train.libtorch`.

use anyhow::{Context, Result};
use arc_jobs::{Device, Machine};
use arc_settings::Config;
use pyo3::prelude::*;

use super::exceptions::in_python;

/// The device of a process that runs no model. The GPUs are only counted, which works with any
/// driver.
pub(crate) fn cpu() -> Result<Device> {
    let gpu_count: PyResult<usize> =
        Python::attach(|py| py.import("arc_train.libtorch")?.call_method0("gpu_count")?.extract());
    let gpus = gpu_count.context("cannot import torch")?;
    Ok(Device { gpus, gpu: None, memory_bytes: host_memory_bytes() })
}

/// The GPU with index `gpu`, or the CPU if the machine has no such GPU. This loads libtorch's GPU
/// kernels, but no GPU memory is taken until [`claim`].
pub(super) fn gpu_or_cpu(gpu: usize) -> Result<Device> {
    let cpu = cpu()?;
    if gpu >= cpu.gpus {
        return Ok(cpu);
    }

    let memory_bytes = in_python(|py| {
        py.import("arc_train.libtorch")?.call_method1("gpu_memory", (gpu,))?.extract()
    })?;
    Ok(Device { gpu: Some(gpu), memory_bytes, ..cpu })
}

/// Makes the device's GPU the calling thread's current one, which creates a CUDA context on it.
pub(super) fn claim(device: Device) -> Result<()> {
    let Some(gpu) = device.gpu else {
        return Ok(());
    };
    in_python(|py| {
        py.import("arc_train.libtorch")?.call_method1("claim_gpu", (gpu,))?;
        Ok(())
    })
}

/// Claims a device for a command that runs in one process. This is the first GPU of `devices.eval`,
/// which training leaves free. If this machine lacks that GPU, the config was written for another
/// machine, and GPU 0 is taken.
pub(crate) fn claim_spare(config: &Config) -> Result<Device> {
    let gpu_count = cpu()?.gpus;
    let first_listed = config.devices.eval.first().copied();
    let gpu = first_listed.filter(|&gpu| gpu < gpu_count).unwrap_or(0);

    let device = gpu_or_cpu(gpu)?;
    claim(device)?;
    Ok(device)
}

pub(crate) fn this_machine() -> Machine {
    let local_ranks = std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|count| count.parse().ok());
    Machine {
        host_bytes: host_memory_bytes(),
        ranks: local_ranks.unwrap_or(1),
        free_gpu_bytes: || query_bytes("free_gpu_memory"),
        imagined: None,
        nodes: 1,
    }
}

pub(super) fn peak_memory() -> Option<u64> {
    query_bytes("peak_memory")
}

fn host_memory_bytes() -> u64 {
    query_bytes("host_memory").unwrap_or(0)
}

/// Calls a function of `arc_train.libtorch` that returns a number of bytes.
fn query_bytes(function: &str) -> Option<u64> {
    Python::attach(|py| py.import("arc_train.libtorch")?.call_method0(function)?.extract()).ok()
}
