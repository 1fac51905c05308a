//! Keeps a sampler's slots filled with the episodes that the queue asks for.

use arc_rollout::retry::is_final;
use arc_rollout::retry::with_retries;
use std::sync::mpsc::channel;

use anyhow::{Error, Result};
use arc_envs::EnvTask;
use arc_model::catch_failure;
use arc_rollout::{CancellationToken, EpisodeSpec, FailureShare, Policy, Trajectory};
use parking_lot::Mutex;

use super::queue::Queue;
use crate::setup::{Environments, Inference, TeacherClients, Workers};

/// A CPU's sampler gains little from more, and then ends none of them before a short deadline.
const EPISODES_A_CORE: usize = 8;

pub(super) struct Dispatcher<'d, 'q, 'run, 'job> {
    pub(super) queue: &'d Mutex<Queue<'q, 'run>>,
    pub(super) workers: Workers<'job>,
    pub(super) environments: &'d Environments<'job>,
    pub(super) clients: &'d TeacherClients<'job>,
    /// The task that the published adapter was tuned on.
    pub(super) tuned_on: Option<usize>,
    pub(super) is_against_the_clock: bool,
}

impl Dispatcher<'_, '_, '_, '_> {
    /// Until the queue has no episode for this adapter. Without a student, the teacher plays.
    pub(super) fn play(&self, student: Option<&mut dyn Inference>) -> Result<()> {
        let clients = self.clients;
        match student {
            None => clients.with_policy(None, |teacher| self.fill(teacher)),
            Some(student) if student.wave() < usize::MAX => self.in_waves(student),
            Some(student) => {
                let policy = student.continuous(self.slots());
                student.resume(&mut || clients.with_policy(Some(&*policy), |both| self.fill(both)))
            }
        }
    }

    fn slots(&self) -> usize {
        let is_slow = self.is_against_the_clock && !self.workers.runtime().is_gpu();
        let cores = std::thread::available_parallelism().ok().filter(|_| is_slow);
        let most = cores.map_or(usize::MAX, |cores| EPISODES_A_CORE * cores.get());
        most.min(self.environments.episodes().concurrency)
    }

    fn fill(&self, policy: &dyn Policy) -> Result<()> {
        let slots = policy.concurrency().min(self.environments.episodes().concurrency);
        let tasks = self.queue.lock().tallies.len();
        // Each ends the spare episodes of a task that has been decided.
        let stops: Vec<CancellationToken> = (0..tasks).map(|_| Default::default()).collect();
        let mut failures = FailureShare::new(tasks);
        let mut playing = 0;
        let mut fatal: Option<Error> = None;
        std::thread::scope(|scope| {
            let (ended, results) = channel();
            loop {
                while playing < slots && fatal.is_none() {
                    let Some((ticket, shown, seed)) = self.queue.lock().start(self.tuned_on) else {
                        break;
                    };
                    let (ended, stop) = (ended.clone(), &stops[ticket.task]);
                    scope.spawn(move || {
                        let played = catch_failure(|| {
                            with_retries(|| self.episode(policy, &shown, seed, stop))
                        });
                        ended.send((ticket, shown, played)).is_ok()
                    });
                    playing += 1;
                }
                if playing == 0 {
                    return fatal.map_or(Ok(()), Err);
                }
                let (ticket, shown, played) = results.recv()?;
                playing -= 1;
                let mut queue = self.queue.lock();
                let checked = match played {
                    Err(_) if fatal.is_some() || queue.is_settled(ticket.task) => continue,
                    // One bad task does not end the job.
                    Err(ref error)
                        if !is_final(error) && queue.tallies[ticket.task].failed() > 0 =>
                    {
                        Ok(played)
                    }
                    _ => failures.check(played),
                };
                let finish = |played| {
                    queue.finish(ticket, &shown, self.workers.report_failure_of(shown.id(), played))
                };
                if let Err(error) = checked.and_then(finish) {
                    self.workers.cancellation.cancel(None);
                    fatal.get_or_insert(error);
                }
                if queue.is_settled(ticket.task) {
                    stops[ticket.task].cancel(None);
                }
            }
        })
    }

    fn episode(
        &self,
        policy: &dyn Policy,
        shown: &EnvTask,
        seed: u64,
        stop: &CancellationToken,
    ) -> Result<Trajectory> {
        self.workers.cancellation.check()?;
        let (mut episodes, task) =
            (self.environments.episodes(), self.environments.builders([shown])?);
        episodes.cancellation = stop;
        episodes.play(
            policy,
            EpisodeSpec::new(&*task[0], &[self.workers.config().run.seed, seed]),
            0,
        )
    }

    /// For a sampler in lockstep, where what shares a batch must not depend on what ends first.
    fn in_waves(&self, student: &mut dyn Inference) -> Result<()> {
        let (mut episodes, run_seed) =
            (self.environments.episodes(), self.workers.config().run.seed);
        loop {
            let start = || self.queue.lock().start(self.tuned_on);
            let wave: Vec<_> = std::iter::from_fn(start).take(student.wave()).collect();
            if wave.is_empty() {
                return Ok(());
            }
            let tasks = self.environments.builders(wave.iter().map(|(_, shown, _)| shown))?;
            let spec = |index: usize| EpisodeSpec::new(&*tasks[index], &[run_seed, wave[index].2]);
            let specs: Vec<_> = (0..wave.len()).map(spec).collect();
            let mut take = |index: usize, episode| {
                self.queue.lock().finish(wave[index].0, &wave[index].1, episode)
            };
            self.workers.play_student(
                episodes,
                (student, Some(self.clients)),
                &specs,
                &mut take,
            )?;
            episodes.has_succeeded = true;
        }
    }
}
