//! Has the teacher play the training tasks, and keeps the episodes that the grader confirms.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use arc_datasets::{Attempts, Distillation, SearchTeacher, Yield};
use arc_files::{Fingerprint, bad_input};
use arc_puzzles::Task;
use arc_rollout::{Budget, FatalError, episode_seed};
use arc_runfolder::{Lock, RunFolder};
use arc_servers::{Teacher, TeacherApi, Usage};
use arc_settings::DistillSettings;
use arc_setup::{Puzzles, Setup, TeacherClients, Teachers};
use serde::Serialize;
use serde_json::{Map, Value, json};

/// What one attempt at some of the tasks gave, and what that suggests for all.
#[derive(Clone, Debug, Serialize)]
pub struct DistillPilot {
    /// Of the pilot's tasks.
    #[serde(flatten)]
    pub found: Yield,
    /// What they took, in the teacher's tokens.
    #[serde(flatten)]
    pub usage: Usage,
    /// At the config's prices.
    pub cost: f64,
    pub tasks: usize,
    /// The traces that one attempt at each would give.
    pub projected_traces: f64,
    pub projected_cost: f64,
    /// What `distill.attempts` at each would cost, if all were needed.
    pub projected_most_cost: f64,
}

pub(crate) struct Distiller<'a> {
    settings: &'a DistillSettings,
    /// In an order that is random, so that any start of it is a fair sample, and that stays.
    tasks: Vec<Task>,
    out: PathBuf,
    run: RunFolder<'a>,
    teachers: Teachers<'a>,
    puzzles: Puzzles<'a>,
}

impl<'a> Distiller<'a> {
    pub(crate) fn new(setup: &'a Setup) -> Result<Self> {
        let (run, settings, out) =
            (RunFolder::of(setup), &setup.config.distill, setup.config.distill_out());
        if out.extension().is_none_or(|ending| ending != "jsonl") {
            let message = "`distill.out` must end in .jsonl, as it grows line by line";
            return Err(bad_input(message, "`arc-train traces import` converts it afterwards"));
        }
        let mut tasks = setup.datasets().training_tasks("distill.tasks", &settings.tasks)?;
        tasks.sort_by_cached_key(|task| episode_seed(&task.id, &[run.seed()]));
        Ok(Self { settings, tasks, out, run, teachers: setup.teachers(), puzzles: setup.puzzles() })
    }

    pub(crate) fn distill(&self) -> Result<Yield> {
        let (tally, _) = self.collect(&self.tasks, self.settings.attempts)?;
        let hint = match (tally.wrong, self.is_search()) {
            (0, _) => "raise `episode.max_tokens`, or the teacher's budget",
            (_, true) => "the search finds only rules of one or two of its operations",
            _ => "its episodes are in the run's distill/misses.jsonl",
        };
        ensure!(tally.traces > 0, "the teacher solved no task\nhint: {hint}");
        Ok(tally)
    }

    pub(crate) fn pilot(&self, count: usize) -> Result<DistillPilot> {
        let tasks = &self.tasks[..count.min(self.tasks.len())];
        let (found, clients) = self.collect(tasks, 1)?;
        ensure!(found.episodes > 0, "no episode of the pilot was finished");
        let (usage, cost) = clients.bill(|teacher: &Teacher| {
            let mut sum = Usage::default();
            for task in tasks {
                sum += teacher.usage_of(episode_seed(&task.id, &[self.run.seed(), 0]));
            }
            sum
        });
        let scale = self.tasks.len() as f64 / found.episodes as f64;
        Ok(DistillPilot {
            found,
            usage,
            cost,
            tasks: self.tasks.len(),
            projected_traces: found.confirmed() as f64 * scale,
            projected_cost: cost * scale,
            projected_most_cost: cost * scale * self.settings.attempts as f64,
        })
    }

