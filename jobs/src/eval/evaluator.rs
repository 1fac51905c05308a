//! The evaluation loop: play what a checkpoint lacks, score it, and store the result.

use std::path::Path;

use anyhow::Result;
use arc_files::{Fingerprint, bad_input, sha256_of, write_json};
use arc_model::ADAPTER_WEIGHTS;
use arc_rewards::Submission;
use arc_runfolder::{Curves, RESULT, RunFolder, TEACHER, TrainedOn, read_unless_damaged};
use arc_settings::EvalSettings;
use arc_setup::Setup;
use serde_json::{Map, Value, json};

use super::other_run::read_other_run;
use super::report::Evaluation;
use super::scores::TaskResults;
use super::sets::{Set, eval_sets};
use super::strategies::score_strategies;
use crate::eval_sampler::EvalSampler;
use crate::journal::Journal;
use crate::strategy::{Plan, Records};

pub(crate) struct Evaluator<'a> {
    pub(super) run: RunFolder<'a>,
    settings: &'a EvalSettings,
    sets: Vec<Set>,
    plans: Vec<Plan>,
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

impl<'a> Evaluator<'a> {
    pub(crate) fn new(setup: &'a Setup) -> Result<Self> {
        let (run, settings) = (RunFolder::of(setup), &setup.config.eval);
        let plans = settings.strategies.iter().map(|&own| Plan::for_eval(&setup.config, own));
        let plans = plans.collect::<Result<_>>()?;
        let sets = eval_sets(&setup.config, setup.datasets())?;
        let sampler = EvalSampler::new(setup, sets.iter().flat_map(|set| &set.tasks))?;
        Ok(Self {
            run,
            settings,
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
        Ok(self.other_run.insert(results).summarise(&self.sets, &TrainedOn::default(), None))
    }

    pub(crate) fn evaluate_all(
        mut self,
        names: &[String],
        mut take: impl FnMut(Evaluation) -> Result<()>,
    ) -> Result<()> {
        names.iter().try_for_each(|name| match self.evaluate(name)? {
            Outcome::New(evaluation) | Outcome::Known(evaluation) => take(evaluation),
            Outcome::Busy => {
                Err(bad_input(format!("another process is evaluating {name}"), "wait for it"))
            }
        })
    }

    pub(super) fn evaluate(&mut self, name: &str) -> Result<Outcome> {
        let Self { run, settings, .. } = *self;
        let (adapter, folder) = (run.adapter_of(name)?, run.results_of(name));
        run.check_model_of(adapter.as_deref())?;
        let Some(_lock) = run.try_lock(&folder, "evaluating")? else { return Ok(Outcome::Busy) };
        let mut journal =
            Journal::open(run, &folder, self.sampler.fingerprint(name, adapter.as_deref())?)?;
        self.sampler.play_missing(
            name,
            adapter.as_deref(),
            (&self.sets, settings.samples),
            &mut journal,
        )?;

        let results = TaskResults::of(name, &self.sets, &journal.episodes, settings);
        let before = self.other_run.as_ref().or(self.previous.as_ref());
        let mut evaluation = results.summarise(&self.sets, &run.trained_on(name)?, before);
        for (place, set) in evaluation.sets.iter_mut().enumerate() {
            let at_equal_tokens =
                || results.at_equal_tokens(place, self.other_run.as_ref()?, place);
            set.at_equal_tokens = set.at_equal_tokens.take().or_else(at_equal_tokens);
        }
        self.write_submission(&results, &folder)?;
        self.add_strategies(&mut evaluation, &journal)?;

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
        (result["player"], result["model"]) =
            (policy.into(), self.sampler.workers.model.name().into());
        result["seed"] = run.seed().into();
        let weights = adapter.map(|folder| sha256_of(&folder.join(ADAPTER_WEIGHTS)));
        result["adapter_sha256"] = weights.transpose()?.into();
        if name == TEACHER {
            let teacher = json!(self.sampler.workers.config().teacher_name());
            result["student"] = result["model"].take();
            (line["model"], result["model"]) = (teacher.clone(), teacher);
        }
        for place in 0..self.sets.len() {
            result["sets"][place]["task_scores"] = results.by_task(place);
        }
        self.previous = Some(results);
        let path = folder.join(RESULT);
        if read_unless_damaged::<Value>(&path)?.is_ok_and(|stored| stored["method"] == method) {
            return Ok(Outcome::Known(evaluation));
        }
        (line["method"], result["method"]) = (method.clone(), method);
        run.open_log(&run.dir().join("eval/metrics.jsonl"))?.append(&line)?;
        write_json(&path, &result)?;
        self.plot(&evaluation)?;
        Ok(Outcome::New(evaluation))
    }

    /// Their episodes are kept apart from those of `journal`, which they use too.
    fn add_strategies(&mut self, evaluation: &mut Evaluation, journal: &Journal) -> Result<()> {
        if self.plans.is_empty() {
            return Ok(());
        }
        let mut own =
            Journal::open(self.run, &journal.folder.join("strategies"), journal.policy.clone())?;
        own.episodes.extend(&journal.episodes);
        let mut records = Records::open(self.run, self.sampler.workers.config(), own)?;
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
