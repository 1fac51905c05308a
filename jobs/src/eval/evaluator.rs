//! The evaluation loop: play the episodes that a checkpoint lacks, score them, and store the result.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, failure, sha256_of};
use arc_model::ADAPTER_WEIGHTS;
use arc_rewards::Submission;
use arc_runfolder::{Curves, Identity, RunFolder};
use arc_settings::{EvalSettings, Overlaps};
use serde_json::Map;

use super::other_run::read_other_run;
use super::report::{Evaluation, Scores};
use super::result_file::ResultFile;
use super::scores::TaskResults;
use super::sets::{EvalSet, eval_sets};
use super::strategies::score_strategies;
use crate::datasets::Datasets;
use crate::eval_sampler::EvalSampler;
use crate::job::Job;
use crate::journal::Journal;
use crate::strategy::{Records, StrategyPlan};

/// Scores one checkpoint after another on the same sets, with the same loaded model.
pub(super) struct Evaluator<'a> {
    pub(super) run: RunFolder<'a>,
    settings: &'a EvalSettings,
    datasets: Datasets<'a>,
    sets: Vec<EvalSet>,
    strategy_plans: Vec<StrategyPlan>,
    pub(super) sampler: EvalSampler<'a>,
    /// The results of the checkpoint that was scored last, which the next is compared with.
    previous: Option<TaskResults>,
    /// Another run's results. If set, every checkpoint is compared with these in place of `previous`.
    other_run: Option<TaskResults>,
    /// Opened for the first checkpoint that has a step to be plotted at.
    curves: Option<Curves<'a>>,
}

/// What came of asking for a checkpoint's evaluation.
pub(super) enum EvalStatus {
    /// The result is new, and has been stored.
    New(Evaluation),
    /// The run folder already held this result.
    AlreadyStored(Evaluation),
    /// Another process is evaluating the checkpoint.
    Busy,
}

/// What a checkpoint's files held when its evaluation began.
struct CheckpointFacts {
    /// The fingerprint of the adapter, the model and the settings.
    policy: String,
    /// The record of how the adapter was trained. It is empty for the base and the teacher.
    identity: Identity,
    adapter_sha256: Option<String>,
}

/// Scores checkpoints, and hands each result to `take`.
///
/// A name is `base`, `sft`, `rl`, `best`, a step such as `rl/step-000010`, an adapter's folder, or
/// `teacher`. Without names, `base`, `sft` and `rl` are scored as far as they exist.
///
/// `versus` is another run's folder, or a folder in that run's `eval`. Its stored result is handed on
/// first, and every checkpoint is compared with that result.
pub fn eval(
    job: &Job,
    names: &[String],
    versus: Option<&Path>,
    mut take: impl FnMut(Evaluation) -> Result<()>,
) -> Result<()> {
    let run = job.run_folder();
    let names = run.checkpoints_named(names)?;
    run.logged("eval", || {
        let mut evaluator = Evaluator::new(job)?;
        if let Some(other) = versus {
            take(evaluator.compare_with(other)?)?;
        }
        evaluator.evaluate_all(&names, take)
    })
}

impl<'a> Evaluator<'a> {
    pub(super) fn new(job: &'a Job) -> Result<Self> {
        let settings = &job.config.eval;
        let datasets = Datasets::of(job);
        let plan_of = |&strategy| StrategyPlan::for_eval(&job.config, strategy);
        let strategy_plans = settings.strategies.iter().map(plan_of).collect::<Result<_>>()?;
        let sets = eval_sets(&job.config, datasets)?;
        let sampler = EvalSampler::new(job, sets.iter().flat_map(|set| &set.tasks))?;
        Ok(Self {
            run: job.run_folder(),
            settings,
            datasets,
            sets,
            strategy_plans,
            sampler,
            previous: None,
            other_run: None,
            curves: None,
        })
    }

