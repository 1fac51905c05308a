//! Which episodes a step plays, whoever samples them.

use anyhow::Result;
use arc_files::bad_input;
use arc_puzzles::{Task, Variation};
use arc_rollout::{Environment, Game};

use super::curriculum::Curriculum;
use super::groups::Groups;
use super::judge::Judge;
use crate::host::Shaper;
use crate::job::Job;
use crate::sampling::Take;

#[derive(Clone, Copy)]
pub(super) struct Arena<'a> {
    pub(super) job: &'a Job,
    pub(super) environment: Environment<'a>,
    pub(super) tasks: &'a [Task],
    pub(super) shaper: Option<&'a Shaper>,
}

impl Arena<'_> {
    /// Has `play` play groups until enough are mixed, or the refills are used up.
    pub(super) fn sample(
        &self,
        step: u64,
        curriculum: &Curriculum,
        play: impl Fn(&[Game], Take) -> Result<()>,
    ) -> Result<Groups> {
        let (seed, settings) = (self.job.config.run.seed, &self.job.config.rl);
        let order = curriculum.order(self.tasks, settings.prefer_mixed, [seed, step]);
        let mut draws = (0..).zip(order.into_iter().cycle());
        let (mut groups, judge) = (Groups::default(), Judge { settings, shaper: self.shaper });
        for _ in 0..=settings.refills {
            let missing = settings.groups - groups.mixed_count();
            if missing == 0 {
                break;
            }
            let vary = |(draw, task): (u64, &Task)| (draw, self.varied(task, [seed, step, draw]));
            let drawn: Vec<(u64, Task)> = draws.by_ref().take(missing).map(vary).collect();
            let mut games = Vec::new();
            for (draw, task) in &drawn {
                let game = |i| Game::new(&task.id, &task.puzzle, &[seed, step, *draw, i]);
                games.extend((0..settings.group_size as u64).map(game));
            }
            let mut episodes = vec![None; games.len()];
            play(&games, &mut |index, episode| {
                episodes[index] = episode;
                Ok(())
            })?;
            for ((draw, task), group) in drawn.iter().zip(episodes.chunks_mut(settings.group_size))
            {
                groups.push(judge, task, group, seed_of(task, [seed, step, *draw]))?;
            }
        }
        Ok(groups)
    }

    /// The task as one group sees it. It keeps its id, by which the curriculum knows it.
    fn varied(&self, task: &Task, numbers: [u64; 3]) -> Task {
        if !self.job.config.rl.augment {
            return task.clone();
        }
        let seed = seed_of(task, numbers);
        let copy = Variation::default().copy(&task.into(), (seed % 8) as usize, seed);
        Task { id: task.id.clone(), puzzle: copy.puzzle, answers: copy.answers.unwrap_or_default() }
    }
}

fn seed_of(task: &Task, numbers: [u64; 3]) -> u64 {
    Game::new(&task.id, &task.puzzle, &numbers).seed
}

impl Job {
    pub(super) fn playable_tasks(&self) -> Result<Vec<Task>> {
        let all = self.training_tasks("rl.tasks", &self.config.rl.tasks)?;
        let (count, lengths) =
            (all.len(), self.prompt_lengths(all.iter().map(|task| &task.puzzle).collect())?);
        let playable =
            all.into_iter().zip(lengths).filter(|(_, length)| self.budget.admits(*length));
        let mut tasks: Vec<Task> = playable.map(|(task, _)| task).collect();
        if tasks.is_empty() {
            let message =
                format!("none of the {count} tasks has a prompt that leaves room for an answer");
            return Err(bad_input(message, "raise `episode.max_tokens`"));
        }
        if tasks.len() < count {
            let skipped = count - tasks.len();
            self.progress.warn(format!(
                "{skipped} of {count} tasks are skipped: their prompts are too long"
            ));
        }
        // As the fingerprint ignores the order of the tasks, so must the draws.
        tasks.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(tasks)
    }
}
