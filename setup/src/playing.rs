//! Plays a job's episodes, and reports those that fail.

use anyhow::Result;
use arc_rollout::{EpisodeLoop, EpisodeSpec, Policy, Trajectory};

use crate::inference::Inference;
use crate::teachers::TeacherClients;
use crate::workers::Workers;

/// Gets each episode with its index, or `None` if it failed through a fault of ours.
pub type Take<'a> = &'a mut (dyn FnMut(usize, Option<Trajectory>) -> Result<()> + Send);

impl Workers<'_> {
    pub fn play(
        &self,
        episodes: EpisodeLoop,
        policy: &dyn Policy,
        specs: &[EpisodeSpec],
        take: Take,
    ) -> Result<()> {
        episodes.play_all(policy, specs, |index, episode| {
            self.forward_signals();
            take(index, self.report_failure(specs[index], episode))
        })
    }

    /// Warns of an episode that failed through a fault of ours.
    pub fn report_failure(
        &self,
        spec: EpisodeSpec,
        played: Result<Trajectory>,
    ) -> Option<Trajectory> {
        self.report_failure_of(spec.task.id(), played)
    }

    pub fn report_failure_of(&self, id: &str, played: Result<Trajectory>) -> Option<Trajectory> {
        let warn = |error| self.progress.warn(format!("an episode of {id} is left out: {error:#}"));
        played.map_err(warn).ok()
    }

    /// [`Workers::play`] with the student. `escalation` gives the answers that the budget has to demand.
    pub fn play_student(
        &self,
        mut episodes: EpisodeLoop,
        (student, escalation): (&mut dyn Inference, Option<&TeacherClients>),
        specs: &[EpisodeSpec],
        take: Take,
    ) -> Result<()> {
        // A wave goes in lockstep, so all its episodes must be able to play at once.
        let wave_size = match student.wave() {
            usize::MAX => usize::MAX,
            size => size.min(episodes.concurrency),
        };
        for (wave, specs) in specs.chunks(wave_size).enumerate() {
            episodes.has_succeeded |= wave > 0;
            let mut take = |index: usize, episode| take(wave * wave_size + index, episode);
            let mut play = |policy: &dyn Policy| self.play(episodes, policy, specs, &mut take);
            student.serve(specs.len(), &mut |policy| match escalation {
                Some(teachers) => teachers.with_policy(Some(policy), &mut play),
                None => play(policy),
            })?;
        }
        Ok(())
    }
}
