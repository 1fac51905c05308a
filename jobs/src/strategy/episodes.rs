//! A strategy's queue, in the form that the episode pool pulls from.

use std::sync::Arc;

use anyhow::Result;
use arc_envs::EnvTask;
use arc_model::catch_failure;
use arc_rollout::retry::with_retries;
use arc_rollout::{
    CancellationToken, EnvBuilder, EpisodeLoop, EpisodeQueue, EpisodeSpec, FailureWeight, Policy,
    Ticket, Trajectory,
};
use parking_lot::Mutex;

use super::queue::{PlannedEpisode, Queue};
use crate::environments::Environments;

/// The episodes that a strategy wants of one adapter.
pub(super) struct StrategyEpisodes<'e, 'q, 'run, 'job> {
    pub(super) queue: &'e Mutex<Queue<'q, 'run>>,
    pub(super) environments: &'e Environments<'job>,
    /// The task that the adapter was tuned on. `None` for the checkpoint itself.
    pub(super) tuned_on: Option<usize>,
    pub(super) run_seed: u64,
    /// One for each task, which ends its spare episodes once it has been decided. It is empty if
    /// sampling is deterministic, because when a task is decided depends on timing.
    pub(super) stops: Vec<CancellationToken>,
}

struct StrategyTicket<'t, 'e, 'q, 'run, 'job> {
    episodes: &'t StrategyEpisodes<'e, 'q, 'run, 'job>,
    planned: PlannedEpisode,
    /// The task as the model sees it, which may be an augmented copy.
    shown: EnvTask,
    builder: Arc<dyn EnvBuilder + 'e>,
    sample: u64,
}

impl EpisodeQueue for StrategyEpisodes<'_, '_, '_, '_> {
    fn next(&self) -> Result<Option<Box<dyn Ticket + '_>>> {
        let Some((planned, shown, sample)) = self.queue.lock().start(self.tuned_on) else {
            return Ok(None);
        };
        let builder = self.environments.builder(&shown)?;
        Ok(Some(Box::new(StrategyTicket { episodes: self, planned, shown, builder, sample })))
    }

    /// A submission's time is short, so what is under way is not waited for.
    fn abandon(&self) {
        self.environments.episodes().cancellation.cancel(None);
    }
}

impl StrategyTicket<'_, '_, '_, '_, '_> {
    fn stop(&self) -> Option<&CancellationToken> {
        self.episodes.stops.get(self.planned.task)
    }
}

impl Ticket for StrategyTicket<'_, '_, '_, '_, '_> {
    fn spec(&self) -> EpisodeSpec<'_> {
        EpisodeSpec::new(&*self.builder, &[self.episodes.run_seed, self.sample])
    }

    /// A panic costs one episode, and not the submission.
    fn play(&self, episodes: EpisodeLoop, policy: &dyn Policy, slot: usize) -> Result<Trajectory> {
        let job_cancellation = episodes.cancellation;
        let episodes =
            EpisodeLoop { cancellation: self.stop().unwrap_or(job_cancellation), ..episodes };
        catch_failure(|| {
            with_retries(|| {
                job_cancellation.check()?;
                episodes.play_unscored(policy, self.spec(), slot)
            })
        })
    }

    /// Only the first failure of a task counts, so that one bad task does not end the job.
    fn failure_weight(&self) -> FailureWeight {
        let queue = self.episodes.queue.lock();
        if queue.is_settled(self.planned.task) {
            FailureWeight::Ignored
        } else if queue.tallies[self.planned.task].failed() > 0 {
            FailureWeight::Forgiven
        } else {
            FailureWeight::Counts
        }
    }

    fn finish(self: Box<Self>, episode: Option<Trajectory>) -> Result<()> {
        let mut queue = self.episodes.queue.lock();
        queue.finish(self.planned, &self.shown, episode)?;
        if queue.is_settled(self.planned.task)
            && let Some(stop) = self.stop()
        {
            stop.cancel(None);
        }
        Ok(())
    }
}
