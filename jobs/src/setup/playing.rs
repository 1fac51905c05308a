//! Plays a job's episodes, and reports those that fail.

use anyhow::Result;
use arc_rollout::{EpisodeLoop, EpisodeSpec, Gathering, Policy, Trajectory};

use crate::setup::inference::Inference;
use crate::setup::teachers::TeacherClients;
use crate::setup::workers::Workers;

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
        episodes.play_all(policy, specs, |index, played| self.hand_on(specs, index, played, take))
    }

    fn hand_on(
        &self,
        specs: &[EpisodeSpec],
        index: usize,
        played: Result<Trajectory>,
        take: Take,
    ) -> Result<()> {
        take(index, self.report_failure(specs[index], played))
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
        let batch = Gathering::new(specs);
        for first in (0..specs.len()).step_by(wave_size) {
            episodes.has_succeeded |= first > 0;
            let wave = first..specs.len().min(first.saturating_add(wave_size));
            let mut play = |policy: &dyn Policy| {
                let take = |index, played| self.hand_on(specs, index, played, take);
                episodes.play_part(policy, &batch, wave.clone(), take)
            };
            student.serve(wave.len(), &mut |policy| match escalation {
                Some(teachers) => teachers.with_policy(Some(policy), &mut play),
                None => play(policy),
            })?;
        }
        Ok(())
    }
}
