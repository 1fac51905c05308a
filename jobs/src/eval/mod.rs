//! Scores checkpoints by the official metric. Every episode is kept, and none is played twice.

mod journal;
mod report;
mod scores;
mod sets;
mod watch;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use arc_files::{Fingerprint, JsonLog, bad_input, write_json};
use arc_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Decoder};
use arc_puzzles::Challenge;
use arc_rewards::Submission;
use arc_rollout::Game;
use arc_sandbox::Sandbox;
use serde_json::{Value, json};

use self::journal::Journal;
pub use self::report::{Difference, Evaluation, Scores, SetScores};
use self::scores::Standing;
use self::sets::Set;
pub(crate) use self::watch::awaits_a_watcher;
use crate::job::Job;
use crate::run::read_versioned;
use crate::sampling::Student;

const RESULT: &str = "result.json";

/// What lasts from one checkpoint to the next.
struct Evaluator<'a> {
    job: &'a Job,
    sets: Vec<Set>,
    /// Loaded for the first episode that has to be played.
    loaded: Option<(Sandbox, Decoder)>,
    previous: Option<Standing>,
}

enum Outcome {
    New(Evaluation),
    /// It had been scored in just this way before.
    Known(Evaluation),
    /// Another process is at it.
    Busy,
}

impl Job {
    /// Scores `base`, `sft`, `rl`, checkpoints such as `rl/step-000010`, or adapter folders, and
    /// hands on each result as it comes. No names stand for those of the first three that exist.
    pub fn eval(
        &self,
        names: &[String],
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let existing =
            ["base", "sft", "rl"].into_iter().filter(|name| self.find_adapter(name).is_ok());
        let names: Vec<String> =
            if names.is_empty() { existing.map(Into::into).collect() } else { names.into() };
        names.iter().try_for_each(|name| self.find_adapter(name).map(drop))?;
        let mut evaluator = Evaluator::new(self)?;
        for name in &names {
            match evaluator.evaluate(name)? {
                Outcome::New(evaluation) | Outcome::Known(evaluation) => take(evaluation)?,
                Outcome::Busy => {
                    return Err(bad_input(
                        format!("another process is evaluating {name}"),
                        "wait for it",
                    ));
                }
            }
        }
        Ok(())
    }
}

impl<'a> Evaluator<'a> {
    fn new(job: &'a Job) -> Result<Self> {
        job.episodes_at_once()?;
        Ok(Self { job, sets: job.eval_sets()?, loaded: None, previous: None })
    }

    fn evaluate(&mut self, name: &str) -> Result<Outcome> {
        let (job, settings) = (self.job, &self.job.config.eval);
        let adapter = job.find_adapter(name)?;
        if adapter.as_ref().is_some_and(|folder| folder.starts_with(&job.config.run.dir)) {
            job.check_model()?;
        }
        let folder = folder_of(&job.config.run.dir, name);
        let Some(_lock) = job.try_lock(&folder, "evaluating")? else { return Ok(Outcome::Busy) };
        let mut journal = Journal::open(&folder, self.player_of(adapter.as_deref())?)?;
        self.play_missing(name, adapter.as_deref(), &mut journal)?;

        let trained_on = job.trained_on(name)?;
        let standing = Standing::of(name, &self.sets, &journal, settings);
        let evaluation = standing.summarise(&self.sets, &trained_on, self.previous.as_ref());
        self.write_submission(&standing, &folder)?;
        self.previous = Some(standing);

        let sets: Vec<&str> = evaluation.sets.iter().map(|set| &set.fingerprint[..]).collect();
        let method = json!([
            journal.player,
            sets,
            settings.samples,
            settings.attempts,
            evaluation.scores.failed
        ]);
        let mut result = json!(evaluation);
        result["method"] = Fingerprint::of([method.to_string()]).into();
        let path = folder.join(RESULT);
        if path.exists() && read_versioned::<Value>(&path)?["method"] == result["method"] {
            return Ok(Outcome::Known(evaluation));
        }
        JsonLog::open(&job.config.run.dir.join("eval/metrics.jsonl"))?.append(&result)?;
        write_json(&path, &result)?;
        Ok(Outcome::New(evaluation))
    }

