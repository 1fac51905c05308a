//! Turns signals into a cancellation, so that a job can save its work before it ends.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use arc_rollout::CancellationToken;
use arc_runfolder::Stage;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

use crate::job::Job;

/// From now on SIGINT, SIGTERM and SIGHUP cancel the job, and do not kill the process.
pub(crate) fn catch_signals(job: &Job) -> Result<()> {
    // A second Ctrl-C kills. A second SIGTERM does not, because Slurm and torchrun each send one.
    let was_interrupted = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, Arc::clone(&was_interrupted))?;
    flag::register(SIGINT, was_interrupted)?;
    flag::register(SIGTERM, job.host.followers.sigterm_flag())?;

    let mut signals = vec![SIGINT, SIGTERM];
    if !is_under_nohup() {
        signals.push(SIGHUP);
    }
    for signal in signals {
        flag::register_usize(signal, job.cancellation.cell(), signal as usize)?;
    }
    Ok(())
}

/// Fails once the job is cancelled, unless the stage has no step left and so can end as usual.
pub(crate) fn stop_if_cancelled(cancellation: &CancellationToken, stage: &Stage) -> Result<()> {
    if !stage.steps_left().is_empty() {
        cancellation.check()?;
    }
    Ok(())
}

fn is_under_nohup() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
