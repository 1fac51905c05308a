//! A strategy from start to end: search, play, train on what stays undecided, and play on.

use std::path::PathBuf;

use anyhow::{Context, Result};
use arc_data::files::{Fingerprint, bad_input};
use arc_model::catch_failure;
use arc_rollout::{CancellationToken, EpisodePool, FailureShare};
use arc_runfolder::TEACHER;
use arc_settings::Purpose;
use parking_lot::Mutex;

use super::episodes::StrategyEpisodes;
use super::plan::{StrategyPlan, View};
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
    /// The journal's.
    policy: String,
    folder: PathBuf,
}

/// Plays what `records` lack, and returns the votes on each question.
pub(crate) fn solve(
    (sampler, checkpoint): (&mut EvalSampler, &str),
    plan: &StrategyPlan,
    questions: &[Question],
    records: &mut Records,
    listener: Listener,
) -> Result<Vec<Tally>> {
    if checkpoint == TEACHER && plan.tuned.is_some() {
        return Err(bad_input(
            "the teacher cannot be trained",
            "name a checkpoint, or another strategy",
        ));
    }
    let job = sampler.job;
    let progress = &job.host.progress;
    let (policy, folder) = (records.journal.policy.clone(), records.journal.folder.clone());
    let queue = Queue::new(plan, questions, records, listener, progress)?;
    let hidden = &sampler.environments.hidden;
    let sandbox =
        (!queue.unsearched().is_empty()).then(|| start_sandbox(job, hidden)).transpose()?;
    progress.begin(
        format!("{checkpoint}, {}", plan.strategy.name()),
        queue.settled() as u64,
        questions.len() as u64,
    );

    let queue = Mutex::new(queue);
    let mut solver = Solver { sampler, checkpoint, plan, questions, queue: &queue, policy, folder };
    let search = || {
        sandbox.iter().try_for_each(|sandbox| {
            search(puzzle_runner(job, sandbox), job.run_folder(), questions, &queue)
        })
    };
    let solved = match plan.is_against_the_clock {
        false => search().and_then(|()| solver.run()),
        true => std::thread::scope(|scope| {
            let searching = scope.spawn(|| catch_failure(search));
            solver.run().and(searching.join().unwrap_or(Ok(())))
        }),
    };
    progress.end();
    solved.map(|()| queue.into_inner().tallies)
}

impl<'job> Solver<'_, '_, '_, 'job> {
    fn run(&mut self) -> Result<()> {
        self.play()?;
        let mut open: Vec<usize> = (0..self.questions.len()).collect();
        open.retain(|&task| self.queue.lock().needs_tuning(task));
        open.sort_by_key(|&task| self.questions[task].prompt_tokens);
        if open.is_empty() {
            return Ok(());
        }
        let clients = self.prepare()?;
        let mut failures = FailureShare::after_successes(open.len());
        for task in open {
            self.tune(task, &clients, &mut failures)?;
        }
        drop(clients);
        self.play()
    }

    fn play(&mut self) -> Result<()> {
        if self.queue.lock().peek(None).is_none() {
            return Ok(());
        }
        let clients = self.prepare()?;
        let played = self.dispatch(&clients, None);
        clients.report();
        played
    }

    /// Each task starts from the checkpoint's files, so it learns nothing from another.
    fn tune(
        &mut self,
        task: usize,
        clients: &TeacherClients<'job>,
        failures: &mut FailureShare,
    ) -> Result<()> {
        let question = &self.questions[task];
        let EvalSampler { job, environments, student, decoder, .. } = &mut *self.sampler;
        let (student, decoder) =
            student.as_deref_mut().zip(decoder.as_ref()).context("no model is loaded")?;
        let mut trainer = FirstAdapter::named(job, self.checkpoint)?.trainer(decoder, None)?;
        let folder = self.folder.join("ttt").join(Fingerprint::of([&question.key]));
        let training = TestTimeTraining { job, environments, decoder, folder: &folder };

        student.sample_for(Purpose::Rl, decoder)?;
        let tuning = catch_failure(|| {
            training.train(&question.shown(View::Original(0)), &mut trainer, student)
        });
        student.sample_for(Purpose::Eval, decoder)?;
        let warn = |error| {
            job.host.progress.warn(format!("{} is not trained on: {error:#}", question.problem.id));
        };
        self.queue.lock().finish_tuning(task, failures.check(tuning)?.map_err(warn).ok())?;
        if self.queue.lock().peek(Some(task)).is_none() {
            return Ok(());
        }
        student.publish(0, Some(trainer.adapter()))?;
        drop(trainer);
        self.dispatch(clients, Some(task))
    }

    fn prepare(&mut self) -> Result<TeacherClients<'job>> {
        let first = self.questions.first().map(|question| question.shown(View::Original(0)));
        self.sampler.environments.start(&first)?;
        let adapter = self.sampler.run.adapter_of(self.checkpoint)?;
        self.sampler.prepare(self.checkpoint, adapter.as_deref(), &self.policy, &self.folder)
    }

    /// Plays until the queue has no episode left for the adapter that was `tuned_on` that task, or for
    /// the checkpoint itself.
    fn dispatch(&mut self, clients: &TeacherClients<'job>, tuned_on: Option<usize>) -> Result<()> {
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