    /// Scores another run's stored episodes on this run's sets, as the baseline of all later results.
    fn compare_with(&mut self, other: &Path) -> Result<Evaluation> {
        let other = read_other_run(other, &self.sets, self.settings.samples, self.run)?;
        let results = TaskResults::of(&other.name, &self.sets, &other.episodes, self.settings);
        let evaluation = results.summarise(&self.sets, &[], None);
        self.other_run = Some(results);
        Ok(evaluation)
    }

    fn evaluate_all(
        mut self,
        names: &[String],
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let mut incomplete = Vec::new();
        for name in names {
            let evaluation = match self.evaluate(name)? {
                EvalStatus::New(evaluation) | EvalStatus::AlreadyStored(evaluation) => evaluation,
                EvalStatus::Busy => {
                    let message = format!("another process is evaluating {name}");
                    return Err(bad_input(message, "wait for it"));
                }
            };
            if !evaluation.complete {
                incomplete.push(name.clone());
            }
            take(evaluation)?;
        }
        check_complete(&incomplete)
    }

    pub(super) fn evaluate(&mut self, name: &str) -> Result<EvalStatus> {
        let Self { run, settings, .. } = *self;
        let adapter = run.adapter_of(name)?;
        let adapter = adapter.as_deref();
        let facts = self.read_checkpoint(name, adapter)?;
        let trained_on = self.count_trained_on(name, &facts.identity)?;

        let folder = run.results_under_harness(name, &facts.identity);
        let Some(_lock) = run.try_lock(&folder, "evaluating")? else { return Ok(EvalStatus::Busy) };
        let mut journal = Journal::open(run, &folder, facts.policy)?;
        self.sampler.play_missing(name, adapter, &self.sets, settings.samples, &mut journal)?;

        let results = TaskResults::of(name, &self.sets, &journal.episodes, settings);
        let mut evaluation = self.summarise(&results, &trained_on);
        self.write_submission(&results, &folder)?;
        self.add_strategies(&mut evaluation, &journal)?;

        let policy = &journal.policy;
        let file =
            ResultFile::new(&evaluation, &results, &self.sampler, policy, facts.adapter_sha256)?;
        self.previous = Some(results);
        if file.is_stored_in(&folder)? {
            return Ok(EvalStatus::AlreadyStored(evaluation));
        }
        file.store(run, &folder)?;
        self.plot(&evaluation)?;
        Ok(EvalStatus::New(evaluation))
    }

    /// Training may publish another adapter under `name` at any time, so the fingerprint is checked
    /// again after the files have been read. The sampler checks it once more when it has loaded the
    /// adapter. The adapter that plays is therefore the adapter that these facts describe.
    fn read_checkpoint(&self, name: &str, adapter: Option<&Path>) -> Result<CheckpointFacts> {
        let policy = self.sampler.fingerprint(name, adapter)?;
        let mut facts =
            CheckpointFacts { policy, identity: Identity::default(), adapter_sha256: None };
        if let Some(folder) = adapter {
            facts.identity = self.run.open_adapter(folder)?;
            facts.adapter_sha256 = Some(sha256_of(&folder.join(ADAPTER_WEIGHTS))?);
        }
        self.sampler.check_unchanged(name, adapter, &facts.policy)?;
        Ok(facts)
    }

    /// For each set, the number of its tasks that the adapter was trained on. Any such task is an
    /// error, unless `eval.overlaps` allows it.
    fn count_trained_on(&self, name: &str, adapter: &Identity) -> Result<Vec<usize>> {
        let mut counts = Vec::new();
        for set in &self.sets {
            let seen = self.datasets.seen(&adapter.trained_on, &set.tasks)?;
            let count = seen.into_iter().filter(|is_seen| *is_seen).count();
            if count > 0 && self.settings.overlaps != Overlaps::Allow {
                let message =
                    format!("{name} was trained on {count} of the tasks of {}", set.label);
                let hint = r#"evaluate on other tasks, or set `eval.overlaps` to "allow""#;
                return Err(bad_input(message, hint));
            }
            counts.push(count);
        }
        Ok(counts)
    }

