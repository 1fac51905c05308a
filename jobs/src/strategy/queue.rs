//! Which episode is played next. Stored episodes are counted as if they had just been played, so a
//! job that is started again goes on where it was.

use arc_runfolder::Progress;
use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use arc_envs::EnvTask;
use arc_rewards::Attempt;
use arc_rollout::{Ending, Trajectory};

use super::plan::{StrategyPlan, View};
use super::question::Question;
use super::records::{Player, Records};
use super::tally::Tally;
use crate::journal::Effort;
use crate::rl::Tuning;

/// A task is given up once so many of its episodes have failed.
const MOST_FAILURES: usize = 3;

/// Gets the tasks whose votes may have changed.
pub(crate) type Listener<'a> = &'a (dyn Fn(&[Question], &[Tally]) -> Result<()> + Sync);

pub(super) struct Queue<'a, 'run> {
    plan: &'a StrategyPlan,
    questions: &'a [Question],
    records: &'a mut Records<'run>,
    listener: Listener<'a>,
    progress: &'a Progress,
    pub(super) tallies: Vec<Tally>,
    waiting: BTreeSet<PlannedEpisode>,
    playing: HashSet<(usize, usize)>,
    /// The tasks that get no more episodes.
    settled: HashSet<usize>,
}

/// An episode to play. The order of the fields is that of priority.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PlannedEpisode {
    /// Those before it may decide its task.
    is_spare: bool,
    number: usize,
    prompt_tokens: usize,
    pub(super) task: usize,
}

impl<'a, 'run> Queue<'a, 'run> {
    pub(super) fn new(
        plan: &'a StrategyPlan,
        questions: &'a [Question],
        records: &'a mut Records<'run>,
        listener: Listener<'a>,
        progress: &'a Progress,
    ) -> Result<Self> {
        let tally = |question: &Question| Tally {
            test_inputs: question.problem.puzzle.test_inputs.len(),
            ..Tally::default()
        };
        let (tallies, (waiting, playing, settled)) =
            (questions.iter().map(tally).collect(), Default::default());
        let mut queue = Self {
            plan,
            questions,
            records,
            listener,
            progress,
            tallies,
            waiting,
            playing,
            settled,
        };
        (0..questions.len()).for_each(|task| queue.refresh(task));
        listener(questions, &queue.tallies)?;
        Ok(queue)
    }

    pub(super) fn settled(&self) -> usize {
        self.settled.len()
    }

    pub(super) fn is_settled(&self, task: usize) -> bool {
        self.settled.contains(&task)
    }

    pub(super) fn unsearched(&self) -> Vec<usize> {
        let lacks =
            |task: &usize| self.records.episode(&self.questions[*task], Player::Search).is_none();
        (0..self.questions.len()).filter(|_| self.plan.searches).filter(lacks).collect()
    }

    /// Whether a task waits for test-time training, or for episodes of the adapter that it gives.
    pub(super) fn needs_tuning(&self, task: usize) -> bool {
        let is_due = self.tallies[task].tuning.is_none() || self.peek(Some(task)).is_some();
        self.plan.tuned.is_some() && !self.is_settled(task) && is_due
    }

    /// The next episode for the adapter that was tuned on that task, or for the checkpoint itself.
    pub(super) fn peek(&self, tuned_on: Option<usize>) -> Option<PlannedEpisode> {
        let needs = |planned: &PlannedEpisode| {
            self.is_tuned(planned.task, planned.number).then_some(planned.task)
        };
        self.waiting.iter().find(|planned| needs(planned) == tuned_on).copied()
    }

    /// The same, which is then under way. With it come the task as it is shown, and its seed.
    pub(super) fn start(
        &mut self,
        tuned_on: Option<usize>,
    ) -> Option<(PlannedEpisode, EnvTask, u64)> {
        let planned = self.waiting.take(&self.peek(tuned_on)?)?;
        self.playing.insert((planned.task, planned.number));
        let view @ (View::Original(sample) | View::Copy(sample)) = self.plan.view(planned.number);
        Some((planned, self.questions[planned.task].shown(view), sample as u64))
    }

    /// `None` is an episode that failed through a fault of ours.
    pub(super) fn finish(
        &mut self,
        planned: PlannedEpisode,
        shown: &EnvTask,
        episode: Option<Trajectory>,
    ) -> Result<()> {
        let PlannedEpisode { task, number, .. } = planned;
        self.playing.remove(&(task, number));
        match episode {
            Some(episode) => {
                self.records.add_episode(
                    (&self.questions[task], shown),
                    self.player(task, number),
                    &episode,
                )?;
            }
            None => drop(self.tallies[task].episodes.insert(number, None)),
        }
        self.announce(task)
    }

