//! Runs a strategy from start to end.
//!
//! 1. The search teacher tries each task, if the plan says so.
//! 2. The checkpoint plays the episodes that the queue asks for.
//! 3. With test-time training, each task that is still undecided gets an adapter of its own, which
//!    plays some episodes of that task.
//! 4. The checkpoint plays on.

use std::path::PathBuf;

use anyhow::{Context, Result};
use arc_data::files::{Fingerprint, bad_input};
use arc_model::catch_failure;
use arc_rollout::{CancellationToken, EpisodePool, FailureShare};
use arc_runfolder::TEACHER;
use arc_settings::Purpose;
use parking_lot::Mutex;

use super::episodes::StrategyEpisodes;
use super::plan::StrategyPlan;
use super::question::Question;
use super::queue::{Listener, Queue};
use super::records::Records;
use super::search::search;
use super::tally::Tally;
use crate::environments::{puzzle_runner, start_sandbox};
use crate::eval_sampler::EvalSampler;
use crate::first_adapter::FirstAdapter;
use crate::hardware::Hardware;
use crate::rl::TestTimeTraining;
use crate::teachers::TeacherClients;

/// A CPU's sampler gains little from more episodes at once, and would then finish none of them before
/// a short deadline.
const EPISODES_PER_CORE: usize = 8;

struct Solver<'s, 'q, 'run, 'job> {
    sampler: &'s mut EvalSampler<'job>,
    checkpoint: &'s str,
    plan: &'s StrategyPlan,
    questions: &'s [Question],
    queue: &'s Mutex<Queue<'q, 'run>>,
    /// The fingerprint of the model and the settings, as the journal has it.
    policy: String,
    /// The journal's folder.
    folder: PathBuf,
}

/// Plays the episodes that `records` lack, and returns the votes on each question.
pub(crate) fn solve(
    sampler: &mut EvalSampler,
    checkpoint: &str,
    plan: &StrategyPlan,
    questions: &[Question],
    records: &mut Records,
    listener: Listener,
) -> Result<Vec<Tally>> {
    if checkpoint == TEACHER && plan.tuned.is_some() {
        let hint = "name a checkpoint, or another strategy";
        return Err(bad_input("the teacher cannot be trained", hint));
    }

    let job = sampler.job;
    let progress = &job.host.progress;
    let policy = records.journal.policy.clone();
    let folder = records.journal.folder.clone();
    let queue = Queue::new(plan, questions, records, listener, progress)?;

    let search_sandbox = if queue.unsearched().is_empty() {
        None
    } else {
        Some(start_sandbox(job, &sampler.environments.hidden)?)
    };
    let title = format!("{checkpoint}, {}", plan.strategy.name());
    progress.begin(title, queue.settled_count() as u64, questions.len() as u64);

    let queue = Mutex::new(queue);
    let mut solver = Solver { sampler, checkpoint, plan, questions, queue: &queue, policy, folder };
    let run_search = || match &search_sandbox {
        Some(sandbox) => search(puzzle_runner(job, sandbox), job.run_folder(), questions, &queue),
        None => Ok(()),
    };
    let result = if plan.is_against_the_clock {
        // To save time, the search runs while the model plays.
        std::thread::scope(|scope| {
            let search_thread = scope.spawn(|| catch_failure(run_search));
            let played = solver.run();
            let searched = search_thread.join().unwrap_or(Ok(()));
            played.and(searched)
        })
    } else {
        run_search().and_then(|()| solver.run())
    };
    progress.end();

    result?;
    Ok(queue.into_inner().tallies)
}

