//! Plays the episodes that a checkpoint's journal lacks. Every checkpoint gets the same seeds.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Result, ensure};
use arc_files::{Fingerprint, write_json};
use arc_masking::ChatFamily;
use arc_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Truncation};
use arc_rollout::{EpisodeSpec, Trajectory};
use arc_runfolder::{RunFolder, TEACHER};
use arc_settings::{EvalSettings, Purpose, SamplerChoice};
use arc_setup::{Environments, Inference, Puzzles, Setup, Teachers, Workers};
use serde_json::{Value, json};

use super::journal::{Entry, Journal};
use super::sets::{Rules, Set};
use crate::student::{publish, read_adapter_file, start_student};

pub(super) struct EvalSampler<'a> {
    pub(super) workers: Workers<'a>,
    settings: &'a EvalSettings,
    run: RunFolder<'a>,
    teachers: Teachers<'a>,
    puzzles: Puzzles<'a>,
    environments: Environments<'a>,
    /// Started for the first episode that needs it.
    student: Option<Box<dyn Inference<'a> + 'a>>,
}

impl<'a> EvalSampler<'a> {
    pub(super) fn new(setup: &'a Setup, sets: &[Set]) -> Result<Self> {
        let (workers, teachers, puzzles) = (setup.workers(), setup.teachers(), setup.puzzles());
        let (settings, run) = (&setup.config.eval, RunFolder::of(setup));
        let environments = Environments::load(puzzles, sets.iter().flat_map(|set| &set.tasks))?;
        Ok(Self { workers, settings, run, teachers, puzzles, environments, student: None })
    }

    /// Of all that decides an episode, but for its task, its cap and its number.
    pub(super) fn fingerprint(&self, name: &str, adapter: Option<&Path>) -> Result<String> {
        let ([teacher, escalation], (harness, sandbox)) =
            (self.teachers.behaviours(), self.puzzles.settings());
        let model = if name == TEACHER { teacher } else { self.student_facts()? };
        let (version, budget) = (env!("CARGO_PKG_VERSION"), self.puzzles.budget);
        let (limits, seed) = ([budget.max_tokens, budget.answer_tokens], self.run.seed());
        let settings = json!([version, model, escalation, harness.record(), limits, sandbox, seed]);
        let names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS];
        let files =
            adapter.iter().flat_map(|folder| names.map(|name| read_adapter_file(folder, name)));
        let contents = files.collect::<Result<Vec<_>>>()?;
        let facts = [settings].into_iter().chain(self.environments.facts());
        Ok(Fingerprint::of(
            contents.into_iter().chain(facts.map(|each| each.to_string().into_bytes())),
        ))
    }

    pub(super) fn play_missing(
        &mut self,
        name: &str,
        adapter: Option<&Path>,
        (sets, samples): (&[Set], usize),
        journal: &mut Journal,
    ) -> Result<()> {
        let Self { workers, settings, run, ref environments, .. } = *self;
        let (by_rules, total) = missing(sets, samples, journal);
        if by_rules.is_empty() {
            return Ok(());
        }
        let builders = by_rules
            .values()
            .map(|entries| environments.builders(entries.iter().map(|entry| entry.task)));
        let builders = builders.collect::<Result<Vec<_>>>()?;
        adapter
            .iter()
            .try_for_each(|folder| run.check_preambles(folder, environments.preambles()))?;
        if name == TEACHER {
            workers.check_sampling(Purpose::TeacherEval)?;
        } else {
            let student = match &mut self.student {
                Some(student) => student,
                none => none.insert(start_student(workers, run, adapter)?),
            };
            publish(&mut **student, run, adapter)?;
        }
        let is_same = self.fingerprint(name, adapter)? == journal.policy;
        ensure!(is_same, "{name} changed while it was being read\nhint: run the command again");
        let clients = self.teachers.connect(name == TEACHER, &journal.folder, &|_| true)?;
        clients.probe()?;

        let mut student = self.student.as_mut().filter(|_| name != TEACHER);
        let mut done = total - by_rules.values().map(Vec::len).sum::<usize>() as u64;
        let is_resumed = done > 0;
        if is_resumed {
            run.progress.note(format!("eval {name}: resuming after {done} episodes"));
        }
        run.progress.begin(format!("eval {name}"), done, total);
        let played = by_rules.iter().zip(&builders).try_for_each(|((rules, entries), tasks)| {
            let mut episodes = environments.episodes();
            (episodes.budget.max_calls, episodes.has_succeeded) = (rules.max_calls, is_resumed);
            if rules.is_single_pass {
                episodes.segmenting.personas = &[];
            }
            let spec =
                |i: usize| EpisodeSpec::new(&*tasks[i], &[run.seed(), entries[i].sample as u64]);
            let specs: Vec<_> = (0..tasks.len()).map(spec).collect();
            let progress = run.progress;
            let mut take = |index: usize, episode: Option<Trajectory>| {
                done += 1;
                progress.advance(done, String::new());
                episode.map_or(Ok(()), |episode| {
                    journal.add(&entries[index], &episode, settings.logprobs)
                })
            };
            match &mut student {
                Some(student) => workers.play_student(
                    episodes,
                    (&mut ***student, Some(&clients)),
                    &specs,
                    &mut take,
                ),
                None => clients.with_policy(None, |teacher| {
                    workers.play(episodes, teacher, &specs, &mut take)
                }),
            }
        });
        run.progress.end();
        clients.report();
        played?;
        let stats = student.and_then(|student| student.stats());
        stats.map_or(Ok(()), |stats| write_json(&journal.folder.join("sampler.json"), &stats))
    }

    /// A setting that has its default adds nothing, so that stored results still count.
    fn student_facts(&self) -> Result<Value> {
        let (base, settings) = (self.workers.model, self.settings);
        let sampler = match settings.sampler {
            SamplerChoice::Builtin => json!(self.workers.runtime().bytes_per_number()),
            other => json!([other, self.workers.config().servers.api, base.settings.dtype]),
        };
        let mut facts = vec![
            json!(self.run.model_id()?),
            base.variation(),
            sampler,
            json!(settings.temperature),
        ];
        if settings.truncation() != Truncation::default() && settings.temperature > 0.0 {
            facts.push(json!(settings.truncation()));
        }
        if base.format.family() != ChatFamily::Qwen3 {
            facts.push(json!(base.format.family()));
        }
        Ok(facts.into())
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
