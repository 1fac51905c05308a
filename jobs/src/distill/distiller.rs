//! Has the teacher, or the student itself, play the training tasks, and keeps the episodes that the grader confirms.

use arc_data::files::failure;
use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use arc_data::files::{Fingerprint, bad_input};
use arc_envs::EnvTask;
use arc_model::ADAPTER_WEIGHTS;
use arc_rollout::servers::{Teacher, TeacherApi, Usage};
use arc_rollout::{Budget, BuiltInTeacher, FatalError, Trajectory, episode_seed};
use arc_runfolder::{Lock, RunFolder};
use arc_settings::DistillSettings;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::collector::{Collection, TraceCollector, Yield};
use crate::setup::{Environments, Setup, TeacherClients, Teachers, Workers};
use crate::student::{publish, read_adapter_file, start_student};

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
    tasks: Vec<EnvTask>,
    out: PathBuf,
    run: RunFolder<'a>,
    teachers: Teachers<'a>,
    environments: Environments<'a>,
    harness: Value,
}

impl<'a> Distiller<'a> {
    pub(crate) fn new(setup: &'a Setup) -> Result<Self> {
        let (run, settings, out) =
            (setup.run_folder(), &setup.config.distill, setup.config.distill_out());
        if out.extension().is_none_or(|ending| ending != "jsonl") {
            let message = "`distill.out` must end in .jsonl, as it grows line by line";
            return Err(bad_input(message, "`arc-train traces import` converts it afterwards"));
        }
        let mut listed = setup.datasets().training_tasks("distill")?;
        setup.datasets().leave_out_reserved(&mut listed)?;
        let mut tasks: Vec<EnvTask> = listed.into_iter().map(|(_, task)| task).collect();
        let environments = Environments::load(setup.puzzles(), &tasks)?;
        tasks.sort_by_cached_key(|task| episode_seed(task.id(), &[run.seed()]));
        let (teachers, harness) = (setup.teachers(), setup.config.harness_record());
        Ok(Self { settings, tasks, out, run, teachers, environments, harness })
    }

    pub(crate) fn distill(&self) -> Result<Yield> {
        let (tally, _) = self.collect(&self.tasks, self.settings.attempts)?;
        let hint = match (tally.wrong, self.is_search()) {
            (0, _) => "raise `episode.max_tokens`, or the teacher's budget",
            (_, true) => "the search finds only rules of one or two of its operations",
            _ => "its episodes are in the run's distill/misses.jsonl",
        };
        ensure!(tally.traces > 0, failure("the teacher solved no task", hint));
        Ok(tally)
    }

