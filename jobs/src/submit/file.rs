//! The submission on disk. It always has an entry for each test input, and is replaced atomically.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::Challenges;
use arc_rewards::{Guesses, Submission};
use parking_lot::Mutex;
use serde::Serialize;

use crate::strategy::{Question, StrategyPlan, Tally};

pub struct SubmissionFile {
    path: PathBuf,
    challenges: Challenges,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    submission: Submission,
    by_task: BTreeMap<String, Submitted>,
    /// The strategy has, before the deadline.
    has_ended: bool,
    is_closed: bool,
}

/// What `submit --json` prints. The counts include earlier starts.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Submitted {
    pub tasks: usize,
    /// Those with a grid for each test input.
    pub answered: usize,
    /// Those where a program that fits the examples gave them.
    pub fitting: usize,
    /// Those where `submit.agreement` such programs agree.
    pub decided: usize,
    /// Those for which test-time training changed the adapter.
    pub tuned: usize,
    /// Those that the model cannot play, as their prompts leave no room for an answer.
    pub prompt_too_long: usize,
    /// Tasks, or parts of their file, that are no puzzles.
    pub unreadable: usize,
    /// These three are without test-time training's own.
    pub episodes: usize,
    pub tokens: usize,
    pub written_tokens: usize,
    /// Episodes lost to a failure of ours.
    pub failed: usize,
    /// Whether another start would have nothing to play.
    pub finished: bool,
}

impl SubmissionFile {
    /// Writes it. The answers that it already has stay until the stored episodes have been read.
    pub fn open(path: &Path, challenges: Challenges) -> Result<Self> {
        let earlier = read_earlier(path)?;
        let readable =
            challenges.puzzles.iter().map(|(id, puzzle)| (id.clone(), puzzle.test_inputs.len()));
        let unreadable = challenges
            .unreadable
            .iter()
            .filter_map(|task| Some((task.id.clone()?, task.test_inputs)));
        let mut submission = Submission::default();
        for (id, inputs) in unreadable.chain(readable) {
            let kept =
                earlier.guesses.get(&id).filter(|guesses| guesses[0].len() == inputs).cloned();
            submission
                .guesses
                .insert(id, kept.unwrap_or_else(|| Guesses::default().map(|_| vec![None; inputs])));
        }
        let is_answered = |guesses: &Guesses| guesses.iter().flatten().any(Option::is_some);
        let mut answered = earlier.guesses.iter().filter(|(_, guesses)| is_answered(guesses));
        if let Some((id, _)) = answered.find(|(id, _)| !submission.guesses.contains_key(*id)) {
            let message = format!("{} has answers to other tasks, such as {id}", path.display());
            return Err(bad_input(message, "name a new file with --out, or remove that one"));
        }
        // Another process may be at work on it.
        if earlier.guesses != submission.guesses || !earlier.flaws.is_empty() {
            submission.write(path)?;
        }
        Ok(Self {
            path: path.to_owned(),
            challenges,
            state: Mutex::new(State { submission, ..State::default() }),
        })
    }

    pub fn challenges(&self) -> &Challenges {
        &self.challenges
    }

    /// The file does not change after this. `None` if it has been closed before.
    pub fn close(&self) -> Option<Submitted> {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_closed, true) {
            return None;
        }
        let sum = |of: fn(&Submitted) -> usize| state.by_task.values().map(of).sum();
        let failed = sum(|task| task.failed);
        Some(Submitted {
            tasks: state.submission.guesses.len(),
            answered: sum(|task| task.answered),
            fitting: sum(|task| task.fitting),
            decided: sum(|task| task.decided),
            tuned: sum(|task| task.tuned),
            prompt_too_long: sum(|task| task.prompt_too_long),
            unreadable: self.challenges.unreadable.len(),
            episodes: sum(|task| task.episodes),
            tokens: sum(|task| task.tokens),
            written_tokens: sum(|task| task.written_tokens),
            failed,
            finished: state.has_ended && failed == 0,
        })
    }

    /// What the model's code must not read.
    pub(super) fn paths(&self) -> Vec<PathBuf> {
        self.challenges.paths.iter().chain([&self.path]).cloned().collect()
    }

    pub(super) fn finish(&self) {
        self.state.lock().has_ended = true;
    }

    pub(super) fn update(
        &self,
        plan: &StrategyPlan,
        questions: &[Question],
        tallies: &[Tally],
    ) -> Result<()> {
        let (mut state, mut has_changed) = (self.state.lock(), false);
        if state.is_closed {
            return Ok(());
        }
        for (Question { problem, .. }, tally) in questions.iter().zip(tallies) {
            let guesses = tally.guesses(plan.most);
            state.by_task.insert(problem.id.clone(), figures(plan, tally, &guesses));
            has_changed |= state.submission.guesses.insert(problem.id.clone(), guesses.clone())
                != Some(guesses);
        }
        if has_changed { state.submission.write(&self.path) } else { Ok(()) }
    }
}

fn figures(plan: &StrategyPlan, tally: &Tally, [first, _]: &Guesses) -> Submitted {
    let (agreement, efforts) = (tally.agreement(plan.most), || tally.efforts(plan.most));
    Submitted {
        answered: first.iter().all(Option::is_some).into(),
        fitting: (agreement > 0).into(),
        decided: (agreement >= plan.agreement).into(),
        tuned: tally.is_tuned().into(),
        prompt_too_long: tally.is_too_long.into(),
        episodes: efforts().count(),
        tokens: efforts().map(|effort| effort.tokens).sum(),
        written_tokens: efforts().map(|effort| effort.written_tokens).sum(),
        failed: tally.failed(),
        ..Submitted::default()
    }
}

/// Any other file is refused, as it might be the tasks' own.
fn read_earlier(path: &Path) -> Result<Submission> {
    let hint = "name a new file, such as submission.json";
    match path.metadata() {
        Ok(found) if !found.is_file() => {
            Err(bad_input(format!("{} is no file", path.display()), hint))
        }
        Ok(found) if found.len() > 0 => Submission::read(path).map_err(|_| {
            bad_input(format!("{} exists, and is no submission", path.display()), hint)
        }),
        _ => Ok(Submission::default()),
    }
}