    /// A fingerprint of all that decides an episode, but for its task and its number.
    fn player_of(&self, adapter: Option<&Path>) -> Result<String> {
        let Job { config, budget, .. } = self.job;
        let files = adapter
            .iter()
            .flat_map(|folder| [ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|name| folder.join(name)));
        let settings = json!([
            env!("CARGO_PKG_VERSION"),
            self.job.model_stamp()?,
            self.job.variation(),
            self.job.runtime().bytes_per_number(),
            config.harness.record(),
            (budget.max_tokens, budget.answer_tokens, budget.max_calls),
            config.sandbox,
            config.eval.temperature,
            config.run.seed,
        ]);
        // Loading the adapter says what is wrong with a file that cannot be read.
        let contents = files.map(|file| fs::read(file).unwrap_or_default());
        Ok(Fingerprint::of(contents.chain([settings.to_string().into_bytes()])))
    }

    /// Every checkpoint gets the same seeds.
    fn play_missing(
        &mut self,
        name: &str,
        folder: Option<&Path>,
        journal: &mut Journal,
    ) -> Result<()> {
        let (job, samples) = (self.job, self.job.config.eval.samples);
        let mut missing: Vec<(&Set, &Challenge, &str, usize)> = Vec::new();
        let mut seen = HashSet::new();
        for set in &self.sets {
            for (task, key) in set.tasks.iter().zip(&set.keys).filter(|(_, key)| seen.insert(*key))
            {
                let open = (0..samples).filter(|&sample| journal.get(key, sample).is_none());
                missing.extend(open.map(|sample| (set, task, &key[..], sample)));
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        if self.loaded.is_none() {
            self.loaded = Some((job.start_sandbox()?, job.load_decoder()?));
        }
        let (sandbox, decoder) = self.loaded.as_ref().expect("they have just been loaded");
        let adapter = folder.map(|folder| job.load_adapter(folder, decoder)).transpose()?;
        let is_same = self.player_of(folder)? == journal.player;
        ensure!(is_same, "{name} changed while it was being read\nhint: run the command again");

        let games = missing.iter().map(|&(_, task, _, sample)| {
            Game::new(&task.id, &task.puzzle, &[job.config.run.seed, sample as u64])
        });
        let games: Vec<Game> = games.collect();
        let student = Student {
            team: job.team(decoder),
            adapter: adapter.as_ref(),
            temperature: job.config.eval.temperature,
        };
        let total = (seen.len() * samples) as u64;
        let mut done = total - games.len() as u64;
        if done > 0 {
            job.progress.note(format!("eval {name}: resuming after {done} episodes"));
        }
        job.progress.begin(format!("eval {name}"), done, total);
        job.play(job.environment(sandbox), student, &games, &mut |index, episode| {
            let (set, task, key, sample) = missing[index];
            done += 1;
            job.progress.advance(done, String::new());
            episode.map_or(Ok(()), |episode| journal.add(&set.label, task, key, sample, episode))
        })?;
        job.progress.end();
        Ok(())
    }

    fn write_submission(&self, standing: &Standing, folder: &Path) -> Result<()> {
        let mut submission = Submission::default();
        let originals =
            self.sets.iter().zip(&standing.sets).filter(|(set, _)| set.copy_of.is_none());
        for (task, result) in originals.flat_map(|(set, results)| set.tasks.iter().zip(results)) {
            let first = submission.guesses.entry(task.id.clone()).or_insert(result.guesses.clone());
            if *first != result.guesses {
                self.job.progress.warn(format!(
                    "two tasks are called {}; the submission has the first",
                    task.id
                ));
            }
        }
        submission.write(&folder.join("submission.json"))
    }
}

/// Where a checkpoint's results are. A path becomes its last part and a digest, as runs number
/// their checkpoints alike.
fn folder_of(run: &Path, checkpoint: &str) -> PathBuf {
    let name = if crate::checkpoints::is_name(checkpoint) {
        checkpoint.replace('/', "-")
    } else {
        let last =
            checkpoint.rsplit('/').find(|part| !matches!(*part, "" | "." | ".." | "adapter"));
        format!("{}-{:.8}", last.unwrap_or("adapter"), Fingerprint::of([checkpoint]))
    };
    run.join("eval").join(name)
}