    pub(super) fn finish_search(&mut self, task: usize, episode: &Trajectory) -> Result<()> {
        let question = &self.questions[task];
        self.records.add_episode(
            (question, &question.shown(View::Original(0))),
            Player::Search,
            episode,
        )?;
        self.announce(task)
    }

    /// `None` is a training that failed. It is not stored, so the next job tries it again.
    pub(super) fn finish_tuning(&mut self, task: usize, tuning: Option<Tuning>) -> Result<()> {
        tuning
            .iter()
            .try_for_each(|tuning| self.records.add_tuning(&self.questions[task], tuning))?;
        self.tallies[task].tuning = Some(tuning.unwrap_or_default());
        self.announce(task)
    }

    fn announce(&mut self, task: usize) -> Result<()> {
        self.refresh(task);
        let episodes: usize = self.tallies.iter().map(|tally| tally.episodes.len()).sum();
        self.progress.advance(self.settled() as u64, format!("{episodes} episodes"));
        (self.listener)(&self.questions[task..=task], &self.tallies[task..=task])
    }

    /// Counts what is stored of a task, and lists the episodes that it needs now.
    fn refresh(&mut self, task: usize) {
        self.recall(task);
        self.waiting.retain(|planned| planned.task != task);
        let Some(needed) = self.needed(task) else {
            self.settled.insert(task);
            return;
        };
        let (question, tally) = (&self.questions[task], &self.tallies[task]);
        let width = match tally.efforts(usize::MAX).count() {
            // The first shows whether the task can be played at all.
            0 => 1,
            played if self.plan.is_against_the_clock => needed.max(played),
            _ => needed,
        };
        let missing = (0..self.reach(task)).filter(|number| !tally.episodes.contains_key(number));
        for (place, number) in missing.take(width).enumerate() {
            let is_stored = self.records.episode(question, self.player(task, number)).is_some();
            if !is_stored && !self.playing.contains(&(task, number)) {
                let prompt_tokens = question.prompt_tokens;
                self.waiting.insert(PlannedEpisode {
                    is_spare: place >= needed,
                    number,
                    prompt_tokens,
                    task,
                });
            }
        }
    }

    fn recall(&mut self, task: usize) {
        let question = &self.questions[task];
        let searched =
            self.records.episode(question, Player::Search).filter(|_| self.plan.searches);
        self.tallies[task].search =
            searched.and_then(|played| played.attempt.clone()).filter(|own| own.train_fit);
        let is_in_order = !self.plan.is_against_the_clock;
        for number in 0..self.plan.most {
            if is_in_order && self.needed(task).is_none() {
                return;
            }
            if number == self.reach(task) {
                self.tallies[task].tuning = self.records.tuning(question);
                if self.tallies[task].tuning.is_none() {
                    return;
                }
            }
            if !self.tallies[task].episodes.contains_key(&number)
                && !self.count(task, number)
                && is_in_order
            {
                return;
            }
        }
    }

    /// Adds the vote of an episode, if it is stored.
    fn count(&mut self, task: usize, number: usize) -> bool {
        let question = &self.questions[task];
        let Some(played) = self.records.episode(question, self.player(task, number)) else {
            return false;
        };
        let none = || Attempt::without_program(&question.problem.puzzle, "it has no attempt");
        let attempt =
            question.turn_back(self.plan.view(number), played.attempt.clone().unwrap_or_else(none));
        let is_too_long = played.ending == Ending::PromptTooLong;
        let effort = if is_too_long { Effort::default() } else { played.effort };
        self.tallies[task].is_too_long |= is_too_long && number == 0;
        self.tallies[task].episodes.insert(number, Some((attempt, effort)));
        true
    }

    /// The fewest episodes that could settle a task. `None` if it is settled.
    fn needed(&self, task: usize) -> Option<usize> {
        let (plan, tally) = (self.plan, &self.tallies[task]);
        let mut needed = plan.most - tally.episodes.len();
        // Whatever the search has found, the model has a turn.
        if plan.stops_early() && !tally.episodes.is_empty() {
            needed = needed.min(plan.agreement.saturating_sub(tally.agreement(plan.most)));
        }
        (needed > 0 && !tally.is_too_long && tally.failed() < MOST_FAILURES).then_some(needed)
    }

    /// Episodes from this number on wait for test-time training.
    fn reach(&self, task: usize) -> usize {
        let tuned = self.plan.tuned.as_ref().filter(|_| self.tallies[task].tuning.is_none());
        tuned.map_or(self.plan.most, |numbers| numbers.start)
    }

    fn is_tuned(&self, task: usize, number: usize) -> bool {
        self.plan.tuned.as_ref().is_some_and(|numbers| numbers.contains(&number))
            && self.tallies[task].is_tuned()
    }

    fn player(&self, task: usize, number: usize) -> Player {
        let player = if self.is_tuned(task, number) { Player::Tuned } else { Player::Model };
        player(self.plan.view(number))
    }
}
