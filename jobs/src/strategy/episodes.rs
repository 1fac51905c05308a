//! A strategy's queue, in the form that the episode pool pulls from.

use std::sync::Arc;

use anyhow::Result;
use arc_model::catch_failure;
use arc_rollout::retry::with_retries;
use arc_rollout::{
    CancellationToken, EnvBuilder, EpisodeLoop, EpisodeQueue, EpisodeSpec, FailureWeight, Policy,
    Ticket, Trajectory,
};
use parking_lot::Mutex;

use super::queue::{Queue, StartedEpisode};
use crate::environments::Environments;

/// The episodes that a strategy wants of one adapter.
pub(super) struct StrategyEpisodes<'e, 'q, 'run, 'job> {
    pub(super) queue: &'e Mutex<Queue<'q, 'run>>,
    pub(super) environments: &'e Environments<'job>,
    /// The task that the adapter was tuned on. `None` for the checkpoint itself.
    pub(super) tuned_on: Option<usize>,
    pub(super) run_seed: u64,
    /// Episodes are played in fixed waves. A wave is always played to its end, because the moment at
    /// which a task is settled depends on timing.
    pub(super) is_deterministic: bool,
    /// A token for each task, which cancels the task's spare episodes once the task is settled.
    pub(super) stops: Vec<CancellationToken>,
}

struct StrategyTicket<'t, 'e, 'q, 'run, 'job> {
    episodes: &'t StrategyEpisodes<'e, 'q, 'run, 'job>,
    started: StartedEpisode,
    builder: Arc<dyn EnvBuilder + 'e>,
}

impl EpisodeQueue for StrategyEpisodes<'_, '_, '_, '_> {
    fn next(&self) -> Result<Option<Box<dyn Ticket + '_>>> {
        let Some(started) = self.queue.lock().start(self.tuned_on) else { return Ok(None) };
        let builder = self.environments.builder(&started.shown)?;
        Ok(Some(Box::new(StrategyTicket { episodes: self, started, builder })))
    }

    /// A submission's time is short, so the episodes that are under way are cancelled.
    fn abandon(&self) {
        if !self.is_deterministic {
            self.environments.episodes().cancellation.cancel(None);
        }
    }
}

impl StrategyTicket<'_, '_, '_, '_, '_> {
    fn task(&self) -> usize {
        self.started.planned.task
    }

    fn stop(&self) -> &CancellationToken {
        &self.episodes.stops[self.task()]
    }
}

impl Ticket for StrategyTicket<'_, '_, '_, '_, '_> {
    fn spec(&self) -> EpisodeSpec<'_> {
        EpisodeSpec::new(&*self.builder, &[self.episodes.run_seed, self.started.sample])
    }

    fn play(&self, episodes: EpisodeLoop, policy: &dyn Policy, slot: usize) -> Result<Trajectory> {
        if self.episodes.is_deterministic {
            return with_retries(|| episodes.play_unscored(policy, self.spec(), slot));
        }
        let job_cancellation = episodes.cancellation;
        let episodes = EpisodeLoop { cancellation: self.stop(), ..episodes };

        // The episode is scored here, so that a failed reward function is retried too. A panic costs
        // one episode, and not the submission.
        catch_failure(|| {
            with_retries(|| {
                job_cancellation.check()?;
                episodes.play(policy, self.spec())
            })
        })
    }

    /// Only the first failure of a task counts, so that one bad task does not end the job.
    fn failure_weight(&self) -> FailureWeight {
        let queue = self.episodes.queue.lock();
        let is_settled = queue.is_settled(self.task());
        if is_settled && !self.episodes.is_deterministic {
            FailureWeight::Ignored
        } else if is_settled || queue.tallies[self.task()].failed() > 0 {
            FailureWeight::Forgiven
        } else {
            FailureWeight::Counts
        }
    }

    fn finish(self: Box<Self>, episode: Option<Trajectory>) -> Result<()> {
        let mut queue = self.episodes.queue.lock();
        queue.finish(&self.started, episode)?;
        if queue.is_settled(self.task()) {
            self.stop().cancel(None);
        }
        Ok(())
    }
}