    fn collect(&self, tasks: &[Task], attempts: u64) -> Result<(Yield, TeacherClients<'a>)> {
        let (progress, folder) = (self.run.progress, self.run.dir().join("distill"));
        let _lock = self.run.lock("distilling")?;
        let _of_out = self.lock_out()?;
        let (plan, harness) = (self.plan(tasks, attempts), self.puzzles.settings().0);
        let mut distillation =
            Distillation::open(plan, harness, &self.out, &folder.join("misses.jsonl"))?;
        distillation.warnings().into_iter().for_each(|text| progress.warn(text));
        let earlier = distillation.tally().traces;
        let open = (0..attempts).flat_map(|attempt| distillation.open_games(attempt));
        let open: HashSet<u64> = open.map(|(_, episode)| episode.seed).collect();
        let clients = self.teachers.connect(true, &folder, &|seed| open.contains(&seed))?;
        if !open.is_empty() {
            clients.probe()?;
            let played = self.play(&mut distillation, &clients, attempts);
            clients.report();
            match clients.spent() {
                Some(key) if played.as_ref().is_err_and(|error| error.is::<FatalError>()) => {
                    progress.warn(format!("`{key}` is spent; raise it to go on from here"));
                }
                _ => played?,
            }
        }

        let tally @ Yield { traces, solved, wrong, unfinished, failed, .. } = distillation.tally();
        let maker = if self.is_search() { " search-made" } else { "" };
        progress.note(format!(
            "{}: {} new{maker} traces and {earlier} earlier ones, for {solved} of {} tasks; {wrong} \
             episodes wrong, {unfinished} unfinished, {failed} lost to failures",
            self.out.display(),
            traces - earlier,
            tasks.len()
        ));
        Ok((tally, clients))
    }

    /// Another run may have the same file.
    fn lock_out(&self) -> Result<Lock> {
        let out = self.out.canonicalize().or_else(|_| std::path::absolute(&self.out))?;
        let (folder, name) = (out.parent().unwrap_or(&out), out.file_name().unwrap_or_default());
        self.run.try_lock(folder, &name.to_string_lossy())?.ok_or_else(|| {
            let message = format!("another process is adding to {}", self.out.display());
            bad_input(message, "wait for it, or change `distill.out`")
        })
    }

    fn plan<'t>(&self, tasks: &'t [Task], attempts: u64) -> Attempts<'t> {
        let ((teacher, escalation), seed) = (self.teachers.settings(), self.run.seed());
        let Budget { max_tokens, answer_tokens, max_calls } = self.puzzles.budget;
        let (harness, limits) =
            (self.puzzles.settings().0.record(), (max_tokens, answer_tokens, max_calls));
        let player = json!([self.teachers.behaviours(), harness, limits, seed]);
        let player = Fingerprint::of([player.to_string()]);
        let entry = |key: &str, value: Value| (key.to_owned(), value);
        let name = if self.is_search() { SearchTeacher::NAME } else { &teacher.model };
        let metadata = Map::from_iter([entry("teacher", name.into())]);
        let escalated = escalation.map(|second| entry("escalated_to", json!(second.model)));
        let if_forced = escalated.into_iter().chain([entry("forced", true.into())]).collect();
        let traces_per_task = self.settings.traces_per_task;
        Attempts { tasks, attempts, traces_per_task, seed, player, metadata, if_forced }
    }

    fn play(
        &self,
        distillation: &mut Distillation,
        clients: &TeacherClients,
        attempts: u64,
    ) -> Result<()> {
        let (sandbox, progress) = (self.puzzles.start_sandbox(&[])?, self.run.progress);
        let runner = self.puzzles.runner(&sandbox);
        for attempt in 0..attempts {
            let (total, mut done) = (distillation.open_games(attempt).len() as u64, 0);
            if total == 0 {
                continue;
            }
            progress.begin(format!("distill, attempt {}", attempt + 1), 0, total);
            clients.with_policy(None, |teacher| {
                distillation.play(attempt, runner, teacher, |episode, failure, tally| {
                    if let Some(error) = failure {
                        let id = episode.task_id;
                        progress.warn(format!("an episode of {id} is left out: {error:#}"));
                    }
                    clients.forget(episode.seed);
                    done += 1;
                    progress.advance(done, format!("{} traces", tally.traces));
                })
            })?;
            progress.end();
        }
        Ok(())
    }

    fn is_search(&self) -> bool {
        self.teachers.settings().0.api == TeacherApi::Search
    }
}