    /// A checkpoint's scores, and their differences from the other run or the previous checkpoint.
    fn summarise(&self, results: &TaskResults, trained_on: &[usize]) -> Evaluation {
        let baseline = self.other_run.as_ref().or(self.previous.as_ref());
        let mut evaluation = results.summarise(&self.sets, trained_on, baseline);
        if let Some(other_run) = &self.other_run {
            for (index, set) in evaluation.sets.iter_mut().enumerate() {
                // A single-pass set keeps its comparison with the personas.
                if set.at_equal_tokens.is_none() {
                    set.at_equal_tokens = results.at_equal_tokens(index, other_run, index);
                }
            }
        }
        evaluation
    }

    /// Plays and scores `eval.strategies`. The strategies reuse the episodes of `journal`, and store
    /// their further episodes in a journal of their own.
    fn add_strategies(&mut self, evaluation: &mut Evaluation, journal: &Journal) -> Result<()> {
        if self.strategy_plans.is_empty() {
            return Ok(());
        }
        let folder = journal.folder.join("strategies");
        let mut strategy_journal = Journal::open(self.run, &folder, journal.policy.clone())?;
        strategy_journal.episodes.extend(&journal.episodes);
        let mut records = Records::open(self.run, &self.sampler.job.config, strategy_journal)?;

        let checkpoint = &evaluation.checkpoint;
        let plans = &self.strategy_plans;
        for (set, scores) in self.sets.iter().zip(&mut evaluation.sets) {
            scores.strategies =
                score_strategies(&mut self.sampler, checkpoint, plans, set, &mut records)?;
            evaluation.complete &= scores.strategies.iter().all(|strategy| strategy.failed == 0);
        }
        Ok(())
    }

    /// Adds the scores to the run's curves, if the checkpoint is a step of one of the run's stages.
    fn plot(&mut self, evaluation: &Evaluation) -> Result<()> {
        let Some((stage, step)) = self.run.place_of(&evaluation.checkpoint) else {
            return Ok(());
        };
        let curves = match &mut self.curves {
            Some(curves) => curves,
            unopened => unopened.insert(Curves::open(self.run, "eval", None)?),
        };

        let mut figures = Map::new();
        let mut add_figures = |prefix: &str, scores: &Scores| {
            let reward = scores.reward.map(|estimate| estimate.mean);
            figures.insert(format!("{prefix}score"), scores.score.into());
            figures.insert(format!("{prefix}pass_at_1"), scores.pass_at_1.into());
            figures.insert(format!("{prefix}reward"), reward.into());
        };
        add_figures("", &evaluation.scores);
        for set in &evaluation.sets {
            add_figures(&format!("{}/", set.label), &set.scores);
        }
        curves.add(&format!("eval-{stage}"), step, &figures)
    }

    /// Writes the two official attempts at each puzzle of the original sets as `submission.json`.
    fn write_submission(&self, results: &TaskResults, folder: &Path) -> Result<()> {
        let mut submission = Submission::default();
        for (set, set_results) in self.sets.iter().zip(&results.sets) {
            if !set.is_original() {
                continue;
            }
            for (task, result) in set.tasks.iter().zip(set_results) {
                let Some(puzzle) = task.puzzle() else { continue };
                let id = &puzzle.id;
                let first = submission.guesses.entry(id.clone()).or_insert(result.guesses.clone());
                if *first != result.guesses {
                    let warning =
                        format!("two tasks are called {id}; the submission has the first");
                    self.run.progress.warn(warning);
                }
            }
        }

        if submission.guesses.is_empty() {
            return Ok(());
        }
        submission.write(&folder.join("submission.json"))
    }
}

/// Fails if `incomplete` names any checkpoint. The scores of such a checkpoint have already been
/// stored and shown, marked as incomplete.
pub(super) fn check_complete(incomplete: &[String]) -> Result<()> {
    if incomplete.is_empty() {
        return Ok(());
    }
    let names = incomplete.join(", ");
    let message =
        format!("the evaluation of {names} is incomplete, as some episodes could not be played");
    Err(failure(message, "run the command again to play only those"))
}
