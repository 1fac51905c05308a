//! Decides which episode of which task is played next, and counts the votes of those that end.
//!
//! Stored episodes are counted as if they had just been played, so a job that is started again
//! resumes where it was. A task is *settled* once it gets no more episodes: enough programs agree, its
//! episodes are used up, or it cannot be played.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use arc_envs::EnvTask;
use arc_rewards::Attempt;
use arc_rollout::{Ending, Trajectory};
use arc_runfolder::Progress;

use super::plan::{StrategyPlan, View};
use super::question::Question;
use super::records::{Player, Records};
use super::tally::{Tally, Vote};
use crate::journal::Effort;
use crate::rl::Tuning;

/// A task is given up once this many of its episodes have failed.
const MAX_FAILURES: usize = 3;

/// Is called with the tasks whose votes may have changed, and with the tally of each.
pub(crate) type Listener<'a> = &'a (dyn Fn(&[Question], &[Tally]) -> Result<()> + Sync);

/// A task is named by its index in `questions`, and an episode by its number within its task.
pub(super) struct Queue<'a, 'run> {
    plan: &'a StrategyPlan,
    questions: &'a [Question],
    records: &'a mut Records<'run>,
    listener: Listener<'a>,
    progress: &'a Progress,
    /// The votes on each task.
    pub(super) tallies: Vec<Tally>,
    /// The episodes that may start now, the most urgent first.
    waiting: BTreeSet<PlannedEpisode>,
    /// The task and the number of each episode that is under way.
    playing: HashSet<(usize, usize)>,
    settled: HashSet<usize>,
}

/// An episode to play. Episodes start in ascending order of these fields.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PlannedEpisode {
    /// The task's earlier episodes may settle the task, and this episode is then not needed.
    is_spare: bool,
    number: usize,
    prompt_tokens: usize,
    pub(super) task: usize,
}

/// An episode that is under way.
pub(super) struct StartedEpisode {
    pub(super) planned: PlannedEpisode,
    /// The task as the model sees it, which may be an augmented copy.
    pub(super) shown: EnvTask,
    /// The sample number from which the episode's seed is derived.
    pub(super) sample: u64,
}

impl<'a, 'run> Queue<'a, 'run> {
    /// Counts the stored episodes, and calls `listener` with all tasks.
    pub(super) fn new(
        plan: &'a StrategyPlan,
        questions: &'a [Question],
        records: &'a mut Records<'run>,
        listener: Listener<'a>,
        progress: &'a Progress,
    ) -> Result<Self> {
        let empty_tally = |question: &Question| Tally {
            test_inputs: question.problem.puzzle.test_inputs.len(),
            ..Tally::default()
        };
        let mut queue = Self {
            plan,
            questions,
            records,
            listener,
            progress,
            tallies: questions.iter().map(empty_tally).collect(),
            waiting: BTreeSet::new(),
            playing: HashSet::new(),
            settled: HashSet::new(),
        };

        for task in 0..questions.len() {
            queue.refresh(task);
        }
        listener(questions, &queue.tallies)?;
        Ok(queue)
    }

    pub(super) fn settled_count(&self) -> usize {
        self.settled.len()
    }

    pub(super) fn is_settled(&self, task: usize) -> bool {
        self.settled.contains(&task)
    }

    /// The tasks that the search teacher has yet to try.
    pub(super) fn unsearched(&self) -> Vec<usize> {
        if !self.plan.searches {
            return Vec::new();
        }
        let is_unsearched =
            |task: &usize| self.records.episode(&self.questions[*task], Player::Search).is_none();
        (0..self.questions.len()).filter(is_unsearched).collect()
    }

    /// Whether a task waits for test-time training, or for episodes of its tuned adapter.
    pub(super) fn needs_tuning(&self, task: usize) -> bool {
        if self.plan.tuned.is_none() || self.is_settled(task) {
            return false;
        }
        self.tallies[task].tuning.is_none() || self.has_episode_for(Some(task))
    }

    /// Whether an episode waits for the adapter that was `tuned_on` a task, or with `None` for the
    /// checkpoint itself.
    pub(super) fn has_episode_for(&self, tuned_on: Option<usize>) -> bool {
        self.next_for(tuned_on).is_some()
    }

    /// Starts the next episode for the adapter that was `tuned_on` a task, or with `None` for the
    /// checkpoint itself.
    pub(super) fn start(&mut self, tuned_on: Option<usize>) -> Option<StartedEpisode> {
        let planned = self.next_for(tuned_on)?;
        self.waiting.remove(&planned);
        self.playing.insert((planned.task, planned.number));

        let view = self.plan.view(planned.number);
        let (View::Original(sample) | View::Copy(sample)) = view;
        let shown = self.questions[planned.task].shown(view);
        Some(StartedEpisode { planned, shown, sample: sample as u64 })
    }

    /// Stores an episode, and counts its vote. `None` stands for an episode that was lost to a failure
    /// of the infrastructure.
    pub(super) fn finish(
        &mut self,
        started: &StartedEpisode,
        episode: Option<Trajectory>,
    ) -> Result<()> {
        let PlannedEpisode { task, number, .. } = started.planned;
        self.playing.remove(&(task, number));

        if let Some(episode) = episode {
            let player = self.player(task, number);
            self.records.add_episode(&self.questions[task], &started.shown, player, &episode)?;
        } else {
            self.tallies[task].episodes.insert(number, None);
        }
        self.refresh_and_report(task)
    }

    pub(super) fn finish_search(&mut self, task: usize, episode: &Trajectory) -> Result<()> {
        let question = &self.questions[task];
        self.records.add_episode(question, &question.original(), Player::Search, episode)?;
        self.refresh_and_report(task)
    }

