//! Plays the episodes that a checkpoint's journal lacks. Every checkpoint gets the same seeds.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Result, ensure};
use arc_puzzles::Problem;
use arc_rollout::{Budget, Environment, Episode, Game};

use super::journal::Journal;
use super::sets::Set;
use super::{Evaluator, TEACHER};
use crate::sampling::Student;

struct Missing<'a> {
    set: &'a Set,
    task: &'a Problem,
    key: &'a str,
    sample: usize,
}

impl Evaluator<'_> {
    /// `folder` is the checkpoint's among the results.
    pub(super) fn play_missing(
        &mut self,
        name: &str,
        adapter: Option<&Path>,
        folder: &Path,
        journal: &mut Journal,
    ) -> Result<()> {
        let (job, samples) = (self.job, self.job.config.eval.samples);
        let mut by_cap: BTreeMap<Option<usize>, Vec<Missing>> = BTreeMap::new();
        let mut seen = HashSet::new();
        for set in &self.sets {
            for (task, key) in set.tasks.iter().zip(&set.keys).filter(|(_, key)| seen.insert(*key))
            {
                for sample in (0..samples).filter(|&sample| journal.get(key, sample).is_none()) {
                    by_cap.entry(set.max_calls).or_default().push(Missing {
                        set,
                        task,
                        key,
                        sample,
                    });
                }
            }
        }
        if by_cap.is_empty() {
            return Ok(());
        }
        let sandbox = match &mut self.sandbox {
            Some(sandbox) => sandbox,
            none => none.insert(job.start_sandbox()?),
        };
        if self.decoder.is_none() && name != TEACHER {
            job.episodes_at_once()?;
            self.decoder = Some(job.load_decoder()?);
        }
        let decoder = self.decoder.as_ref().filter(|_| name != TEACHER);
        let loaded = adapter
            .zip(decoder)
            .map(|(folder, decoder)| job.load_adapter(folder, decoder))
            .transpose()?;
        let is_same = job.player_of(name, adapter)? == journal.player;
        ensure!(is_same, "{name} changed while it was being read\nhint: run the command again");
        let faculty = job.faculty(name == TEACHER, folder, &|_| true)?;
        faculty.examine()?;

        let total = (seen.len() * samples) as u64;
        let mut done = total - by_cap.values().map(Vec::len).sum::<usize>() as u64;
        if done > 0 {
            job.progress.note(format!("eval {name}: resuming after {done} episodes"));
        }
        job.progress.begin(format!("eval {name}"), done, total);
        let played = by_cap.iter().try_for_each(|(&max_calls, missing)| {
            let games = missing.iter().map(|&Missing { task, sample, .. }| {
                Game::new(&task.id, &task.puzzle, &[job.config.run.seed, sample as u64])
            });
            let games: Vec<Game> = games.collect();
            let environment = Environment {
                budget: Budget { max_calls, ..job.budget },
                ..job.environment(sandbox)
            };
            let mut take = |index: usize, episode: Option<Episode>| {
                let Missing { set, task, key, sample } = missing[index];
                done += 1;
                job.progress.advance(done, String::new());
                episode
                    .map_or(Ok(()), |episode| journal.add(&set.label, task, key, sample, episode))
            };
            let Some(decoder) = decoder else {
                return faculty.with_policy(None, |teacher| {
                    job.play_with(environment, teacher, &games, &mut take)
                });
            };
            let (workers, temperature) = (job.workers(decoder), job.config.eval.temperature);
            let student =
                Student { workers, adapter: loaded.as_ref(), temperature, faculty: Some(&faculty) };
            job.play(environment, student, &games, &mut take)
        });
        job.progress.end();
        faculty.report();
        played
    }
}
