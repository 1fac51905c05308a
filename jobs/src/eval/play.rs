//! Plays the episodes that a checkpoint's journal lacks. Every checkpoint gets the same seeds.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arc_data::files::write_json;
use arc_rollout::{EnvBuilder, EpisodeList, EpisodeLoop, EpisodePool, EpisodeSpec, FailureShare};
use arc_runfolder::TEACHER;

use super::sets::{EvalSet, Rules};
use crate::environments::Environments;
use crate::eval_sampler::EvalSampler;
use crate::journal::{Entry, Journal};

/// The episodes of an evaluation that its journal lacks.
struct MissingEpisodes<'a> {
    by_rules: BTreeMap<Rules, Vec<Entry<'a>>>,
    /// The number of the evaluation's episodes that the journal has.
    stored: u64,
    /// The number of all the evaluation's episodes.
    total: u64,
}

/// Missing episodes that have the same rules, and so can be played by one pool.
struct Batch<'a> {
    rules: Rules,
    entries: &'a [Entry<'a>],
    /// The environment of each entry.
    builders: Vec<Arc<dyn EnvBuilder + 'a>>,
}

impl EvalSampler<'_> {
    /// Plays with the checkpoint `name` until `journal` has `samples` episodes of each task. An
    /// episode that fails stays missing. No model is loaded if nothing is missing.
    pub(super) fn play_missing(
        &mut self,
        name: &str,
        adapter: Option<&Path>,
        sets: &[EvalSet],
        samples: usize,
        journal: &mut Journal,
    ) -> Result<()> {
        let missing = MissingEpisodes::find(sets, samples, journal);
        if missing.by_rules.is_empty() {
            return Ok(());
        }

        self.environments.start(missing.by_rules.values().flatten().map(|entry| entry.task))?;
        let clients = self.prepare(name, adapter, &journal.policy, &journal.folder)?;
        let Self { settings, run, ref environments, .. } = *self;
        let mut student = self.student.as_deref_mut().filter(|_| name != TEACHER);

        let mut batches = Vec::new();
        for (&rules, entries) in &missing.by_rules {
            let builders = environments.builders(entries.iter().map(|entry| entry.task))?;
            batches.push(Batch { rules, entries, builders });
        }

        let progress = run.progress;
        let mut done = missing.stored;
        let is_resumed = done > 0;
        if is_resumed {
            progress.note(format!("eval {name}: resuming after {done} episodes"));
        }
        progress.begin(format!("eval {name}"), done, missing.total);

        let play_batch = |batch: &Batch| {
            let specs = batch.specs(run.seed());
            let list = EpisodeList::new(&specs, |index, episode| {
                done += 1;
                progress.advance(done, String::new());
                let Some(episode) = episode else { return Ok(()) };
                journal.add(&batch.entries[index], &episode, settings.logprobs)
            });
            let failures = if is_resumed {
                FailureShare::after_successes(specs.len())
            } else {
                FailureShare::new(specs.len())
            };
            let episodes = episode_loop(environments, batch.rules);
            let pool = EpisodePool::new(&list, episodes, failures, progress.warner());
            clients.play(pool, student.as_deref_mut())
        };
        let played = batches.iter().try_for_each(play_batch);

        // The teachers' cost is reported after a failure too.
        progress.end();
        clients.report();
        played?;

        if let Some(stats) = student.and_then(|student| student.stats()) {
            write_json(&journal.folder.join("sampler.json"), &stats)?;
        }
        Ok(())
    }
}

impl<'a> MissingEpisodes<'a> {
    fn find(sets: &'a [EvalSet], samples: usize, journal: &Journal) -> Self {
        let mut by_rules: BTreeMap<Rules, Vec<Entry>> = BTreeMap::new();
        let mut seen_keys = HashSet::new();
        let mut stored = 0;
        for set in sets {
            for (task, key) in set.tasks.iter().zip(&set.keys) {
                // Sets that have a task in common under the same rules share its episodes.
                if !seen_keys.insert(key) {
                    continue;
                }
                for sample in 0..samples {
                    if journal.episodes.get(key, sample).is_some() {
                        stored += 1;
                    } else {
                        let entry = Entry { set: &set.label, task, key, sample };
                        by_rules.entry(set.rules).or_default().push(entry);
                    }
                }
            }
        }
        Self { by_rules, stored, total: (seen_keys.len() * samples) as u64 }
    }
}

impl Batch<'_> {
    fn specs(&self, run_seed: u64) -> Vec<EpisodeSpec<'_>> {
        let mut specs = Vec::new();
        for (entry, builder) in self.entries.iter().zip(&self.builders) {
            specs.push(EpisodeSpec::new(&**builder, &[run_seed, entry.sample as u64]));
        }
        specs
    }
}

/// The config's episode loop, changed to follow `rules`.
fn episode_loop<'a>(environments: &Environments<'a>, rules: Rules) -> EpisodeLoop<'a> {
    let mut episodes = environments.episodes();
    episodes.budget.max_calls = rules.max_calls;
    if rules.is_single_pass {
        episodes.segmenting.personas = &[];
    }
    episodes
}
