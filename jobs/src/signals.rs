//! SIGINT and SIGTERM end a command at once until it has something to lose. From then on they
//! raise the job's cancellation.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::job::Job;

impl Job {
    pub(crate) fn catch_signals(&self) -> Result<()> {
        // A second Ctrl-C means it. A second SIGTERM does not: Slurm and torchrun each send one.
        let has_come = Arc::new(AtomicBool::new(false));
        flag::register_conditional_default(SIGINT, Arc::clone(&has_come))?;
        flag::register(SIGINT, has_come)?;
        for signal in [SIGINT, SIGTERM] {
            flag::register_usize(signal, self.cancellation.cell(), signal as usize)?;
        }
        Ok(())
    }

    /// A signal to any rank counts as one to the leader.
    pub(crate) fn heed_followers(&self) {
        if let Some(signal) = self.followers.signal() {
            self.cancellation.cancel(Some(signal));
        }
    }
}
