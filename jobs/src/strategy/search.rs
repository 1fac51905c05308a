//! Has the search teacher try each task. That teacher is a program search and needs no model, so the
//! student's harness and budget do not apply to it.

use anyhow::Result;
use arc_envs::puzzles::{Harness, Prompt, PuzzleRunner};
use arc_rollout::{Budget, BuiltInTeacher, EpisodeList, EpisodePool, EpisodeSpec, FailureShare};
use arc_runfolder::RunFolder;
use parking_lot::Mutex;

use super::question::Question;
use super::queue::Queue;

/// Large enough never to cut the search short.
const BUDGET: Budget = Budget { max_tokens: 1 << 20, answer_tokens: 1 << 10, max_calls: None };

/// Tries the tasks that have no stored search, the smallest first, and hands the episodes to `queue`.
pub(super) fn search(
    runner: PuzzleRunner,
    run: RunFolder,
    questions: &[Question],
    queue: &Mutex<Queue>,
) -> Result<()> {
    let harness = Harness { prompt: Prompt::Brief, ..Harness::default() };
    let runner = PuzzleRunner { harness, budget: BUDGET, ..runner };

    let mut unsearched = queue.lock().unsearched();
    unsearched.sort_by_key(|&task| questions[task].prompt_tokens);
    let tasks: Vec<_> =
        unsearched.iter().map(|&task| runner.task(questions[task].problem.clone())).collect();
    let seed = [run.seed()];
    let specs: Vec<_> = tasks.iter().map(|task| EpisodeSpec::new(task, &seed)).collect();

    let list = EpisodeList::new(&specs, |index, episode| match episode {
        Some(episode) => queue.lock().finish_search(unsearched[index], &episode),
        None => Ok(()),
    });
    let failures = FailureShare::after_successes(specs.len());
    let pool = EpisodePool::new(&list, runner.episodes(), failures, run.progress.warner());
    pool.play_all(&BuiltInTeacher)
}
