//! Solves puzzles into a Kaggle submission, until all are settled or the time is up.

mod deadline;
mod file;

use std::sync::mpsc::{RecvTimeoutError, channel};

use anyhow::Result;
use arc_data::puzzles::Problem;
use arc_envs::EnvTask;
use arc_rollout::Cancelled;

use crate::eval_sampler::EvalSampler;
use crate::job::Job;
use crate::journal::Journal;
use crate::strategy::{Question, Records, StrategyPlan, Tally, solve};

pub use self::deadline::Deadline;
pub use self::file::{SubmissionFile, Submitted};

/// Solves the tasks of `file` with a checkpoint, and keeps the file up to date. The job's config must be
/// [`arc_settings::Config::for_submit`]. Running it again resumes.
pub fn submit(
    job: &Job,
    checkpoint: &str,
    file: &SubmissionFile,
    deadline: Deadline,
) -> Result<()> {
    let run = job.run_folder();
    let name = run.resolve(checkpoint)?;
    run.logged("submit", || answer_until(job, &name, file, deadline))
}

fn answer_until(
    job: &Job,
    checkpoint: &str,
    file: &SubmissionFile,
    deadline: Deadline,
) -> Result<()> {
    let cancellation = &job.cancellation;
    let (finished, waiting) = channel::<()>();
    let result = std::thread::scope(|scope| {
        let _finished = finished;
        scope.spawn(move || {
            if waiting.recv_timeout(deadline.until_stop()) == Err(RecvTimeoutError::Timeout) {
                cancellation.cancel(None);
            }
        });
        answer(job, checkpoint, file)
    });
    match result {
        Err(error) if deadline.until_stop().is_zero() && error.is::<Cancelled>() => Ok(()),
        result => result.map(|()| file.finish()),
    }
}

fn answer(job: &Job, checkpoint: &str, file: &SubmissionFile) -> Result<()> {
    let (run, plan) = (job.run_folder(), StrategyPlan::for_submit(&job.config)?);
    let adapter = run.adapter_of(checkpoint)?;
    adapter.iter().try_for_each(|folder| run.open_adapter(folder).map(drop))?;
    let (folder, _lock) = run.lock_beside_results(("submit", checkpoint), "submitting")?;
    let env = job.config.puzzle_env();
    let tasks = file
        .challenges()
        .puzzles
        .iter()
        .cloned()
        .map(|(id, puzzle)| EnvTask::new(env.clone(), Problem { id, puzzle, answers: None }));
    let tasks: Vec<EnvTask> = tasks.collect();
    let mut sampler = EvalSampler::new(job, &tasks)?;
    sampler.environments.hidden = file.paths();
    let journal =
        Journal::open(run, &folder, sampler.fingerprint(checkpoint, adapter.as_deref())?)?;
    let mut records = Records::open(run, &job.config, journal)?;
    let questions = Question::all(&tasks, &sampler)?;
    let update = |questions: &[Question], tallies: &[Tally]| file.update(&plan, questions, tallies);
    solve((&mut sampler, checkpoint), &plan, &questions, &mut records, &update).map(drop)
}
