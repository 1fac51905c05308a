//! Multi-turn GRPO: sample groups of episodes, and move towards the better ones of each group.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use arc_files::{Fingerprint, bad_input};
use arc_model::{ADAPTER_WEIGHTS, Adapter};
use arc_puzzles::{Task, fingerprint};
use arc_rollout::{Environment, Game};
use arc_trainer::{Sample, Schedule, Trainer, Update};
use serde_json::json;

use crate::groups::Groups;
use crate::job::Job;
use crate::order::Order;
use crate::sampling::Student;
use crate::stage::{Position, Stage};

impl Job {
    /// Trains, or resumes training, the run's RL adapter.
    pub fn rl(&self) -> Result<()> {
        let (run, settings) = (&self.config.run, &self.config.rl);
        let start = self.find_adapter(&settings.start_from)?;
        let tasks = self.playable_tasks()?;
        self.episodes_at_once()?;
        let start_weights = start.as_ref().map(|folder| fs::read(folder.join(ADAPTER_WEIGHTS)));
        let inputs = json!({
            "data": fingerprint(&tasks),
            "seed": run.seed,
            "harness": self.config.harness,
            "starting adapter": Fingerprint::of(start_weights.and_then(Result::ok)),
        });
        let mut stage = Stage::open(self, "rl", &inputs, self.config.harness.record())?;
        stage.record_tasks(&tasks)?;
        let sandbox = self.start_sandbox()?;
        let decoder = self.load_decoder()?;
        let mut trainer = stage.trainer(&decoder, || match &start {
            Some(folder) => self.load_adapter(folder, &decoder),
            None => Ok(Adapter::new(&decoder, self.config.lora, run.seed)),
        })?;

        let (learning_rate, warmup, decay) =
            (settings.learning_rate, settings.warmup, settings.decay);
        let schedule = Schedule { learning_rate, warmup, decay, steps: settings.steps };
        self.progress.begin("rl", stage.position.step.min(settings.steps), settings.steps);
        for step in stage.position.step + 1..=settings.steps {
            let started = Instant::now();
            let student =
                Student { decoder: &decoder, adapter: Some(trainer.adapter()), temperature: 1.0 };
            let groups = self.sample_groups(
                self.environment(&sandbox),
                student,
                &tasks,
                &mut stage.position,
            )?;
            let sampling_seconds = started.elapsed().as_secs_f64();
            let batches = groups.batches(settings.updates, settings.scaling);
            let update = self.learn(&mut trainer, batches, schedule.at(step))?;

            let played = groups.metrics();
            stage.position.step = step;
            groups.save(&stage.folder.join(format!("episodes/step-{step:06}.jsonl")))?;
            let seconds = started.elapsed().as_secs_f64();
            let timing = json!({"sampling_seconds": sampling_seconds, "seconds": seconds});
            stage.log(schedule.at(step), &[json!(update), json!(played), timing])?;
            let (reward, mixed, all) = (played.reward, played.mixed_groups, played.groups);
            self.progress
                .advance(step, format!("reward {reward:.2}, {mixed} of {all} groups mixed"));
            if trainer.updates() > 0
                && (step % settings.checkpoint_every == 0 || step == settings.steps)
            {
                stage.checkpoint(&trainer)?;
            }
        }
        self.progress.end();
        ensure!(
            trainer.updates() > 0,
            "there was nothing to reinforce: in every group, all episodes had the same reward\n\
             hint: if all fail, a cold start with `sft` is the remedy; \
             if all succeed, use harder tasks"
        );
        stage.finish(&trainer)
    }

    /// Plays groups until enough are mixed, or the refills are used up.
    fn sample_groups(
        &self,
        environment: Environment,
        student: Student,
        tasks: &[Task],
        position: &mut Position,
    ) -> Result<Groups> {
        let (seed, settings) = (self.config.run.seed, &self.config.rl);
        let mut order = Order::new(tasks.len(), seed);
        let mut groups = Groups::default();
        for _ in 0..=settings.refills {
            let missing = (settings.groups - groups.mixed_count()) as u64;
            if missing == 0 {
                break;
            }
            let (mut drawn, mut games) = (Vec::new(), Vec::new());
            for draw in position.tasks_drawn..position.tasks_drawn + missing {
                let task = &tasks[order.at(draw)];
                drawn.push(task);
                games.extend(
                    (0..settings.group_size as u64)
                        .map(|i| Game::new(&task.id, &task.puzzle, &[seed, draw, i])),
                );
            }
            position.tasks_drawn += missing;

            let mut episodes = vec![None; games.len()];
            self.play(environment, student, &games, |index, episode| {
                episodes[index] = episode;
                Ok(())
            })?;
            for (task, group) in drawn.iter().zip(episodes.chunks_mut(settings.group_size)) {
                groups.push(task, group.iter_mut().map(Option::take));
            }
        }
        Ok(groups)
    }

    /// One update for each batch. Returns their figures, averaged by trained tokens.
    fn learn(
        &self,
        trainer: &mut Trainer,
        mut batches: Vec<Vec<Sample>>,
        rate: f64,
    ) -> Result<Update> {
        // The ratio is to the policy that sampled. For the first batch, that is the present one.
        for sample in batches.iter_mut().skip(1).flatten() {
            let old_logprobs = trainer.logprobs(sample)?;
            if let Some(reinforcement) = &mut sample.reinforcement {
                reinforcement.old_logprobs = Some(old_logprobs);
            }
        }
        let updates = batches.iter().map(|batch| trainer.update(batch, &self.config.rl.clip, rate));
        Ok(Update::mean(&updates.collect::<Result<Vec<_>>>()?))
    }

    fn playable_tasks(&self) -> Result<Vec<Task>> {
        let all = self.training_tasks("rl.tasks", &self.config.rl.tasks)?;
        let (count, lengths) =
            (all.len(), self.prompt_lengths(all.iter().map(|task| &task.puzzle).collect())?);
        let playable =
            all.into_iter().zip(lengths).filter(|(_, length)| self.budget.admits(*length));
        let mut tasks: Vec<Task> = playable.map(|(task, _)| task).collect();
        if tasks.is_empty() {
            let message =
                format!("none of the {count} tasks has a prompt that leaves room for an answer");
            return Err(bad_input(message, "raise `episode.max_tokens`"));
        }
        if tasks.len() < count {
            let skipped = count - tasks.len();
            self.progress.warn(format!(
                "{skipped} of {count} tasks are skipped: their prompts are too long"
            ));
        }
        // As the fingerprint ignores the order of the tasks, so must the draws.
        tasks.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(tasks)
    }
}
