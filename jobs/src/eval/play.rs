//! Plays the episodes that a checkpoint's journal lacks. Every checkpoint gets the same seeds.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::Result;
use arc_data::files::write_json;
use arc_rollout::{EpisodeList, EpisodePool, EpisodeSpec, FailureShare};
use arc_runfolder::TEACHER;

use super::sets::{Rules, Set};
use crate::eval_sampler::EvalSampler;
use crate::journal::{Entry, Journal};

impl EvalSampler<'_> {
    pub(super) fn play_missing(
        &mut self,
        name: &str,
        adapter: Option<&Path>,
        (sets, samples): (&[Set], usize),
        journal: &mut Journal,
    ) -> Result<()> {
        let (by_rules, total) = missing(sets, samples, journal);
        if by_rules.is_empty() {
            return Ok(());
        }
        self.environments.start(by_rules.values().flatten().map(|entry| entry.task))?;
        let clients = self.prepare(name, adapter, &journal.policy, &journal.folder)?;
        let Self { settings, run, ref environments, .. } = *self;
        let builders = by_rules
            .values()
            .map(|entries| environments.builders(entries.iter().map(|entry| entry.task)));
        let builders = builders.collect::<Result<Vec<_>>>()?;

        let mut student = self.student.as_deref_mut().filter(|_| name != TEACHER);
        let mut done = total - by_rules.values().map(Vec::len).sum::<usize>() as u64;
        let is_resumed = done > 0;
        if is_resumed {
            run.progress.note(format!("eval {name}: resuming after {done} episodes"));
        }
        run.progress.begin(format!("eval {name}"), done, total);
        let played = by_rules.iter().zip(&builders).try_for_each(|((rules, entries), tasks)| {
            let mut episodes = environments.episodes();
            episodes.budget.max_calls = rules.max_calls;
            if rules.is_single_pass {
                episodes.segmenting.personas = &[];
            }
            let spec =
                |i: usize| EpisodeSpec::new(&*tasks[i], &[run.seed(), entries[i].sample as u64]);
            let specs: Vec<_> = (0..tasks.len()).map(spec).collect();
            let progress = run.progress;
            let list = EpisodeList::new(&specs, |index, episode| {
                done += 1;
                progress.advance(done, String::new());
                match episode {
                    Some(episode) => journal.add(&entries[index], &episode, settings.logprobs),
                    None => Ok(()),
                }
            });
            let failures = if is_resumed {
                FailureShare::after_successes(specs.len())
            } else {
                FailureShare::new(specs.len())
            };
            let pool = EpisodePool::new(&list, episodes, failures, progress.warner());
            clients.play(pool, student.as_deref_mut())
        });
        run.progress.end();
        clients.report();
        played?;
        let stats = student.and_then(|student| student.stats());
        stats.map_or(Ok(()), |stats| write_json(&journal.folder.join("sampler.json"), &stats))
    }
}

/// The episodes to play by their rules, and the number of all episodes.
fn missing<'a>(
    sets: &'a [Set],
    samples: usize,
    journal: &Journal,
) -> (BTreeMap<Rules, Vec<Entry<'a>>>, u64) {
    let (mut by_rules, mut seen) = (BTreeMap::<_, Vec<_>>::new(), HashSet::new());
    for set in sets {
        for (task, key) in set.tasks.iter().zip(&set.keys).filter(|(_, key)| seen.insert(*key)) {
            for sample in (0..samples).filter(|&sample| journal.episodes.get(key, sample).is_none())
            {
                let entry = Entry { set: &set.label, task, key, sample };
                by_rules.entry(set.rules).or_default().push(entry);
            }
        }
    }
    (by_rules, (seen.len() * samples) as u64)
}
