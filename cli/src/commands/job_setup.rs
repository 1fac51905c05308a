//! Turns a config into a job on the right devices, with its progress shown on stderr.

use anyhow::Result;
use arc_jobs::{Device, Job, WorkKind};
use arc_runfolder::TEACHER;
use arc_settings::{Config, Purpose};
use arc_trainer::ranks::Followers;

use super::config_args::adopt_from_checkpoints;
use crate::progress;
use crate::python::cluster;
use crate::python::{devices, host};

/// A job that runs in this process alone.
pub(super) fn job_on(config: Config, device: Device) -> Result<Job> {
    let progress = progress::on_stderr(&config.run.dir);
    host::job_on(config, device, Followers::default(), progress)
}

/// A job that takes no GPU.
pub(super) fn cpu_job(config: Config) -> Result<Job> {
    job_on(config, devices::cpu()?)
}

/// A job that starts servers on the GPUs, and takes none itself.
pub(super) fn serving_job(config: Config) -> Result<Job> {
    let progress = progress::on_stderr(&config.run.dir);
    cpu_job(cluster::divide_for_servers(config, &progress)?)
}

/// A job in which `checkpoint` plays episodes in this process alone. It takes a GPU only if the
/// built-in sampler runs the model.
pub(super) fn playing_job(config: Config, checkpoint: Option<&str>) -> Result<Job> {
    let config = adopt_from_checkpoints(config, checkpoint)?;
    if checkpoint == Some(TEACHER) {
        return cpu_job(config);
    }
    if config.samples_on_servers(Purpose::Eval) {
        return serving_job(config);
    }
    let device = devices::claim_spare(&config)?;
    job_on(config, device)
}

/// Starts as many ranks as `workload` has GPUs, and runs `lead` on rank 0.
pub(super) fn run_on_ranks(
    config: Config,
    workload: WorkKind,
    lead: impl FnOnce(&Job) -> Result<()>,
) -> Result<()> {
    let progress = progress::on_stderr(&config.run.dir);
    cluster::run(config, workload, progress, lead)
}
