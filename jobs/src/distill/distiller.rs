//! Has the teacher, or the student itself, play the training tasks, and keeps the episodes that the grader confirms.

use crate::datasets::Datasets;
use arc_data::files::failure;
use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use arc_data::files::{Fingerprint, bad_input};
use arc_envs::EnvTask;
use arc_model::ADAPTER_WEIGHTS;
use arc_rollout::servers::{Teacher, TeacherApi, Usage};
use arc_rollout::{
    Budget, BuiltInTeacher, EpisodeList, EpisodePool, FailureShare, FatalError, episode_seed,
};
use arc_runfolder::{Lock, RunFolder, TEACHER};
use arc_settings::DistillSettings;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::collector::{Collection, TraceCollector, Yield};
use crate::environments::Environments;
use crate::inference::{publish, read_adapter_file, start_student};
use crate::job::Job;
use crate::teachers::TeacherClients;
use crate::teachers::Teachers;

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

/// Collects the verified traces of the teacher, or of a `checkpoint` that is its own teacher and samples
/// as `[eval]` says. Running it again makes only the missing attempts.
pub fn distill(job: &Job, checkpoint: Option<&str>) -> Result<Yield> {
    let run = job.run_folder();
    let student = checkpoint.map(|name| run.resolve(name)).transpose()?;
    run.logged("distill", || match student.as_deref() {
        None | Some(TEACHER) => Distiller::new(job)?.distill(),
        Some(name) => Distiller::new(job)?.distill_with(name),
    })
}

/// Makes the first attempt at `count` random tasks. They count towards a later [`distill`].
pub fn distill_pilot(job: &Job, count: usize) -> Result<DistillPilot> {
    job.run_folder().logged("distill", || Distiller::new(job)?.pilot(count))
}

struct Distiller<'a> {
    job: &'a Job,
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
    fn new(job: &'a Job) -> Result<Self> {
        let run = job.run_folder();
        let settings = &job.config.distill;
        let out = job.config.distill_out();
        if out.extension().is_none_or(|ending| ending != "jsonl") {
            let message = "`distill.out` must end in .jsonl, as it grows line by line";
            return Err(bad_input(message, "`arc-train traces import` converts it afterwards"));
        }
        let datasets = Datasets::of(job);
        let mut listed = datasets.training_tasks("distill")?;
        datasets.leave_out_reserved(&mut listed)?;
        let mut tasks: Vec<EnvTask> = listed.into_iter().map(|(_, task)| task).collect();
        let environments = Environments::load(job, &tasks)?;
        tasks.sort_by_cached_key(|task| episode_seed(task.id(), &[run.seed()]));
        let teachers = Teachers::of(job);
        let harness = job.config.harness_record();
        Ok(Self { job, settings, tasks, out, run, teachers, environments, harness })
    }

    fn distill(&self) -> Result<Yield> {
        let (tally, _) = self.collect(&self.tasks, self.settings.attempts)?;
        let hint = match (tally.wrong, self.is_search()) {
            (0, _) => "raise `episode.max_tokens`, or the teacher's budget",
            (_, true) => "the search finds only rules of one or two of its operations",
            _ => "its episodes are in the run's distill/misses.jsonl",
        };
        ensure!(tally.traces > 0, failure("the teacher solved no task", hint));
        Ok(tally)
    }

    fn pilot(&self, count: usize) -> Result<DistillPilot> {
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
    fn distill_with(&self, name: &str) -> Result<Yield> {
        let Self { job, settings, run, environments, .. } = self;
        let config = &job.config;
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
        plan.metadata["teacher"] = format!("{} with {name}", job.model.name()).into();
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
                none => none.insert(start_student(job, adapter.as_deref())?),
            };
            publish(&mut **student, *run, adapter.as_deref())?;
            let progress = run.progress;
            progress.begin(format!("distill, attempt {}", attempt + 1), 0, specs.len() as u64);
            let format = &job.model.format;
            let list = EpisodeList::new(&specs, |index, mut episode| {
                for segment in episode.iter_mut().flat_map(|episode| &mut episode.segments) {
                    format.record_sampled_turns(&mut segment.conversation, &segment.tokens)?;
                }
                traces += usize::from(collector.add(specs[index].task.id(), attempt, episode)?);
                done += 1;
                progress.advance(done, format!("{traces} traces"));
                Ok(())
            });
            let failures = FailureShare::new(specs.len());
            student.play(&EpisodePool::new(
                &list,
                environments.episodes(),
                failures,
                progress.warner(),
            ))?;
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
            task_ids: tasks.iter().map(|task| task.id().to_owned()).collect(),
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
        for attempt in 0..attempts {
            let specs = distillation.open_episodes(attempt, &builders);
            if specs.is_empty() {
                continue;
            }
            let so_far = distillation.tally();
            let failures = if so_far.episodes > 0 {
                FailureShare::after_successes(specs.len())
            } else {
                FailureShare::new(specs.len())
            };

            progress.begin(format!("distill, attempt {}", attempt + 1), 0, specs.len() as u64);
            let mut traces = so_far.traces;
            let mut done = 0;
            let list = EpisodeList::new(&specs, |index, episode| {
                let spec = specs[index];
                traces += usize::from(distillation.add(spec.task.id(), attempt, episode)?);
                clients.forget(spec.start.seed);
                done += 1;
                progress.advance(done, format!("{traces} traces"));
                Ok(())
            });
            let episodes = self.environments.episodes();
            clients.play(EpisodePool::new(&list, episodes, failures, progress.warner()), None)?;
            progress.end();
        }
        Ok(())
    }

    fn is_search(&self) -> bool {
        self.teachers.settings().0.api == TeacherApi::Search
    }
}
