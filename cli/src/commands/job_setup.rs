//! Turns a config into a job on the right devices, with its progress shown on stderr.

use anyhow::Result;
use arc_jobs::{Device, Job};
use arc_runfolder::TEACHER;
use arc_settings::{Config, Purpose};
use arc_trainer::ranks::Followers;

use super::config_args::adopt_from_checkpoints;
use crate::progress;
use crate::python::cluster::{self, WorkKind};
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

/// A job in which `checkpoint` plays episodes in this process alone. It takes a GPU only if the
/// built-in sampler runs the model.
pub(super) fn playing_job(config: Config, checkpoint: Option<&str>) -> Result<Job> {
    let config = adopt_from_checkpoints(config, checkpoint)?;
    let is_remote = checkpoint == Some(TEACHER) || config.samples_on_servers(Purpose::Eval);
    let device = if is_remote { devices::cpu()? } else { devices::claim_spare(&config)? };
    job_on(config, device)
}

/// Starts as many ranks as the config lists for `workload`, and runs `lead` on rank 0.
pub(super) fn run_on_ranks(
    config: Config,
    workload: WorkKind,
    lead: impl FnOnce(&Job) -> Result<()>,
) -> Result<()> {
    let progress = progress::on_stderr(&config.run.dir);
    cluster::run(config, workload, progress, lead)
}
