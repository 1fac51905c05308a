//! Runs a job on one rank or several. A process has one of three roles:
//!
//! - It runs the job alone, if the work has at most one device.
//! - It is the launcher, if the work has several. It runs its own command line again under
//!   torchrun, and waits.
//! - It is a rank that torchrun has started. Rank 0 leads the job, and the others follow.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use arc_data::files::bad_input;
use arc_jobs::{Device, Job, WorkKind, divide_node, quickest_trainers};
use arc_runfolder::Progress;
use arc_settings::{Config, Purpose};
use arc_trainer::ranks::{Collective, Followers};
use pyo3::prelude::*;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::devices;
use super::host;
use super::process_group::ProcessGroup;

/// A failure whose cause has been printed already, for example by a child process. Only the exit
/// status is left to pass on.
#[derive(Debug, thiserror::Error)]
#[error("the ranks ended with status {0}")]
pub(crate) struct AlreadyReported(pub i32);

/// The GPUs that the config lists for a workload on each node.
struct GpuList<'a> {
    /// The config key, for messages.
    key: &'static str,
    gpus: &'a [usize],
}

impl<'a> GpuList<'a> {
    fn of(config: &'a Config, workload: WorkKind) -> Self {
        match workload {
            WorkKind::Sft => Self { key: "devices.sft", gpus: &config.devices.sft },
            WorkKind::Rl => Self { key: "devices.rl", gpus: &config.devices.rl },
            WorkKind::Eval | WorkKind::Watch | WorkKind::Serve => {
                Self { key: "devices.eval", gpus: &config.devices.eval }
            }
        }
    }

    /// The device of this process. A rank checks only its own GPU, and any other process checks the
    /// whole list.
    fn checked_device(&self, rank: Option<TorchrunRank>) -> Result<Device> {
        let Self { key, gpus } = *self;
        let local_rank = rank.map_or(0, |rank| rank.local_rank);
        let gpu = gpus.get(local_rank).copied().unwrap_or(local_rank);
        let device = devices::gpu_or_cpu(gpu)?;
        if device.gpus == 0 {
            return Ok(device);
        }

        if !gpus.is_empty() && local_rank >= gpus.len() {
            let message = format!("torchrun starts more ranks on a node than `{key}` has GPUs");
            return Err(bad_input(message, format!("start fewer, or use all with --set {key}=[]")));
        }
        if rank.is_some() {
            device.check(key, &[gpu])?;
        } else {
            device.check(key, gpus)?;
        }
        Ok(device)
    }
}

/// What torchrun tells a rank through environment variables.
#[derive(Clone, Copy)]
struct TorchrunRank {
    local_rank: usize,
    world_size: usize,
}

impl TorchrunRank {
    /// Returns `None` if torchrun did not start this process.
    fn from_env() -> Option<Self> {
        let number = |name: &str| std::env::var(name).ok()?.parse::<usize>().ok();
        Some(Self { local_rank: number("LOCAL_RANK")?, world_size: number("WORLD_SIZE")? })
    }
}

/// Builds the job of one process.
type MakeJob = fn(Config, Device, Followers, Progress) -> Result<Job>;

static IS_LAUNCHER: AtomicBool = AtomicBool::new(false);

/// Whether this process has started torchrun, and so only waits for the ranks.
pub(crate) fn is_launcher() -> bool {
    IS_LAUNCHER.load(Ordering::Relaxed)
}

/// Whether this process is one of torchrun's ranks, other than rank 0.
pub(crate) fn is_follower() -> bool {
    std::env::var_os("LOCAL_RANK").is_some() && std::env::var("RANK").is_ok_and(|rank| rank != "0")
}

/// Whether this process is a rank under our own launcher, and not under the user's torchrun.
pub(crate) fn has_launcher() -> bool {
    std::env::var_os("ARC_TRAIN_STORE").is_some()
}