impl<'job> Solver<'_, '_, '_, 'job> {
    fn run(&mut self) -> Result<()> {
        self.play_with_checkpoint()?;

        let mut to_tune: Vec<usize> = (0..self.questions.len()).collect();
        to_tune.retain(|&task| self.queue.lock().needs_tuning(task));
        to_tune.sort_by_key(|&task| self.questions[task].prompt_tokens);
        if to_tune.is_empty() {
            return Ok(());
        }

        let clients = self.prepare()?;
        let mut failures = FailureShare::after_successes(to_tune.len());
        for task in to_tune {
            self.tune_and_play(task, &clients, &mut failures)?;
        }
        drop(clients);

        self.play_with_checkpoint()
    }

    fn play_with_checkpoint(&mut self) -> Result<()> {
        if !self.queue.lock().has_episode_for(None) {
            return Ok(());
        }
        let clients = self.prepare()?;
        let played = self.play(&clients, None);
        clients.report();
        played
    }

    /// Trains a copy of the checkpoint's adapter on one task, and plays that task with the copy. The
    /// copy is read from the checkpoint's files, so no task learns anything from another.
    fn tune_and_play(
        &mut self,
        task: usize,
        clients: &TeacherClients<'job>,
        failures: &mut FailureShare,
    ) -> Result<()> {
        let question = &self.questions[task];
        let EvalSampler { job, environments, student, decoder, .. } = &mut *self.sampler;
        let student = student.as_deref_mut().context("no model is loaded")?;
        let decoder = decoder.as_ref().context("no model is loaded")?;

        let mut trainer = FirstAdapter::named(job, self.checkpoint)?.trainer(decoder, None)?;
        let folder = self.folder.join("ttt").join(Fingerprint::of([&question.key]));
        let training = TestTimeTraining { job, environments, decoder, folder: &folder };

        student.sample_for(Purpose::Rl, decoder)?;
        let trained = catch_failure(|| training.train(&question.original(), &mut trainer, student));
        student.sample_for(Purpose::Eval, decoder)?;

        let tuning = failures.check(trained)?;
        if let Err(error) = &tuning {
            job.host.progress.warn(format!("{} is not trained on: {error:#}", question.problem.id));
        }
        self.queue.lock().finish_tuning(task, tuning.ok())?;
        if !self.queue.lock().has_episode_for(Some(task)) {
            return Ok(());
        }

        student.publish(0, Some(trainer.adapter()))?;
        drop(trainer);
        self.play(clients, Some(task))
    }

    /// Starts the environments and the sampler, and publishes the checkpoint.
    fn prepare(&mut self) -> Result<TeacherClients<'job>> {
        let first = self.questions.first().map(Question::original);
        self.sampler.environments.start(&first)?;
        let adapter = self.sampler.run.adapter_of(self.checkpoint)?;
        self.sampler.prepare(self.checkpoint, adapter.as_deref(), &self.policy, &self.folder)
    }

    /// Plays until the queue has no episode left for the adapter that was `tuned_on` that task, or for
    /// the checkpoint itself.
    fn play(&mut self, clients: &TeacherClients<'job>, tuned_on: Option<usize>) -> Result<()> {
        let max_at_once = self.max_at_once();
        let EvalSampler { job, environments, student, .. } = &mut *self.sampler;
        let student = student.as_deref_mut().filter(|_| self.checkpoint != TEACHER);

        let tasks = self.questions.len();
        let is_deterministic = student.is_some() && job.config.sampler.deterministic;
        let queue = StrategyEpisodes {
            queue: self.queue,
            environments,
            tuned_on,
            run_seed: job.config.run.seed,
            is_deterministic,
            stops: (0..tasks).map(|_| CancellationToken::default()).collect(),
        };

        let mut episodes = environments.episodes();
        episodes.concurrency = episodes.concurrency.min(max_at_once);
        let warn = job.host.progress.warner();
        clients.play(EpisodePool::new(&queue, episodes, FailureShare::new(tasks), warn), student)
    }

    /// A limit on the episodes that are under way at once, beside the limit of the sampler itself.
    fn max_at_once(&self) -> usize {
        let job = self.sampler.job;
        let samples_on_cpu = self.checkpoint != TEACHER
            && !job.config.samples_on_servers(Purpose::Eval)
            && !Hardware::of(job).runtime().is_gpu();
        if !samples_on_cpu || !self.plan.is_against_the_clock || job.config.sampler.deterministic {
            return usize::MAX;
        }
        std::thread::available_parallelism()
            .map_or(usize::MAX, |cores| EPISODES_PER_CORE * cores.get())
    }
}
