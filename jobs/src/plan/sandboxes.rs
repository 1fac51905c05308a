//! Estimates what RL's sandboxes need of the first node, where all tool calls run.

use serde::Serialize;

use super::rl_setup::{RlSetup, TURN_TOKENS};
use crate::rl::group_queue::StepQuota;

/// The time for which a tool call is taken to keep a core busy.
const CALL_SECONDS: f64 = 1.0;
/// The memory that each further idle session was measured to take, after it had labelled a grid with
/// scipy. Sessions are forked, and share the rest.
const IDLE_SESSION_BYTES: u64 = 24 << 20;

#[derive(Clone, Debug, Serialize)]
pub struct SandboxPlan {
    /// The mean number of episodes at once, each of which has a Python session.
    pub sessions: usize,
    /// The most that the samplers' slots and the staleness allow.
    pub max_sessions: usize,
    /// The cores that keep up with the tool calls.
    pub cores: usize,
    /// The memory of `max_sessions` idle sessions, and of a call on each core that takes all of
    /// `sandbox.memory_mb`.
    pub memory_bytes: u64,
    pub assumes: String,
}

impl RlSetup<'_> {
    pub(super) fn sandboxes(&self) -> SandboxPlan {
        let config = self.config;
        let step = self.step_time();
        let most_in_play =
            StepQuota::of(config, config.rl.steps).most_in_play() * config.rl.group_size;
        let max_sessions = most_in_play.min(self.samplers * self.sampling.capacity.slots);

        // An episode's last turn calls no tool, but its answer is run to be graded.
        let calls = step.episodes * self.episodes.mean_written().div_ceil(TURN_TOKENS) as f64;
        let cores = (calls * CALL_SECONDS / step.sampling_seconds).ceil() as usize;
        let cores = cores.clamp(1, max_sessions);

        let call_bytes = cores as u64 * (config.sandbox.memory_mb << 20);
        SandboxPlan {
            sessions: (step.episodes_at_once.ceil() as usize).min(max_sessions),
            max_sessions,
            cores,
            memory_bytes: max_sessions as u64 * IDLE_SESSION_BYTES + call_bytes,
            assumes: format!("a call of {CALL_SECONDS} s after every {TURN_TOKENS} tokens"),
        }
    }
}
