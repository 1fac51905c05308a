//! What a command asks of the Python that it runs in.

use arc_runfolder::ModelFolder;
use arc_runfolder::Progress;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use arc_data::files::{bad_input, failure};
use arc_data::puzzles::Catalog;
use arc_jobs::Job;
use arc_jobs::{Device, Host, Machine};
use arc_masking::{ChatFamily, ChatFormat};
use arc_sandbox::{Contents, Sandbox};
use arc_settings::Config;
use arc_trainer::ranks::Followers;
use pyo3::prelude::*;

use crate::python::plugins;

pub(crate) use crate::python::plugins::converter;

/// The job of a config, with this Python as its host.
pub(crate) fn job_on(
    config: Config,
    device: Device,
    followers: Followers,
    progress: Progress,
) -> Result<Job> {
    job_on_machine(config, device, machine(), followers, progress)
}

/// The same on any machine, such as one that `plan` imagines.
pub(crate) fn job_on_machine(
    config: Config,
    device: Device,
    machine: Machine,
    followers: Followers,
    progress: Progress,
) -> Result<Job> {
    let name = config.model.name.clone();
    let revision = config.model.revision.clone();
    // The weights must be of the same commit as the tokenizer, whatever the hub gets meanwhile.
    let commit = OnceLock::new();
    let fetch = Box::new(move |weights| {
        let folder = model_folder(&name, commit.get().unwrap_or(&revision).as_deref(), weights)?;
        commit.get_or_init(|| folder.revision.clone());
        Ok(folder)
    });
    let host = Host {
        catalog: catalog()?,
        python: python()?,
        progress,
        device,
        machine,
        peak_memory,
        followers,
        plugins: plugins::IN_PYTHON,
    };
    Job::new(config, host, fetch)
}

fn machine() -> Machine {
    let ranks = std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|count| count.parse().ok());
    Machine {
        host_bytes: memory("host_memory").unwrap_or(0),
        ranks: ranks.unwrap_or(1),
        free_gpu_bytes: || memory("free_gpu_memory"),

        imagined: None,
        nodes: 1,
    }
}

pub(super) fn load_triton(interpret: bool) -> Result<()> {
    let load =
        |py: Python| py.import("arc_train.kernels")?.call_method1("load", (interpret,)).map(drop);
    Ok(Python::attach(load)?)
}

fn peak_memory() -> Option<u64> {
    memory("peak_memory")
}

fn memory(function: &str) -> Option<u64> {
    Python::attach(|py| py.import("arc_train.libtorch")?.call_method0(function)?.extract()).ok()
}

/// That GPU if it exists, and else the CPU. This loads libtorch's GPU kernels, but takes none of
/// the GPU's memory before [`claim`].
pub(crate) fn device(gpu: usize) -> Result<Device> {
    let cpu = cpu()?;
    if gpu >= cpu.gpus {
        return Ok(cpu);
    }
    let memory_bytes = plugins::python(|py| {
        py.import("arc_train.libtorch")?.call_method1("gpu_memory", (gpu,))?.extract()
    })?;
    Ok(Device { gpu: Some(gpu), memory_bytes, ..cpu })
}

/// For a process that runs no model. It counts the GPUs, and works with any driver.
pub(crate) fn cpu() -> Result<Device> {
    let count = |py: Python| py.import("arc_train.libtorch")?.call_method0("gpu_count")?.extract();
    let gpus = Python::attach(count).context("cannot import torch")?;
    Ok(Device { gpus, gpu: None, memory_bytes: memory("host_memory").unwrap_or(0) })
}

/// Makes the device's GPU the calling thread's, which creates a context there.
pub(crate) fn claim(device: Device) -> Result<Device> {
    if let Some(gpu) = device.gpu {
        plugins::python(|py| {
            py.import("arc_train.libtorch")?.call_method1("claim_gpu", (gpu,)).map(drop)
        })?;
    }
    Ok(device)
}

/// Claims a device for a command of one process: the first GPU of `devices.eval`, which training
/// leaves free. On a machine that lacks that GPU, the lists are another machine's, and it is GPU 0.
pub(crate) fn claim_spare_device(config: &Config) -> Result<Device> {
    let gpus = cpu()?.gpus;
    let listed = config.devices.eval.first().filter(|gpu| **gpu < gpus);
    claim(device(listed.copied().unwrap_or(0))?)
}

/// The chat format of a hub id or a folder, for which no weights are downloaded. Without a `family`,
/// the model's template decides.
pub(crate) fn chat_format(model: &str, family: Option<ChatFamily>) -> Result<ChatFormat> {
    ChatFormat::open(&model_folder(model, None, false)?.path, family)
}

/// Knows the datasets that are installed with the Python package.
pub(crate) fn catalog() -> Result<Catalog> {
    let find = |py: Python| py.import("arc_train.packages")?.call_method0("arckit_data")?.extract();
    Ok(Catalog::new(Python::attach(find)?))
}

/// The sandbox of a command that is no job.
pub(crate) fn sandbox(config: Option<&Config>, hidden: &[PathBuf]) -> Result<Sandbox> {
    let settings = config.map(|config| config.sandbox.clone()).unwrap_or_default();
    Sandbox::start(&settings.or_python(python()?), Contents::hiding(hidden.to_vec()))
}

/// The interpreter that runs arc-train.
pub(crate) fn python() -> Result<PathBuf> {
    Ok(Python::attach(|py| py.import("sys")?.getattr("executable")?.extract())?)
}

/// A folder that exists wins over a hub id.
pub(crate) fn model_folder(
    name: &str,
    revision: Option<&str>,
    weights: bool,
) -> Result<ModelFolder> {
    let path = Path::new(name);
    if path.is_dir() {
        return Ok(ModelFolder { path: path.to_owned(), revision: None });
    }
    if path.exists() || name.starts_with(['/', '.', '~']) || name.matches('/').count() > 1 {
        let hint = "a model is a hub id, or the folder that holds config.json and tokenizer.json";
        return Err(bad_input(format!("the model {name} is not a folder"), hint));
    }
    let path: PathBuf =
        on_hub(|hub| hub.call_method1("download", (name, weights, revision))?.extract())?;
    let revision = path.file_name().map(|commit| commit.to_string_lossy().into_owned());
    Ok(ModelFolder { path, revision })
}

/// Uploads a folder as the hub's model of that name, and returns its URL.
pub(crate) fn push(folder: &Path, name: &str, public: bool) -> Result<String> {
    on_hub(|hub| hub.call_method1("upload", (folder, name, public))?.extract())
}

pub(crate) fn on_hub<T>(ask: impl FnOnce(&Bound<PyModule>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        let hub = py.import("arc_train.hub")?;
        let error = match ask(&hub) {
            Ok(answer) => return Ok(answer),
            Err(error) if error.is_instance(py, &hub.getattr("HubError")?) => error,
            Err(error) => return Err(error).context("cannot use the model hub"),
        };
        let (cause, hint, is_bad_name): (String, String, bool) =
            error.value(py).getattr("args")?.extract()?;
        Err(if is_bad_name { bad_input(cause, hint) } else { failure(cause, hint) })
    })
}