/// Runs `lead` exactly once: in this process if it is alone, and otherwise on rank 0.
pub(crate) fn run(
    config: Config,
    mut workload: WorkKind,
    progress: Progress,
    lead: impl FnOnce(&Job) -> Result<()>,
) -> Result<()> {
    let rank = TorchrunRank::from_env();
    let make_job: MakeJob = if workload == WorkKind::Rl { rl_job } else { host::job_on };

    let evaluates = matches!(workload, WorkKind::Eval | WorkKind::Watch);
    if evaluates && config.samples_on_servers(Purpose::Eval) {
        if config.trains_at_test_time() {
            // Test-time training needs a trainer beside the servers, as RL does.
            workload = WorkKind::Rl;
        } else if rank.is_none() {
            // The servers run the model, so this process needs no GPU.
            let config = divide(config, WorkKind::Serve, None, make_job, &progress)?;
            let job = make_job(config, devices::cpu()?, Followers::default(), progress)?;
            return lead(&job);
        }
    }

    let config = divide(config, workload, rank, make_job, &progress)?;
    let listed = GpuList::of(&config, workload);
    let device = listed.checked_device(rank)?;
    if let Some(rank) = rank {
        return run_as_rank(config, device, rank.world_size, make_job, progress, lead);
    }

    let rank_count = if device.gpus > 0 { listed.gpus.len() } else { config.devices.cpu_ranks };
    let runs_alone = rank_count <= 1;
    let lacks_list = listed.gpus.is_empty() && workload != WorkKind::Watch;
    if device.gpus > 1 && lacks_list {
        progress
            .note(format!("`{}` lists no GPUs, so 1 of the {} is used", listed.key, device.gpus));
    }
    // The launcher leaves all GPU memory to its ranks.
    if runs_alone {
        devices::claim(device)?;
    }

    // The launcher builds the job too, so that a mistake is reported once and not by every rank.
    let job = make_job(config, device, Followers::default(), progress)?;
    if runs_alone { lead(&job) } else { launch(rank_count) }
}

fn rl_job(config: Config, device: Device, followers: Followers, progress: Progress) -> Result<Job> {
    host::job_on(config, device, followers, progress)?.with_teacher()
}

/// [`divide`] for a command that starts servers and nothing else.
pub(crate) fn divide_for_servers(config: Config, progress: &Progress) -> Result<Config> {
    divide(config, WorkKind::Serve, None, host::job_on, progress)
}

/// Fills in the lists of GPUs that the work needs and the config leaves out. Under the user's own
/// torchrun they stay empty, and each rank takes the GPU of its local rank.
fn divide(
    config: Config,
    workload: WorkKind,
    rank: Option<TorchrunRank>,
    make_job: MakeJob,
    progress: &Progress,
) -> Result<Config> {
    if rank.is_some() && !has_launcher() {
        return Ok(config);
    }
    let choose_trainers = |config: &Config, gpus| {
        // Our launcher has made the choice for its ranks.
        if let Some(rank) = rank {
            return Ok(rank.world_size);
        }
        let device = devices::gpu_or_cpu(0)?;
        let job = make_job(config.clone(), device, Followers::default(), Progress::new(drop))?;
        Ok(quickest_trainers(&job, gpus))
    };

    let division = divide_node(config, &[workload], devices::cpu()?.gpus, choose_trainers)?;
    if rank.is_none() {
        division.notes.into_iter().for_each(|note| progress.note(note));
    }
    Ok(division.config)
}

fn run_as_rank(
    config: Config,
    device: Device,
    world_size: usize,
    make_job: MakeJob,
    progress: Progress,
    lead: impl FnOnce(&Job) -> Result<()>,
) -> Result<()> {
    devices::claim(device)?;
    // torchrun gives each rank its own Unix session, so killing torchrun would leave them running.
    set_parent_process_death_signal(Some(Signal::TERM))?;

    let mut followers = Followers::default();
    if world_size > 1 {
        let group = ProcessGroup::join(device.gpu, config.devices.patience_seconds)?;
        if group.rank() > 0 {
            let job = make_job(config, device, Followers::default(), progress)?;
            return arc_jobs::follow(&job, &group);
        }
        followers = Followers::new(Box::new(group));
    }

    lead(&make_job(config, device, followers, progress)?)
}

/// Runs this process's command line under torchrun, and waits for the ranks to end.
fn launch(rank_count: usize) -> Result<()> {
    IS_LAUNCHER.store(true, Ordering::Relaxed);

    let launched: PyResult<i32> = Python::attach(|py| {
        py.import("arc_train.cluster")?.call_method1("launch", (rank_count,))?.extract()
    });
    let status = launched.map_err(|error| anyhow!("cannot start torchrun: {error}"))?;
    if status == 0 { Ok(()) } else { Err(AlreadyReported(status).into()) }
}

/// Runs another arc-train command as a child process, which gets SIGTERM if this process dies.
pub(crate) fn run_command(arguments: &[&str]) -> Result<()> {
    let mut command = Command::new(host::python_executable()?);
    command.args(["-P", "-m", "arc_train"]).args(arguments);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };

    let exit = command.status().context("cannot start arc-train")?;
    let signal_status = exit.signal().map(|signal| 128 + signal);
    let status = exit.code().or(signal_status).unwrap_or(1);
    if status == 0 { Ok(()) } else { Err(AlreadyReported(status).into()) }
}
