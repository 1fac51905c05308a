//! The evaluation loop: play what a checkpoint lacks, score it, and store the result.

use arc_data::files::failure;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input, sha256_of, write_json};
use arc_model::ADAPTER_WEIGHTS;
use arc_rewards::Submission;
use arc_runfolder::{Curves, Identity, RESULT, RunFolder, TEACHER, read_unless_damaged};
use arc_settings::{EvalSettings, Overlaps};
use serde_json::{Map, Value, json};

use super::other_run::read_other_run;
use super::report::Evaluation;
use super::scores::TaskResults;
use super::sets::{Set, eval_sets};
use super::strategies::score_strategies;
use crate::datasets::Datasets;
use crate::eval_sampler::EvalSampler;
use crate::job::Job;
use crate::journal::Journal;
use crate::strategy::{Records, StrategyPlan};

pub(crate) struct Evaluator<'a> {
    pub(super) run: RunFolder<'a>,
    settings: &'a EvalSettings,
    datasets: Datasets<'a>,
    sets: Vec<Set>,
    plans: Vec<StrategyPlan>,
    sampler: EvalSampler<'a>,
    previous: Option<TaskResults>,
    /// If there is one, each checkpoint is compared with it, and not with the previous.
    other_run: Option<TaskResults>,
    /// Started for the first result that has a place on a curve.
    curves: Option<Curves<'a>>,
}

pub(super) enum Outcome {
    New(Evaluation),
    /// It had been scored in just this way before.
    Known(Evaluation),
    /// Another process is evaluating it.
    Busy,
}

