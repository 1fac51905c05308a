//! Multi-turn RL: sample groups of episodes, and move towards the better ones of each group.

mod arena;
mod curriculum;
mod groups;
mod judge;
mod learner;
mod pilot;
mod probe;
mod rollouts;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use arc_files::Fingerprint;
use arc_model::{ADAPTER_WEIGHTS, Adapter, Decoder, LoraSettings};
use arc_puzzles::fingerprint;
use arc_trainer::Schedule;
use serde_json::json;

use self::arena::Arena;
pub(crate) use self::curriculum::Curriculum;
use self::groups::GroupMetrics;
use self::learner::Learner;
pub use self::pilot::Pilot;
use crate::job::Job;
use crate::stage::{Stage, Step};

impl Job {
    /// Trains, or resumes training, the run's RL adapter.
    pub fn rl(&self) -> Result<()> {
        let (run, settings) = (&self.config.run, &self.config.rl);
        let start = Start::of(self)?;
        let (tasks, shaper) = (self.playable_tasks()?, self.load_shaper()?);
        let inputs = json!({
            "data": fingerprint(&tasks),
            "seed": run.seed,
            "harness": self.config.harness,
            "starting adapter": start.fingerprint(),
        });
        let mut stage = Stage::open(self, "rl", &inputs, self.config.harness.record())?;
        stage.record_tasks(&tasks)?;
        let sandbox = self.start_sandbox()?;
        let fleet = self.start_fleet(start.lora()?)?;
        let decoder = self.load_decoder()?;
        let mut trainer = stage.trainer(&decoder, || start.adapter(&decoder))?;
        let learner = Learner::new(self, self.workers(&decoder), || start.adapter(&decoder))?;
        let environment = self.environment(&sandbox);
        let arena = Arena { job: self, environment, tasks: &tasks, shaper: shaper.as_ref() };

        let (learning_rate, warmup, decay) =
            (settings.learning_rate, settings.warmup, settings.decay);
        let schedule = Schedule { learning_rate, warmup, decay, steps: settings.steps };
        let episodes = stage.folder.join("episodes");
        let throughput = self.throughput(trainer.adapter().settings());
        let mut fruitless = Fruitless::default();
        arena.with_rollouts(learner.workers, &fleet, settings.steps, |rollouts| {
            stage.run(&mut trainer, schedule, settings.checkpoint_every, |trainer, position| {
                let (step, started) = (position.step, Instant::now());
                let (groups, staleness) = rollouts.next(step, trainer, &position.curriculum)?;
                let sampling_seconds = started.elapsed().as_secs_f64();
                groups.save(&episodes.join(format!("step-{step:06}.jsonl")))?;
                let played = groups.metrics();
                if step == 1 {
                    self.progress.note(format!("first step: {}", played.summary()));
                }
                fruitless.note(&played, trainer.updates());
                ensure!(fruitless.steps < settings.patience, fruitless.account());

                let (batches, started) = (groups.batches(settings), Instant::now());
                let work: Vec<_> = batches.iter().map(|batch| throughput.work(batch)).collect();
                let update = learner.learn(trainer, batches, schedule.at(step))?;
                let speed = throughput.figures(&work, started.elapsed().as_secs_f64());
                position.curriculum.learn(&groups);
                let timing = json!({"staleness": staleness, "sampling_seconds": sampling_seconds});
                Ok(Step {
                    status: played.summary(),
                    figures: vec![json!(update), json!(played), timing, speed],
                })
            })
        })?;
        ensure!(trainer.updates() > 0, fruitless.account());
        stage.finish(&trainer)
    }
}

/// The adapter that RL continues. Without a folder it is a new one.
struct Start<'a> {
    job: &'a Job,
    folder: Option<PathBuf>,
}

impl<'a> Start<'a> {
    fn of(job: &'a Job) -> Result<Self> {
        job.check_sampling()?;
        Ok(Self { job, folder: job.find_adapter(&job.config.rl.start_from)? })
    }

    fn fingerprint(&self) -> String {
        Fingerprint::of(
            self.folder.iter().flat_map(|folder| fs::read(folder.join(ADAPTER_WEIGHTS))),
        )
    }

    fn lora(&self) -> Result<LoraSettings> {
        self.folder.as_deref().map_or(Ok(self.job.config.lora), LoraSettings::of_adapter)
    }

    fn adapter(&self, decoder: &Decoder) -> Result<Adapter> {
        match &self.folder {
            Some(folder) => self.job.load_adapter(folder, decoder),
            None => Ok(Adapter::new(decoder, self.job.config.lora, self.job.config.run.seed)),
        }
    }
}

/// The latest steps in a row that gave nothing to learn. Once the adapter has learnt something,
/// success in every episode is no reason to stop.
#[derive(Default)]
struct Fruitless {
    steps: u64,
    episodes: usize,
    has_successes: bool,
}

impl Fruitless {
    fn note(&mut self, played: &GroupMetrics, updates: u64) {
        if played.mixed_groups > 0 || (played.reward > 0.0 && updates > 0) {
            *self = Self::default();
        } else {
            self.steps += 1;
            self.episodes += played.episodes;
            self.has_successes |= played.reward > 0.0;
        }
    }

    fn account(&self) -> String {
        let (finding, remedy) = if self.has_successes {
            (
                "had the same reward as the rest of its group",
                "use tasks that the model sometimes fails",
            )
        } else {
            (
                "failed",
                "a cold start is the remedy: run `sft` on a teacher's solutions of such tasks",
            )
        };
        let count = self.episodes;
        format!(
            "there is nothing to reinforce: each of the last {count} episodes {finding}\nhint: {remedy}"
        )
    }
}
