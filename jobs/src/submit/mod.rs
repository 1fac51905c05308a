//! Solves puzzles into a Kaggle submission, until all are settled or the time is up.

mod deadline;
mod file;

use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, channel};

use anyhow::Result;
use arc_data::puzzles::Problem;
use arc_envs::EnvTask;
use arc_rewards::Submission;
use arc_rollout::Cancelled;
use arc_runfolder::Progress;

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

/// Answers tasks until the strategy ends, or until a timer cancels the job at the deadline. Reaching
/// the deadline is not an error.
fn answer_until(
    job: &Job,
    checkpoint: &str,
    file: &SubmissionFile,
    deadline: Deadline,
) -> Result<()> {
    let cancellation = &job.cancellation;
    let result = std::thread::scope(|scope| {
        // Nothing is ever sent. Dropping the sender ends the timer, also after a panic.
        let (_sender, receiver) = channel::<()>();
        scope.spawn(move || {
            if receiver.recv_timeout(deadline.until_stop()) == Err(RecvTimeoutError::Timeout) {
                cancellation.cancel(None);
            }
        });
        answer(job, checkpoint, file)
    });

    match result {
        Ok(()) => file.mark_finished(),
        Err(error) if deadline.until_stop().is_zero() && error.is::<Cancelled>() => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

fn answer(job: &Job, checkpoint: &str, file: &SubmissionFile) -> Result<()> {
    let run = job.run_folder();
    let plan = StrategyPlan::for_submit(&job.config)?;
    let adapter = run.adapter_of(checkpoint)?;
    if let Some(folder) = &adapter {
        run.open_adapter(folder)?;
    }
    let (folder, _lock) = run.lock_beside_results("submit", checkpoint, "submitting")?;

    let tasks = tasks_of(job, file);
    let mut sampler = EvalSampler::new(job, &tasks)?;
    sampler.environments.hidden = file.hidden_paths();

    let policy = sampler.fingerprint(checkpoint, adapter.as_deref())?;
    let journal = Journal::open(run, &folder, policy)?;
    let mut records = Records::open(run, &job.config, journal)?;

    let questions = Question::all(&tasks, &sampler)?;
    let update = |questions: &[Question], tallies: &[Tally]| {
        file.update(&plan, questions, tallies, |earlier| {
            save_replaced(earlier, &folder, run.progress)
        })
    };
    solve(&mut sampler, checkpoint, &plan, &questions, &mut records, &update)?;
    Ok(())
}

/// Saves a submission that is about to be replaced in `folder`, under a name that no file has yet.
fn save_replaced(earlier: &Submission, folder: &Path, progress: &Progress) -> Result<()> {
    let mut paths = (1..).map(|number| folder.join(format!("replaced-{number}.json")));
    let path = paths.find(|path| !path.exists()).expect("the numbers never end");
    earlier.write(&path)?;

    progress.warn(format!(
        "the submission's answers came from another adapter or other settings, and are replaced; \
         a copy is in {}",
        path.display()
    ));
    Ok(())
}

/// The puzzles that `file` must answer, as tasks of the config's puzzle environment.
fn tasks_of(job: &Job, file: &SubmissionFile) -> Vec<EnvTask> {
    let env = job.config.puzzle_env();
    let mut tasks = Vec::new();
    for (id, puzzle) in &file.challenges().puzzles {
        let problem = Problem { id: id.clone(), puzzle: puzzle.clone(), answers: None };
        tasks.push(EnvTask::new(env.clone(), problem));
    }
    tasks
}
