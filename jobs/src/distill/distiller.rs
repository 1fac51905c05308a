//! What every distillation needs, whoever plays: the tasks, their environments and the output files.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input};
use arc_envs::EnvTask;
use arc_rollout::{Budget, BuiltInTeacher, episode_seed};
use arc_runfolder::{Lock, RunFolder};
use arc_settings::DistillSettings;
use serde_json::{Map, Value, json};

use super::collector::{CollectionGoal, TraceCollector, Yield};
use crate::datasets::Datasets;
use crate::environments::Environments;
use crate::job::Job;
use crate::teachers::Teachers;

pub(super) struct Distiller<'a> {
    pub(super) job: &'a Job,
    pub(super) settings: &'a DistillSettings,
    pub(super) run: RunFolder<'a>,
    /// Shuffled by the run's seed, so that the first few are a fair sample, and the same each time.
    pub(super) tasks: Vec<EnvTask>,
    pub(super) environments: Environments<'a>,
    pub(super) teachers: Teachers<'a>,
    /// The file of traces.
    out: PathBuf,
}

impl<'a> Distiller<'a> {
    pub(super) fn new(job: &'a Job) -> Result<Self> {
        let run = job.run_folder();
        let out = job.config.distill_out();
        if out.extension().is_none_or(|extension| extension != "jsonl") {
            let message = "`distill.out` must end in .jsonl, as it grows line by line";
            return Err(bad_input(message, "`arc-train traces import` converts it afterwards"));
        }

        let datasets = Datasets::of(job);
        let mut listed = datasets.training_tasks("distill")?;
        datasets.leave_out_reserved(&mut listed)?;
        let mut tasks: Vec<EnvTask> = listed.into_iter().map(|(_, task)| task).collect();
        let environments = Environments::load(job, &tasks)?;
        tasks.sort_by_cached_key(|task| episode_seed(task.id(), &[run.seed()]));

        let settings = &job.config.distill;
        Ok(Self { job, settings, run, tasks, environments, teachers: Teachers::of(job), out })
    }

    /// The goal of making up to `attempts` attempts at each of `tasks`, recorded as the teacher's.
    /// `behaviour` holds the settings that decide the player's replies.
    pub(super) fn goal(
        &self,
        tasks: &[EnvTask],
        attempts: u64,
        behaviour: &Value,
    ) -> CollectionGoal {
        let (teacher, escalation) = self.teachers.settings();
        let teacher_name =
            if self.teachers.is_search() { BuiltInTeacher::NAME } else { &teacher.model };
        let mut metadata = Map::new();
        metadata.insert("teacher".to_owned(), teacher_name.into());

        let mut forced_metadata = Map::new();
        if let Some(escalation) = escalation {
            forced_metadata.insert("escalated_to".to_owned(), json!(escalation.model));
        }
        forced_metadata.insert("forced".to_owned(), true.into());

        let harness = self.job.config.harness_record();
        CollectionGoal {
            task_ids: tasks.iter().map(|task| task.id().to_owned()).collect(),
            attempts,
            traces_per_task: self.settings.traces_per_task,
            min_reward: self.settings.min_reward,
            run_seed: self.run.seed(),
            player: self.player_fingerprint(behaviour, &harness),
            harness,
            metadata,
            forced_metadata,
        }
    }

    /// The fingerprint of everything that decides whether an attempt becomes a trace. Once it
    /// changes, the tasks that still lack traces are attempted again.
    fn player_fingerprint(&self, behaviour: &Value, harness: &Value) -> String {
        let Budget { max_tokens, answer_tokens, max_calls } = self.job.budget;
        let limits = (max_tokens, answer_tokens, max_calls);
        let mut parts = vec![json!([behaviour, harness, limits, self.run.seed()])];
        parts.extend(self.settings.min_reward.map(Value::from));
        parts.extend(self.environments.facts());
        Fingerprint::of(parts.iter().map(Value::to_string))
    }

    /// Opens the files of traces and misses. The locks must be held while the collector is in use.
    pub(super) fn open_collector(
        &self,
        goal: CollectionGoal,
    ) -> Result<(TraceCollector, [Lock; 2])> {
        let locks = [self.run.lock("distilling")?, self.lock_out_file()?];
        let misses = self.run.dir().join("distill/misses.jsonl");
        let collector = TraceCollector::open(goal, &self.out, &misses)?;
        for warning in collector.warnings() {
            self.run.progress.warn(warning);
        }
        Ok((collector, locks))
    }

    /// The run's own lock is not enough, because another run may have the same `distill.out`.
    fn lock_out_file(&self) -> Result<Lock> {
        let out = self.out.canonicalize().or_else(|_| std::path::absolute(&self.out))?;
        let folder = out.parent().unwrap_or(&out);
        let file_name = out.file_name().unwrap_or_default().to_string_lossy();
        self.run.try_lock(folder, &file_name)?.ok_or_else(|| {
            let message = format!("another process is adding to {}", self.out.display());
            bad_input(message, "wait for it, or change `distill.out`")
        })
    }

    /// Tells the user the yield for `task_count` tasks. `earlier_traces` were in the file at the
    /// start. `noun` is what the message calls the new traces.
    pub(super) fn report(
        &self,
        tally: Yield,
        earlier_traces: usize,
        noun: &str,
        task_count: usize,
    ) {
        let Yield { traces, solved, wrong, unfinished, failed, .. } = tally;
        let out = self.out.display();
        let new_traces = traces - earlier_traces;
        self.run.progress.note(format!(
            "{out}: {new_traces} new {noun} and {earlier_traces} earlier ones, for {solved} of \
             {task_count} tasks; {wrong} episodes wrong, {unfinished} unfinished, {failed} lost to \
             failures"
        ));
    }
}
