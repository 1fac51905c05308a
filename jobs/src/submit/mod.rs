//! Solves puzzles into a Kaggle submission, until all are settled or the time is up.

mod deadline;
mod file;

use std::sync::mpsc::{RecvTimeoutError, channel};

use anyhow::Result;
use arc_data::puzzles::Problem;
use arc_envs::{Content, EnvTask};
use arc_rollout::Cancelled;

use crate::eval_sampler::EvalSampler;
use crate::journal::Journal;
use crate::setup::Setup;
use crate::strategy::{Plan, Question, Records, Tally, solve};

pub use self::deadline::Deadline;
pub use self::file::{SubmissionFile, Submitted};

pub(crate) fn submit(
    setup: &Setup,
    checkpoint: &str,
    file: &SubmissionFile,
    deadline: Deadline,
) -> Result<()> {
    let cancellation = setup.workers().cancellation;
    let (finished, waiting) = channel::<()>();
    let result = std::thread::scope(|scope| {
        let _finished = finished;
        scope.spawn(move || {
            if waiting.recv_timeout(deadline.until_stop()) == Err(RecvTimeoutError::Timeout) {
                cancellation.cancel(None);
            }
        });
        answer(setup, checkpoint, file)
    });
    match result {
        Err(error) if deadline.until_stop().is_zero() && error.is::<Cancelled>() => Ok(()),
        result => result.map(|()| file.finish()),
    }
}

fn answer(setup: &Setup, checkpoint: &str, file: &SubmissionFile) -> Result<()> {
    let (run, plan) = (setup.run_folder(), Plan::for_submit(&setup.config)?);
    let adapter = run.adapter_of(checkpoint)?;
    adapter.iter().try_for_each(|folder| run.open_adapter(folder).map(drop))?;
    let (folder, _lock) = run.lock_beside_results(("submit", checkpoint), "submitting")?;
    let env = setup.config.puzzle_env();
    let tasks = file.challenges().puzzles.iter().cloned().map(|(id, puzzle)| {
        EnvTask::new(env.clone(), Content::Puzzle(Problem { id, puzzle, answers: None }))
    });
    let tasks: Vec<EnvTask> = tasks.collect();
    let mut sampler = EvalSampler::new(setup, &tasks)?;
    sampler.environments.hidden = file.paths();
    let journal =
        Journal::open(run, &folder, sampler.fingerprint(checkpoint, adapter.as_deref())?)?;
    let mut records = Records::open(run, &setup.config, journal)?;
    let questions = Question::all(&tasks, &sampler)?;
    let update = |questions: &[Question], tallies: &[Tally]| file.update(&plan, questions, tallies);
    solve((&mut sampler, checkpoint), &plan, &questions, &mut records, &update).map(drop)
}
