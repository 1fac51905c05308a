//! Decides what this process is: the only one, the one that starts torchrun, or one of its ranks.

use arc_runfolder::Progress;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use arc_data::files::bad_input;
use arc_jobs::Job;
use arc_settings::{Config, Purpose};
use arc_trainer::ranks::{Collective, Followers};
use pyo3::prelude::*;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::python::host;
use crate::python::process_group::ProcessGroup;

/// The exit status of ranks that have printed their own errors.
#[derive(Debug, thiserror::Error)]
#[error("the ranks ended with status {0}")]
pub(crate) struct Reported(pub i32);

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Sft,
    Rl,
    Eval,
}

static HAS_LAUNCHED: AtomicBool = AtomicBool::new(false);

/// Whether this process only waits for the ranks that it has started.
pub(crate) fn has_launched() -> bool {
    HAS_LAUNCHED.load(Ordering::Relaxed)
}

/// Whether torchrun started this process as another rank than the first.
pub(crate) fn is_follower() -> bool {
    std::env::var_os("LOCAL_RANK").is_some() && std::env::var("RANK").is_ok_and(|rank| rank != "0")
}

/// Whether this process is a rank that one of our own commands has started.
pub(crate) fn is_own_rank() -> bool {
    std::env::var_os("ARC_TRAIN_STORE").is_some()
}

/// Runs `lead` once, in the leading process of as many as the config or torchrun says.
pub(crate) fn run(
    config: Config,
    work: Work,
    progress: Progress,
    lead: impl FnOnce(&Job) -> Result<()>,
) -> Result<()> {
    let has_servers = matches!(work, Work::Eval) && config.samples_on_servers(Purpose::Eval);
    // Test-time training needs a trainer beside the servers, as RL does.
    let work = if has_servers && config.trains_at_test_time() { Work::Rl } else { work };
    let (key, gpus) = match work {
        Work::Sft => ("devices.sft", config.devices.sft.clone()),
        Work::Rl => ("devices.rl", config.devices.rl.clone()),
        Work::Eval => ("devices.eval", config.devices.eval.clone()),
    };
    let number = |name: &str| std::env::var(name).ok()?.parse::<usize>().ok();
    let place = number("LOCAL_RANK").zip(number("WORLD_SIZE"));
    if matches!(work, Work::Eval) && has_servers && place.is_none() {
        return lead(&host::job_on(config, host::cpu()?, Followers::default(), progress)?);
    }
    let local_rank = place.map_or(0, |(rank, _)| rank);
    let gpu = gpus.get(local_rank).copied().unwrap_or(local_rank);
    let device = host::device(gpu)?;
    if device.gpus > 0 {
        if !gpus.is_empty() && local_rank >= gpus.len() {
            let message = format!("torchrun starts more ranks on a node than `{key}` has GPUs");
            return Err(bad_input(message, format!("start fewer, or use all with --set {key}=[]")));
        }
        device.check(key, if place.is_some() { std::slice::from_ref(&gpu) } else { &gpus })?;
    }

    let ranks = if device.gpus > 0 { gpus.len() } else { config.devices.cpu_ranks };
    // A process that only waits for its ranks leaves the GPUs to them.
    if place.is_some() || ranks <= 1 {
        host::claim(device)?;
    }
    let patience = config.devices.patience_seconds;
    let job = |followers| host::job_on(config, device, followers, progress);
    let Some((_, world_size)) = place else {
        // A mistake that this finds is reported once, and not by every rank.
        let job = job(Followers::default())?;
        return if ranks > 1 { launch(ranks) } else { lead(&job) };
    };
    // torchrun gives each rank a session of its own, so killing it would leave them running.
    set_parent_process_death_signal(Some(Signal::TERM))?;
    match (world_size > 1).then(|| ProcessGroup::join(device.gpu, patience)).transpose()? {
        Some(group) if group.rank() > 0 => arc_jobs::follow(&job(Followers::default())?, &group),
        group => {
            let followers = group.map(|group| Followers::new(Box::new(group))).unwrap_or_default();
            lead(&job(followers)?)
        }
    }
}

/// Runs this command line under torchrun.
fn launch(ranks: usize) -> Result<()> {
    HAS_LAUNCHED.store(true, Ordering::Relaxed);
    let run =
        |py: Python| py.import("arc_train.cluster")?.call_method1("launch", (ranks,))?.extract();
    match Python::attach(run).map_err(|error: PyErr| anyhow!("cannot start torchrun: {error}"))? {
        0 => Ok(()),
        status => Err(Reported(status).into()),
    }
}

/// Runs another of our commands to its end. It gets SIGTERM if this process dies.
pub(crate) fn run_command(arguments: &[&str]) -> Result<()> {
    let python = |py: Python| py.import("sys")?.getattr("executable")?.extract::<PathBuf>();
    let mut command = Command::new(Python::attach(python)?);
    command.args(["-P", "-m", "arc_train"]).args(arguments);
    // SAFETY: it makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
    let status = command.status().context("cannot start arc-train")?;
    match status.code().or(status.signal().map(|signal| 128 + signal)) {
        Some(0) => Ok(()),
        status => Err(Reported(status.unwrap_or(1)).into()),
    }
}
