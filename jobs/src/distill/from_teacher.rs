//! Distillation from the config's `[teacher]`, and the pilot that estimates its yield and cost.

use anyhow::{Result, ensure};
use arc_data::files::failure;
use arc_envs::EnvTask;
use arc_rollout::servers::{Teacher, Usage};
use arc_rollout::{EpisodeList, EpisodePool, FailureShare, FatalError, episode_seed};
use serde::Serialize;
use serde_json::json;

use super::collector::{TraceCollector, Yield};
use super::distiller::Distiller;
use crate::teachers::TeacherClients;

/// The result of one attempt at a sample of the tasks, and a projection to all tasks.
#[derive(Clone, Debug, Serialize)]
pub struct DistillPilot {
    /// The yield on the sample.
    #[serde(flatten)]
    pub found: Yield,
    /// What the sample's episodes took, in the teacher's tokens.
    #[serde(flatten)]
    pub usage: Usage,
    /// The cost of `usage` at the config's prices.
    pub cost: f64,
    /// The number of all tasks.
    pub tasks: usize,
    /// The traces that one attempt at every task would give.
    pub projected_traces: f64,
    /// The cost of one attempt at every task.
    pub projected_cost: f64,
    /// The cost if every task needed all of its `distill.attempts`.
    pub projected_most_cost: f64,
}

impl<'a> Distiller<'a> {
    pub(super) fn distill_teacher(&self) -> Result<Yield> {
        let (tally, _) = self.collect(&self.tasks, self.settings.attempts)?;
        if tally.traces > 0 {
            return Ok(tally);
        }

        let hint = if tally.wrong == 0 {
            "raise `episode.max_tokens`, or the teacher's budget"
        } else if self.teachers.is_search() {
            "the search finds only rules of one or two of its operations"
        } else {
            "its episodes are in the run's distill/misses.jsonl"
        };
        Err(failure("the teacher solved no task", hint))
    }

    pub(super) fn pilot(&self, count: usize) -> Result<DistillPilot> {
        let sample = &self.tasks[..count.min(self.tasks.len())];
        let (found, clients) = self.collect(sample, 1)?;
        ensure!(found.episodes > 0, "no episode of the pilot was finished");

        // Only the first attempts at the sample are billed, whatever else the teacher has played.
        let (usage, cost) = clients.bill(|teacher: &Teacher| {
            let mut usage = Usage::default();
            for task in sample {
                usage += teacher.usage_of(episode_seed(task.id(), &[self.run.seed(), 0]));
            }
            usage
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

    /// Makes the missing attempts at `tasks`. The clients are returned for their record of usage.
    fn collect(&self, tasks: &[EnvTask], attempts: u64) -> Result<(Yield, TeacherClients<'a>)> {
        let goal = self.goal(tasks, attempts, &json!(self.teachers.behaviours()));
        let (mut collector, _locks) = self.open_collector(goal)?;
        let earlier_traces = collector.tally().traces;

        let open_seeds = collector.open_seeds();
        let folder = self.run.dir().join("distill");
        let clients = self.teachers.connect(true, &folder, &|seed| open_seeds.contains(&seed))?;

        if !open_seeds.is_empty() {
            clients.probe()?;
            let played = self.play_attempts(&mut collector, &clients, tasks, attempts);
            clients.report();

            // A spent budget is the stop that the user asked for, and not an error.
            let was_stopped = played.as_ref().is_err_and(|error| error.is::<FatalError>());
            match clients.spent() {
                Some(key) if was_stopped => {
                    self.run
                        .progress
                        .warn(format!("`{key}` is spent; raise it to go on from here"));
                }
                _ => played?,
            }
        }

        let tally = collector.tally();
        let noun = if self.teachers.is_search() { "search-made traces" } else { "traces" };
        self.report(tally, earlier_traces, noun, tasks.len());
        Ok((tally, clients))
    }

    /// Plays one round for each attempt number. A round has only the tasks that still lack traces.
    fn play_attempts(
        &self,
        collector: &mut TraceCollector,
        clients: &TeacherClients,
        tasks: &[EnvTask],
        attempts: u64,
    ) -> Result<()> {
        let progress = self.run.progress;
        let builders = self.environments.builders(tasks)?;
        for attempt in 0..attempts {
            let specs = collector.open_episodes(attempt, &builders);
            if specs.is_empty() {
                continue;
            }
            let so_far = collector.tally();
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
                let is_trace = collector.add(spec.task.id(), attempt, episode)?;
                clients.forget(spec.start.seed);
                traces += usize::from(is_trace);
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
}
