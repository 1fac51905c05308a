//! Builds a job's [`Host`], and the parts of a host that simpler commands need, from the Python
//! environment that the command runs in.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;
use arc_data::puzzles::Catalog;
use arc_jobs::{Device, Host, Job, Machine};
use arc_runfolder::{Fetch, Progress};
use arc_sandbox::{Contents, Sandbox};
use arc_settings::Config;
use arc_trainer::ranks::Followers;
use pyo3::prelude::*;

use super::devices;
use super::hub;
use super::plugins;

/// A job on this machine.
pub(crate) fn job_on(
    config: Config,
    device: Device,
    followers: Followers,
    progress: Progress,
) -> Result<Job> {
    job_on_machine(config, device, devices::this_machine(), followers, progress)
}

/// A job on any `machine`, which may be one that `plan --gpu` only describes.
pub(crate) fn job_on_machine(
    config: Config,
    device: Device,
    machine: Machine,
    followers: Followers,
    progress: Progress,
) -> Result<Job> {
    let host = Host {
        catalog: catalog()?,
        fetch_model,
        python: python_executable()?,
        progress,
        device,
        machine,
        peak_memory: devices::peak_memory,
        followers,
        plugins: plugins::IN_PYTHON,
    };
    Job::new(config, host)
}

fn fetch_model(name: &str, revision: Option<&str>) -> Fetch {
    let name = name.to_owned();
    let configured_revision = revision.map(str::to_owned);

    // The first fetch pins the commit. The weights then match the tokenizer, even if the model is
    // updated on the hub between the two downloads.
    let pinned_commit = OnceLock::new();
    Box::new(move |with_weights| {
        let revision = pinned_commit.get().unwrap_or(&configured_revision);
        let folder = hub::model_folder(&name, revision.as_deref(), with_weights)?;
        pinned_commit.get_or_init(|| folder.revision.clone());
        Ok(folder)
    })
}

/// A catalog that knows the ARC datasets which are installed with the Python package.
pub(crate) fn catalog() -> Result<Catalog> {
    let find_data =
        |py: Python| py.import("arc_train.packages")?.call_method0("arckit_data")?.extract();
    Ok(Catalog::new(Python::attach(find_data)?))
}

/// Starts a sandbox for a command that has no job. Code in it cannot read the `hidden` paths.
pub(crate) fn sandbox(config: Option<&Config>, hidden: &[PathBuf]) -> Result<Sandbox> {
    let settings = config.map(|config| config.sandbox.clone()).unwrap_or_default();
    let settings = settings.or_python(python_executable()?);
    Sandbox::start(&settings, Contents::hiding(hidden.to_vec()))
}

/// The interpreter that runs arc-train.
pub(crate) fn python_executable() -> Result<PathBuf> {
    Ok(Python::attach(|py| py.import("sys")?.getattr("executable")?.extract())?)
}
