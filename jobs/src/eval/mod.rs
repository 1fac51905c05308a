//! Scores checkpoints by the official metric. Every episode is kept, and none is played twice.

mod journal;
mod play;
mod report;
mod scores;
mod sets;
mod watch;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::{Fingerprint, JsonLog, bad_input, write_json};
use arc_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Decoder};
use arc_rewards::Submission;
use arc_sandbox::Sandbox;
use serde_json::{Map, Value, json};

use self::journal::Journal;
pub use self::report::{Difference, Evaluation, Scores, SetScores};
use self::scores::Standing;
use self::sets::Set;
pub(crate) use self::watch::awaits_a_watcher;
use crate::checkpoints::place_of;
use crate::faculty::behaviour;
use crate::job::Job;
use crate::metrics::Curves;
use crate::run::read_versioned;

pub(crate) const RESULT: &str = "result.json";
/// Stands for the config's teacher where a checkpoint is named.
pub(crate) const TEACHER: &str = "teacher";

/// What lasts from one checkpoint to the next.
struct Evaluator<'a> {
    job: &'a Job,
    sets: Vec<Set>,
    /// These two are started for the first episode that needs them.
    sandbox: Option<Sandbox>,
    decoder: Option<Decoder>,
    previous: Option<Standing>,
    /// Started for the first result that has a place on a curve.
    curves: Option<Curves<'a>>,
}

enum Outcome {
    New(Evaluation),
    /// It had been scored in just this way before.
    Known(Evaluation),
    /// Another process is at it.
    Busy,
}

impl Job {
    /// Scores `base`, `sft`, `rl`, checkpoints such as `rl/step-000010`, adapter folders or `teacher`, and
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
        names.iter().try_for_each(|name| self.adapter_of(name).map(drop))?;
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

    pub(crate) fn adapter_of(&self, name: &str) -> Result<Option<PathBuf>> {
        if name == TEACHER { Ok(None) } else { self.find_adapter(name) }
    }

    /// Refuses to put one of the run's own adapters on another model.
    pub(crate) fn check_own(&self, adapter: Option<&Path>) -> Result<()> {
        let is_own = adapter.is_some_and(|folder| folder.starts_with(&self.config.run.dir));
        if is_own { self.check_model() } else { Ok(()) }
    }

    /// A fingerprint of all that decides an episode, but for its task, its cap and its number.
    fn player_of(&self, name: &str, adapter: Option<&Path>) -> Result<String> {
        let Self { config, budget, .. } = self;
        let model = match name {
            TEACHER => behaviour(&config.teacher),
            _ => json!([
                self.model_stamp()?,
                self.variation(),
                self.runtime().bytes_per_number(),
                config.eval.temperature
            ]),
        };
        let settings = json!([
            env!("CARGO_PKG_VERSION"),
            model,
            config.escalation.as_ref().map(behaviour),
            config.harness.record(),
            [budget.max_tokens, budget.answer_tokens],
            config.sandbox,
            config.run.seed,
        ]);
        let files = adapter
            .iter()
            .flat_map(|folder| [ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|name| folder.join(name)));
        // Loading the adapter says what is wrong with a file that cannot be read.
        let contents = files.map(|file| fs::read(file).unwrap_or_default());
        Ok(Fingerprint::of(contents.chain([settings.to_string().into_bytes()])))
    }
}

impl<'a> Evaluator<'a> {
    fn new(job: &'a Job) -> Result<Self> {
        Ok(Self {
            job,
            sets: job.eval_sets()?,
            sandbox: None,
            decoder: None,
            previous: None,
            curves: None,
        })
    }

    fn evaluate(&mut self, name: &str) -> Result<Outcome> {
        let (job, settings) = (self.job, &self.job.config.eval);
        let adapter = job.adapter_of(name)?;
        job.check_own(adapter.as_deref())?;
        let folder = folder_of(&job.config.run.dir, name);
        let Some(_lock) = job.try_lock(&folder, "evaluating")? else { return Ok(Outcome::Busy) };
        let mut journal = Journal::open(&folder, job.player_of(name, adapter.as_deref())?)?;
        self.play_missing(name, adapter.as_deref(), &folder, &mut journal)?;

        let trained_on = job.trained_on(name)?;
        let standing = Standing::of(name, &self.sets, &journal, settings);
        let evaluation = standing.summarise(&self.sets, &trained_on, self.previous.as_ref());
        self.write_submission(&standing, &folder)?;

        let sets: Vec<_> =
            evaluation.sets.iter().map(|set| (&set.fingerprint, set.max_calls)).collect();
        let method = json!([
            journal.player,
            sets,
            settings.samples,
            settings.attempts,
            evaluation.scores.failed
        ]);
        let mut result = json!(evaluation);
        result["player"] = journal.player.into();
        result["model"] = job.model_name().into();
        for place in 0..self.sets.len() {
            result["sets"][place]["task_scores"] = standing.by_task(place);
        }
        self.previous = Some(standing);
        result["method"] = Fingerprint::of([method.to_string()]).into();
        let path = folder.join(RESULT);
        if path.exists() && read_versioned::<Value>(&path)?["method"] == result["method"] {
            return Ok(Outcome::Known(evaluation));
        }
        let mut line = json!(evaluation);
        line["method"] = result["method"].clone();
        JsonLog::open(&job.config.run.dir.join("eval/metrics.jsonl"))?.append(&line)?;
        write_json(&path, &result)?;
        self.plot(&evaluation)?;
        Ok(Outcome::New(evaluation))
    }

    fn plot(&mut self, evaluation: &Evaluation) -> Result<()> {
        let job = self.job;
        let Some((stage, step)) = place_of(&job.config.run.dir, &evaluation.checkpoint) else {
            return Ok(());
        };
        let curves = match &mut self.curves {
            Some(curves) => curves,
            none => none.insert(Curves::open(job, "eval", None)?),
        };
        let mut figures = Map::new();
        let sets = evaluation.sets.iter().map(|set| (format!("{}/", set.label), &set.scores));
        for (prefix, scores) in [(String::new(), &evaluation.scores)].into_iter().chain(sets) {
            figures.insert(format!("{prefix}score"), scores.score.into());
            figures.insert(format!("{prefix}pass_at_1"), scores.pass_at_1.into());
        }
        curves.add(&format!("eval-{stage}"), step, &figures)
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
    let name = if checkpoint == TEACHER || crate::checkpoints::is_name(checkpoint) {
        checkpoint.replace('/', "-")
    } else {
        let last =
            checkpoint.rsplit('/').find(|part| !matches!(*part, "" | "." | ".." | "adapter"));
        format!("{}-{:.8}", last.unwrap_or("adapter"), Fingerprint::of([checkpoint]))
    };
    run.join("eval").join(name)
}