    pub(crate) fn pilot(&self, count: usize) -> Result<DistillPilot> {
        let tasks = &self.tasks[..count.min(self.tasks.len())];
        let (found, clients) = self.collect(tasks, 1)?;
        ensure!(found.episodes > 0, "no episode of the pilot was finished");
        let (usage, cost) = clients.bill(|teacher: &Teacher| {
            let mut sum = Usage::default();
            for task in tasks {
                sum += teacher.usage_of(episode_seed(task.id(), &[self.run.seed(), 0]));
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

    /// With a checkpoint as the teacher.
    pub(crate) fn distill_with(&self, name: &str, workers: Workers) -> Result<Yield> {
        let (Self { settings, run, environments, .. }, config) = (self, workers.config());
        let adapter = run.find_adapter(name)?;
        if let Some(folder) = &adapter {
            run.compare_prompts(folder, &run.open_adapter(folder)?, environments.preambles());
        }
        if config.eval.temperature == 0.0 && settings.attempts > 1 {
            run.progress
                .warn("`eval.temperature` is 0, so each attempt at a task repeats the first");
        }
        let weights = adapter.iter().map(|folder| read_adapter_file(folder, ADAPTER_WEIGHTS));
        let weights = Fingerprint::of(weights.collect::<Result<Vec<_>>>()?);
        let player = json!([weights, config.eval.temperature, config.eval.truncation()]);
        let mut plan = self.collection(&self.tasks, settings.attempts, &player);
        plan.metadata["teacher"] = format!("{} with {name}", workers.model.name()).into();
        plan.if_forced.shift_remove("escalated_to");
        let (mut collector, _locks) = self.open(plan)?;
        let (earlier, tasks) = (collector.tally().traces, environments.builders(&self.tasks)?);
        let (mut student, mut traces) = (None, earlier);
        for attempt in 0..settings.attempts {
            let (specs, mut done) = (collector.open_episodes(attempt, &tasks), 0);
            if specs.is_empty() {
                continue;
            }
            let student = match &mut student {
                Some(student) => student,
                none => none.insert(start_student(workers, *run, adapter.as_deref())?),
            };
            publish(&mut **student, *run, adapter.as_deref())?;
            let progress = run.progress;
            progress.begin(format!("distill, attempt {}", attempt + 1), 0, specs.len() as u64);
            let format = &workers.model.format;
            let take = &mut |index: usize, mut episode: Option<Trajectory>| {
                for segment in episode.iter_mut().flat_map(|episode| &mut episode.segments) {
                    format.record_sampled_turns(&mut segment.conversation, &segment.tokens)?;
                }
                traces += usize::from(collector.add(specs[index].task.id(), attempt, episode)?);
                done += 1;
                progress.advance(done, format!("{traces} traces"));
                Ok(())
            };
            workers.play_student(environments.episodes(), (&mut **student, None), &specs, take)?;
            progress.end();
        }
        let tally = self.report(&collector, earlier, "", self.tasks.len());
        let hint = "raise `distill.attempts`, or use easier tasks; its episodes are in the run's distill/misses.jsonl";
        ensure!(tally.traces > 0, failure(format!("{name} solved no task"), hint));
        Ok(tally)
    }

    fn open(&self, plan: Collection) -> Result<(TraceCollector, [Lock; 2])> {
        let locks = [self.run.lock("distilling")?, self.lock_out()?];
        let misses = self.run.dir().join("distill/misses.jsonl");
        let collector = TraceCollector::open(plan, &self.out, &misses)?;
        collector.warnings().into_iter().for_each(|text| self.run.progress.warn(text));
        Ok((collector, locks))
    }

    fn collect(&self, tasks: &[EnvTask], attempts: u64) -> Result<(Yield, TeacherClients<'a>)> {
        let (progress, folder) = (self.run.progress, self.run.dir().join("distill"));
        let plan = self.collection(tasks, attempts, &json!(self.teachers.behaviours()));
        let (mut distillation, _locks) = self.open(plan)?;
        let earlier = distillation.tally().traces;
        let mut open = HashSet::new();
        for attempt in 0..attempts {
            open.extend(
                distillation
                    .open_tasks(attempt)
                    .into_iter()
                    .map(|place| distillation.seed(place, attempt)),
            );
        }
        let clients = self.teachers.connect(true, &folder, &|seed| open.contains(&seed))?;
        if !open.is_empty() {
            clients.probe()?;
            let played = self.play(&mut distillation, &clients, tasks, attempts);
            clients.report();
            match clients.spent() {
                Some(key) if played.as_ref().is_err_and(|error| error.is::<FatalError>()) => {
                    progress.warn(format!("`{key}` is spent; raise it to go on from here"));
                }
                _ => played?,
            }
        }

        let maker = if self.is_search() { " search-made" } else { "" };
        Ok((self.report(&distillation, earlier, maker, tasks.len()), clients))
    }

    fn report(
        &self,
        collector: &TraceCollector,
        earlier: usize,
        maker: &str,
        tasks: usize,
    ) -> Yield {
        let tally @ Yield { traces, solved, wrong, unfinished, failed, .. } = collector.tally();
        self.run.progress.note(format!(
            "{}: {} new{maker} traces and {earlier} earlier ones, for {solved} of {tasks} tasks; \
             {wrong} episodes wrong, {unfinished} unfinished, {failed} lost to failures",
            self.out.display(),
            traces - earlier,
        ));
        tally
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

    fn collection(&self, tasks: &[EnvTask], attempts: u64, behaviour: &Value) -> Collection {
        let ((teacher, escalation), seed) = (self.teachers.settings(), self.run.seed());
        let Budget { max_tokens, answer_tokens, max_calls } = self.environments.episodes().budget;
        let limits = (max_tokens, answer_tokens, max_calls);
        let mut player = vec![json!([behaviour, self.harness, limits, seed])];
        player.extend(self.settings.min_reward.map(Value::from));
        let facts = self.environments.facts();
        let entry = |key: &str, value: Value| (key.to_owned(), value);
        let name = if self.is_search() { BuiltInTeacher::NAME } else { &teacher.model };
        let escalated = escalation.map(|second| entry("escalated_to", json!(second.model)));
        Collection {
            task_ids: tasks.iter().map(|task| task.id().clone()).collect(),
            attempts,
            traces_per_task: self.settings.traces_per_task,
            min_reward: self.settings.min_reward,
            seed,
            player: Fingerprint::of(player.iter().chain(&facts).map(Value::to_string)),
            harness: self.harness.clone(),
            metadata: Map::from_iter([entry("teacher", name.into())]),
            if_forced: escalated.into_iter().chain([entry("forced", true.into())]).collect(),
        }
    }

    fn play(
        &self,
        distillation: &mut TraceCollector,
        clients: &TeacherClients,
        tasks: &[EnvTask],
        attempts: u64,
    ) -> Result<()> {
        let (builders, progress) = (self.environments.builders(tasks)?, self.run.progress);
        let playing = (self.environments.episodes(), &builders[..]);
        for attempt in 0..attempts {
            let (total, mut done) = (distillation.open_tasks(attempt).len() as u64, 0);
            if total == 0 {
                continue;
            }
            progress.begin(format!("distill, attempt {}", attempt + 1), 0, total);
            clients.with_policy(None, |teacher| {
                distillation.play(attempt, playing, teacher, |(place, seed), failure, tally| {
                    if let Some(error) = failure {
                        let id = tasks[place].id();
                        progress.warn(format!("an episode of {id} is left out: {error:#}"));
                    }
                    clients.forget(seed);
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
