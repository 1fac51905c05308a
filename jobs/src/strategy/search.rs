//! The search teacher's try at each task. It needs no model, so the student's harness and budget
//! do not bind it.

use anyhow::Result;
use arc_envs::puzzles::{Harness, Prompt, PuzzleRunner};
use arc_rollout::{Budget, BuiltInTeacher, EpisodeSpec, Trajectory};
use parking_lot::Mutex;

use super::question::Question;
use super::queue::Queue;
use crate::setup::Workers;

const BUDGET: Budget = Budget { max_tokens: 1 << 20, answer_tokens: 1 << 10, max_calls: None };

pub(super) fn search(
    runner: PuzzleRunner,
    workers: Workers,
    questions: &[Question],
    queue: &Mutex<Queue>,
) -> Result<()> {
    let harness = Harness { prompt: Prompt::Brief, ..Harness::default() };
    let (runner, mut open) =
        (PuzzleRunner { harness, budget: BUDGET, ..runner }, queue.lock().unsearched());
    open.sort_by_key(|&task| questions[task].prompt_tokens);
    let tasks: Vec<_> =
        open.iter().map(|&task| runner.task(questions[task].problem.clone())).collect();
    let seed = [workers.config().run.seed];
    let specs: Vec<_> = tasks.iter().map(|task| EpisodeSpec::new(task, &seed)).collect();
    let mut take = |index: usize, episode: Option<Trajectory>| {
        episode.map_or(Ok(()), |episode| queue.lock().finish_search(open[index], &episode))
    };
    let mut episodes = runner.episodes();
    episodes.has_succeeded = true;
    workers.play(episodes, &BuiltInTeacher, &specs, &mut take)
}