/// Scores checkpoints, and hands `take` each result.
///
/// A name is `base`, `sft`, `rl`, `best`, a step such as `rl/step-000010`, an adapter's folder, or
/// `teacher`. No names stand for those of the first three that exist. `versus` is another run's
/// folder, or a folder in its `eval`: its stored result comes first, and all others are compared with it.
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
        let plans = settings.strategies.iter().map(plan_of).collect::<Result<_>>()?;
        let sets = eval_sets(&job.config, datasets)?;
        let sampler = EvalSampler::new(job, sets.iter().flat_map(|set| &set.tasks))?;
        Ok(Self {
            run: job.run_folder(),
            settings,
            datasets,
            sets,
            plans,
            sampler,
            previous: None,
            other_run: None,
            curves: None,
        })
    }

    /// Scores another run's stored episodes on these sets. Later results are compared with that.
    pub(crate) fn compare_with(&mut self, other: &Path) -> Result<Evaluation> {
        let (name, episodes) = read_other_run(other, &self.sets, self.settings.samples, self.run)?;
        let results = TaskResults::of(&name, &self.sets, &episodes, self.settings);
        Ok(self.other_run.insert(results).summarise(&self.sets, &[], None))
    }

    pub(crate) fn evaluate_all(
        mut self,
        names: &[String],
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        let mut incomplete = Vec::new();
        for name in names {
            let (Outcome::New(evaluation) | Outcome::Known(evaluation)) = self.evaluate(name)?
            else {
                return Err(bad_input(
                    format!("another process is evaluating {name}"),
                    "wait for it",
                ));
            };
            incomplete.extend((!evaluation.complete).then_some(name.clone()));
            take(evaluation)?;
        }
        check_complete(&incomplete)
    }

    pub(super) fn evaluate(&mut self, name: &str) -> Result<Outcome> {
        let Self { run, settings, .. } = *self;
        let adapter = run.adapter_of(name)?;
        // Training may publish another adapter under this name at any time. The one that is
        // described here is the one that plays, as the sampler checks `policy` once it has read it.
        let policy = self.sampler.fingerprint(name, adapter.as_deref())?;
        let identity = adapter.as_deref().map(|folder| run.open_adapter(folder)).transpose()?;
        let identity = identity.unwrap_or_default();
        let weights =
            adapter.as_ref().map(|folder| sha256_of(&folder.join(ADAPTER_WEIGHTS))).transpose()?;
        let is_same = self.sampler.fingerprint(name, adapter.as_deref())? == policy;
        if !is_same {
            return Err(failure(
                format!("{name} changed while it was being read"),
                "run the command again",
            ));
        }

        let trained_on = self.count_trained_on(name, &identity)?;
        let folder = run.results_under_harness(name, &identity);
        let Some(_lock) = run.try_lock(&folder, "evaluating")? else { return Ok(Outcome::Busy) };
        let mut journal = Journal::open(run, &folder, policy)?;
        self.sampler.play_missing(
            name,
            adapter.as_deref(),
            (&self.sets, settings.samples),
            &mut journal,
        )?;

        let results = TaskResults::of(name, &self.sets, &journal.episodes, settings);
        let before = self.other_run.as_ref().or(self.previous.as_ref());
        let mut evaluation = results.summarise(&self.sets, &trained_on, before);
        for (place, set) in evaluation.sets.iter_mut().enumerate() {
            let at_equal_tokens =
                || results.at_equal_tokens(place, self.other_run.as_ref()?, place);
            set.at_equal_tokens = set.at_equal_tokens.take().or_else(at_equal_tokens);
        }
        self.write_submission(&results, &folder)?;
        self.add_strategies(&mut evaluation, &journal)?;
        let mut strategies = evaluation.sets.iter().flat_map(|set| &set.strategies);
        evaluation.complete &= strategies.all(|own| own.failed == 0);

        let sets: Vec<_> =
            evaluation.sets.iter().map(|set| (&set.fingerprint, set.max_calls)).collect();
        let (policy, failed) = (journal.policy, evaluation.scores.failed);
        let method = json!([policy, sets, settings.samples, settings.attempts, failed]);
        let strategies =
            evaluation.sets.iter().flat_map(|set| &set.strategies).map(|own| json!(own));
        let method = json!(Fingerprint::of(
            [method].into_iter().chain(strategies).map(|part| part.to_string())
        ));
        let (mut line, mut result) = (json!(evaluation), json!(evaluation));
        (result["player"], result["model"]) = (policy.into(), self.sampler.job.model.name().into());
        result["seed"] = run.seed().into();
        result["adapter_sha256"] = weights.into();
        result["harness"] = self.sampler.job.config.harness_record();
        // All that decides an episode but the adapter, which a comparison with the base must share.
        result["settings"] = self.sampler.fingerprint(name, None)?.into();
        if name != TEACHER {
            result["sampling"] = self.sampler.description();
        }
        if name == TEACHER {
            let teacher = json!(self.sampler.job.config.teacher_name());
            result["student"] = result["model"].take();
            (line["model"], result["model"]) = (teacher.clone(), teacher);
        }
        for place in 0..self.sets.len() {
            result["sets"][place]["task_scores"] = results.by_task(place);
        }
        self.previous = Some(results);
        let path = folder.join(RESULT);
        let is_known = |stored: Value| {
            stored["method"] == method
                && stored["complete"] != !evaluation.complete
                && stored
                    .get("adapter_sha256")
                    .is_none_or(|known| *known == result["adapter_sha256"])
        };
        if read_unless_damaged(&path)?.is_ok_and(is_known) {
            return Ok(Outcome::Known(evaluation));
        }
        (line["method"], result["method"]) = (method.clone(), method);
        run.open_log(&run.dir().join("eval/metrics.jsonl"))?.append(&line)?;
        write_json(&path, &result)?;
        self.plot(&evaluation)?;
        Ok(Outcome::New(evaluation))
    }

    /// For each set, how many of its tasks the adapter was trained on. By default any is refused.
    fn count_trained_on(&self, name: &str, adapter: &Identity) -> Result<Vec<usize>> {
        let count = |set: &Set| {
            let seen = self.datasets.seen(&adapter.trained_on, &set.tasks)?;
            let count = seen.into_iter().filter(|is_seen| *is_seen).count();
            if count > 0 && self.settings.overlaps != Overlaps::Allow {
                let message =
                    format!("{name} was trained on {count} of the tasks of {}", set.label);
                let hint = r#"evaluate on other tasks, or set `eval.overlaps` to "allow""#;
                return Err(bad_input(message, hint));
            }
            Ok(count)
        };
        self.sets.iter().map(count).collect()
    }

    /// Their episodes are kept apart from those of `journal`, which they use too.
    fn add_strategies(&mut self, evaluation: &mut Evaluation, journal: &Journal) -> Result<()> {
        if self.plans.is_empty() {
            return Ok(());
        }
        let mut own =
            Journal::open(self.run, &journal.folder.join("strategies"), journal.policy.clone())?;
        own.episodes.extend(&journal.episodes);
        let mut records = Records::open(self.run, &self.sampler.job.config, own)?;
        for (set, scores) in self.sets.iter().zip(&mut evaluation.sets) {
            let player = (&mut self.sampler, &evaluation.checkpoint[..]);
            scores.strategies = score_strategies(player, &self.plans, set, &mut records)?;
        }
        Ok(())
    }

    fn plot(&mut self, evaluation: &Evaluation) -> Result<()> {
        let Some((stage, step)) = self.run.place_of(&evaluation.checkpoint) else {
            return Ok(());
        };
        let curves = match &mut self.curves {
            Some(curves) => curves,
            none => none.insert(Curves::open(self.run, "eval", None)?),
        };
        let mut figures = Map::new();
        let sets = evaluation.sets.iter().map(|set| (format!("{}/", set.label), &set.scores));
        for (prefix, scores) in [(String::new(), &evaluation.scores)].into_iter().chain(sets) {
            figures.insert(format!("{prefix}score"), scores.score.into());
            figures.insert(format!("{prefix}pass_at_1"), scores.pass_at_1.into());
            figures
                .insert(format!("{prefix}reward"), scores.reward.map(|reward| reward.mean).into());
        }
        curves.add(&format!("eval-{stage}"), step, &figures)
    }

    fn write_submission(&self, results: &TaskResults, folder: &Path) -> Result<()> {
        let mut submission = Submission::default();
        let originals =
            self.sets.iter().zip(&results.sets).filter(|(set, _)| set.copy_of.is_none());
        for (task, result) in originals.flat_map(|(set, results)| set.tasks.iter().zip(results)) {
            let Some(task) = task.puzzle() else { continue };
            let first = submission.guesses.entry(task.id.clone()).or_insert(result.guesses.clone());
            if *first != result.guesses {
                let (id, progress) = (&task.id, self.run.progress);
                progress.warn(format!("two tasks are called {id}; the submission has the first"));
            }
        }
        if submission.guesses.is_empty() {
            return Ok(());
        }
        submission.write(&folder.join("submission.json"))
    }
}

/// Fails if any checkpoint is named. Their scores have been stored and shown, marked as incomplete.
pub(super) fn check_complete(incomplete: &[String]) -> Result<()> {
    if incomplete.is_empty() {
        return Ok(());
    }
    let names = incomplete.join(", ");
    let message =
        format!("the evaluation of {names} is incomplete, as some episodes could not be played");
    Err(failure(message, "run the command again to play only those"))
}