    /// `None` stands for test-time training that failed. The failure is not stored, so the next job
    /// tries again.
    pub(super) fn finish_tuning(&mut self, task: usize, tuning: Option<Tuning>) -> Result<()> {
        if let Some(tuning) = &tuning {
            self.records.add_tuning(&self.questions[task], tuning)?;
        }
        self.tallies[task].tuning = Some(tuning.unwrap_or_default());
        self.refresh_and_report(task)
    }

    fn next_for(&self, tuned_on: Option<usize>) -> Option<PlannedEpisode> {
        let needs_adapter_of = |planned: &PlannedEpisode| {
            self.uses_tuned_adapter(planned.task, planned.number).then_some(planned.task)
        };
        self.waiting.iter().find(|planned| needs_adapter_of(planned) == tuned_on).copied()
    }

    fn refresh_and_report(&mut self, task: usize) -> Result<()> {
        self.refresh(task);
        let episodes: usize = self.tallies.iter().map(|tally| tally.episodes.len()).sum();
        self.progress.advance(self.settled_count() as u64, format!("{episodes} episodes"));
        (self.listener)(&self.questions[task..=task], &self.tallies[task..=task])
    }

    /// Counts what is stored of a task, and lists the episodes that the task needs now.
    fn refresh(&mut self, task: usize) {
        self.count_stored(task);
        self.waiting.retain(|planned| planned.task != task);
        let Some(needed) = self.episodes_needed(task) else {
            self.settled.insert(task);
            return;
        };

        let question = &self.questions[task];
        let tally = &self.tallies[task];
        let played = tally.efforts(usize::MAX).count();
        let at_once = if played == 0 {
            // The first episode shows whether the task can be played at all.
            1
        } else if self.plan.is_against_the_clock {
            needed.max(played)
        } else {
            needed
        };

        let uncounted =
            (0..self.playable_limit(task)).filter(|number| !tally.episodes.contains_key(number));
        for (position, number) in uncounted.take(at_once).enumerate() {
            let is_stored = self.records.episode(question, self.player(task, number)).is_some();
            if is_stored || self.playing.contains(&(task, number)) {
                continue;
            }
            self.waiting.insert(PlannedEpisode {
                is_spare: position >= needed,
                number,
                prompt_tokens: question.prompt_tokens,
                task,
            });
        }
    }

    /// Brings a task's tally up to date with the records.
    ///
    /// Unless the plan is against the clock, episodes are counted strictly in the order of their
    /// numbers, and only until the task is settled. The result then does not depend on which episode
    /// ended first, or on what another strategy has stored.
    fn count_stored(&mut self, task: usize) {
        let question = &self.questions[task];
        if self.plan.searches {
            let search = self.records.episode(question, Player::Search);
            let attempt = search.and_then(|played| played.attempt.clone());
            self.tallies[task].search = attempt.filter(|attempt| attempt.train_fit);
        }

        let is_in_order = !self.plan.is_against_the_clock;
        for number in 0..self.plan.most {
            if is_in_order && self.episodes_needed(task).is_none() {
                return;
            }
            if number == self.playable_limit(task) {
                self.tallies[task].tuning = self.records.tuning(question);
                if self.tallies[task].tuning.is_none() {
                    return;
                }
            }

            let is_counted =
                self.tallies[task].episodes.contains_key(&number) || self.count_vote(task, number);
            if is_in_order && !is_counted {
                return;
            }
        }
    }

    /// Adds an episode's vote to its task's tally. Returns false if the episode is not stored.
    fn count_vote(&mut self, task: usize, number: usize) -> bool {
        let question = &self.questions[task];
        let Some(played) = self.records.episode(question, self.player(task, number)) else {
            return false;
        };

        let no_attempt = || Attempt::without_program(&question.problem.puzzle, "it has no attempt");
        let attempt = played.attempt.clone().unwrap_or_else(no_attempt);
        let attempt = question.undo_augmentation(self.plan.view(number), attempt);
        let is_too_long = played.ending == Ending::PromptTooLong;
        let effort = if is_too_long { Effort::default() } else { played.effort };

        let tally = &mut self.tallies[task];
        tally.is_too_long |= is_too_long && number == 0;
        tally.episodes.insert(number, Some(Vote { attempt, effort }));
        true
    }

    /// The fewest further episodes that could settle a task. `None` if the task is settled.
    fn episodes_needed(&self, task: usize) -> Option<usize> {
        let plan = self.plan;
        let tally = &self.tallies[task];

        let mut needed = plan.most - tally.episodes.len();
        // The model plays at least one episode, whatever the search has found.
        if plan.stops_early() && !tally.episodes.is_empty() {
            let missing_votes = plan.agreement.saturating_sub(tally.agreement(plan.most));
            needed = needed.min(missing_votes);
        }

        let is_given_up = tally.is_too_long || tally.failed() >= MAX_FAILURES;
        (needed > 0 && !is_given_up).then_some(needed)
    }

    /// Only episodes below this number can be played now. Any others wait for test-time training.
    fn playable_limit(&self, task: usize) -> usize {
        match &self.plan.tuned {
            Some(tuned_numbers) if self.tallies[task].tuning.is_none() => tuned_numbers.start,
            _ => self.plan.most,
        }
    }

    fn uses_tuned_adapter(&self, task: usize, number: usize) -> bool {
        self.plan.tuned.as_ref().is_some_and(|numbers| numbers.contains(&number))
            && self.tallies[task].is_tuned()
    }

    fn player(&self, task: usize, number: usize) -> Player {
        let view = self.plan.view(number);
        if self.uses_tuned_adapter(task, number) {
            Player::Tuned(view)
        } else {
            Player::Model(view)
        }
    }
}
