use std::collections::HashSet;

use anyhow::{Result, ensure};
use arc_datasets::{Attempts, Distillation, Yield};
use arc_files::bad_input;
use arc_puzzles::Task;
use arc_rollout::{FatalError, Game};
use arc_servers::{TeacherApi, Usage};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::faculty::Faculty;
use crate::job::Job;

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
    /// All tasks.
    pub tasks: usize,
    /// The traces that one attempt at each would give.
    pub projected_traces: f64,
    /// What that would cost.
    pub projected_cost: f64,
    /// What `distill.attempts` at each would cost, if all were needed.
    pub projected_most_cost: f64,
}

impl Job {
    /// Collects the teacher's verified traces. Running it again makes only the missing attempts.
    pub fn distill(&self) -> Result<Yield> {
        let tasks = self.distill_tasks()?;
        let (tally, _) = self.collect(&tasks, self.config.distill.attempts, |_, _| ())?;
        let hint = match (tally.wrong, self.config.teacher.api) {
            (0, _) => "raise `episode.max_tokens`, or the teacher's budget",
            (_, TeacherApi::Search) => {
                "the search finds only rules of one or two of its operations"
            }
            _ => "its episodes are in the run's distill/misses.jsonl",
        };
        ensure!(tally.traces > 0, "the teacher solved no task\nhint: {hint}");
        Ok(tally)
    }

    /// Makes the first attempt at `count` random tasks. They count towards a later `distill`.
    pub fn distill_pilot(&self, count: usize) -> Result<DistillPilot> {
        let all = self.distill_tasks()?;
        let tasks = &all[..count.min(all.len())];
        let (found, bill) = self.collect(tasks, 1, |distillation, faculty| {
            let of_pilot = |teacher: &arc_servers::Teacher| {
                let mut sum = Usage::default();
                tasks
                    .iter()
                    .for_each(|task| sum += teacher.usage_of(distillation.game(task, 0).seed));
                sum
            };
            faculty.bill(of_pilot)
        })?;
        ensure!(found.episodes > 0, "no episode of the pilot was finished");
        let ((usage, cost), scale) = (bill, all.len() as f64 / found.episodes as f64);
        let confirmed = found.confirmed();
        Ok(DistillPilot {
            found,
            usage,
            cost,
            tasks: all.len(),
            projected_traces: confirmed as f64 * scale,
            projected_cost: cost * scale,
            projected_most_cost: cost * scale * self.config.distill.attempts as f64,
        })
    }

    /// In an order that is random, so that any start of it is a fair sample, and that stays.
    fn distill_tasks(&self) -> Result<Vec<Task>> {
        if self.config.distill_out().extension().is_none_or(|ending| ending != "jsonl") {
            let hint = "`arc-train traces import` converts it afterwards";
            return Err(bad_input(
                "`distill.out` must end in .jsonl, as it grows line by line",
                hint,
            ));
        }
        let mut tasks = self.training_tasks("distill.tasks", &self.config.distill.tasks)?;
        tasks.sort_by_cached_key(|task| {
            Game::new(&task.id, &task.puzzle, &[self.config.run.seed]).seed
        });
        Ok(tasks)
    }

    fn collect<'a, T>(
        &self,
        tasks: &'a [Task],
        attempts: u64,
        afterwards: impl FnOnce(&Distillation<'a>, &Faculty) -> T,
    ) -> Result<(Yield, T)> {
        let config = &self.config;
        let (out, folder) = (config.distill_out(), config.run.dir.join("distill"));
        let _lock = self.lock("distilling")?;
        let entry = |key: &str, value: Value| (key.to_owned(), value);
        let escalated = config
            .escalation
            .iter()
            .map(|second| entry("escalated_to", second.model.clone().into()));
        let plan = Attempts {
            tasks,
            attempts,
            traces_per_task: config.distill.traces_per_task,
            seed: config.run.seed,
            player: self.teacher_stamp(),
            metadata: Map::from_iter([entry("teacher", self.teacher_name().into())]),
            if_forced: escalated.chain([entry("forced", true.into())]).collect(),
        };
        let mut distillation =
            Distillation::open(plan, config.harness, &out, &folder.join("misses.jsonl"))?;
        let earlier = distillation.tally().traces;
        let games = (0..attempts).flat_map(|attempt| distillation.open_games(attempt));
        let open: HashSet<u64> = games.map(|(_, game)| game.seed).collect();
        let faculty = self.faculty(true, &folder, &|seed| open.contains(&seed))?;
        if !open.is_empty() {
            faculty.examine()?;
            let played = self.attempt(&mut distillation, &faculty, attempts);
            faculty.report();
            match faculty.spent() {
                Some(key) if played.as_ref().is_err_and(|error| error.is::<FatalError>()) => {
                    self.progress.warn(format!("`{key}` is spent; raise it to go on from here"));
                }
                _ => played?,
            }
        }

        let tally @ Yield { traces, solved, wrong, unfinished, failed, .. } = distillation.tally();
        let maker = if config.teacher.api == TeacherApi::Search { " search-made" } else { "" };
        self.progress.note(format!(
            "{}: {} new{maker} traces and {earlier} earlier ones, for {solved} of {} tasks; {wrong} \
             episodes wrong, {unfinished} unfinished, {failed} lost to failures",
            out.display(),
            traces - earlier,
            tasks.len()
        ));
        Ok((tally, afterwards(&distillation, &faculty)))
    }

    fn attempt(
        &self,
        distillation: &mut Distillation,
        faculty: &Faculty,
        attempts: u64,
    ) -> Result<()> {
        let sandbox = self.start_sandbox()?;
        for attempt in 0..attempts {
            let (total, mut done) = (distillation.open_games(attempt).len() as u64, 0);
            if total == 0 {
                continue;
            }
            self.progress.begin(format!("distill, attempt {}", attempt + 1), 0, total);
            faculty.with_policy(None, |teacher| {
                distillation.play(
                    attempt,
                    self.environment(&sandbox),
                    teacher,
                    |game, failure, tally| {
                        if let Some(error) = failure {
                            self.progress.warn(format!(
                                "an episode of {} is left out: {error:#}",
                                game.task_id
                            ));
                        }
                        faculty.forget(game.seed);
                        done += 1;
                        self.progress.advance(done, format!("{} traces", tally.traces));
                    },
                )
            })?;
            self.progress.end();
        }
        Ok(())
    }
}
