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

/// A Kaggle `submission.json`, which is rewritten whenever a vote changes a guess.
pub struct SubmissionFile {
    path: PathBuf,
    challenges: Challenges,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    submission: Submission,
    /// The counts of each task alone, by task id.
    by_task: BTreeMap<String, Submitted>,
    /// The submission that the file held at the start, until a copy of it has been saved.
    unsaved_earlier: Option<Submission>,
    /// The strategy has come to its end before the deadline.
    has_ended: bool,
    is_closed: bool,
}

/// What `submit --json` prints. The counts include the work of earlier runs of the command.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Submitted {
    pub tasks: usize,
    /// The tasks that have a grid for each test input.
    pub answered: usize,
    /// The tasks whose grids come from a program that fits the examples.
    pub fitting: usize,
    /// The tasks on which `submit.agreement` fitting programs agree.
    pub decided: usize,
    /// The tasks for which test-time training changed the adapter.
    pub tuned: usize,
    /// The tasks that the model cannot play, because their prompts leave no room for an answer.
    pub prompt_too_long: usize,
    /// The tasks, or parts of their file, that cannot be read as puzzles.
    pub unreadable: usize,
    /// The episodes that voted. Those played within test-time training are not counted.
    pub episodes: usize,
    /// All tokens of those episodes, prompts and tool results included.
    pub tokens: usize,
    /// The tokens that the model wrote in those episodes.
    pub written_tokens: usize,
    /// The episodes that were lost to failures of the infrastructure.
    pub failed: usize,
    /// Whether running the command again would have nothing to play.
    pub finished: bool,
}

impl SubmissionFile {
    /// Makes the file at `path` a valid submission for `challenges`. Any answers that the file already
    /// has are kept until the stored episodes have been read.
    pub fn open(path: &Path, challenges: Challenges) -> Result<Self> {
        let earlier = read_earlier(path)?;
        let submission = first_submission(&challenges, &earlier);

        for (id, guesses) in &earlier.guesses {
            if has_a_grid(guesses) && !submission.guesses.contains_key(id) {
                let message =
                    format!("{} has answers to other tasks, such as {id}", path.display());
                return Err(bad_input(message, "name a new file with --out, or remove that one"));
            }
        }

        // A sound file is left alone, because another process may be at work on it.
        if earlier.guesses != submission.guesses || !earlier.flaws.is_empty() {
            submission.write(path)?;
        }
        let state = State { submission, unsaved_earlier: Some(earlier), ..State::default() };
        Ok(Self { path: path.to_owned(), challenges, state: Mutex::new(state) })
    }

    pub fn challenges(&self) -> &Challenges {
        &self.challenges
    }

    /// Stops all changes to the file, and returns the totals. Returns `None` if the file has been closed
    /// before.
    pub fn close(&self) -> Option<Submitted> {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_closed, true) {
            return None;
        }

        let sum = |count: fn(&Submitted) -> usize| state.by_task.values().map(count).sum();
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

    /// The files that the model's code must not read.
    pub(super) fn hidden_paths(&self) -> Vec<PathBuf> {
        self.challenges.paths.iter().chain([&self.path]).cloned().collect()
    }

    /// Notes that the strategy has come to its end before the deadline.
    pub(super) fn mark_finished(&self) {
        self.state.lock().has_ended = true;
    }

    /// Takes the present votes on some tasks, and rewrites the file if a guess has changed.
    ///
    /// A task's first vote comes from the stored episodes. If that vote replaces an answer in the file,
    /// the answer came from another adapter or other settings. `save_earlier` then gets the earlier
    /// submission, once, before the file changes.
    pub(super) fn update(
        &self,
        plan: &StrategyPlan,
        questions: &[Question],
        tallies: &[Tally],
        save_earlier: impl Fn(&Submission) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Ok(());
        }

        let mut has_changed = false;
        for (question, tally) in questions.iter().zip(tallies) {
            let id = &question.problem.id;
            let guesses = tally.guesses(plan.most);
            let counts = counts_of_task(plan, tally, &guesses);
            let is_first_vote = state.by_task.insert(id.clone(), counts).is_none();

            let previous = &state.submission.guesses[id];
            if *previous == guesses {
                continue;
            }
            if is_first_vote && has_a_grid(previous) {
                state.unsaved_earlier.as_ref().map(&save_earlier).transpose()?;
                state.unsaved_earlier = None;
            }
            state.submission.guesses.insert(id.clone(), guesses);
            has_changed = true;
        }

        if has_changed {
            state.submission.write(&self.path)?;
        }
        Ok(())
    }
}

fn has_a_grid(guesses: &Guesses) -> bool {
    guesses.iter().flatten().any(Option::is_some)
}

/// A submission with an entry for each task that has an id, readable or not. An entry keeps the
/// `earlier` guesses if those are for as many test inputs, and is blank otherwise.
fn first_submission(challenges: &Challenges, earlier: &Submission) -> Submission {
    let mut submission = Submission::default();
    let mut add_entry = |id: &String, test_inputs: usize| {
        let guesses = match earlier.guesses.get(id) {
            Some(guesses) if guesses[0].len() == test_inputs => guesses.clone(),
            _ => std::array::from_fn(|_| vec![None; test_inputs]),
        };
        submission.guesses.insert(id.clone(), guesses);
    };

    for task in &challenges.unreadable {
        if let Some(id) = &task.id {
            add_entry(id, task.test_inputs);
        }
    }
    for (id, puzzle) in &challenges.puzzles {
        add_entry(id, puzzle.test_inputs.len());
    }
    submission
}

/// What one task adds to the totals.
fn counts_of_task(plan: &StrategyPlan, tally: &Tally, guesses: &Guesses) -> Submitted {
    let agreement = tally.agreement(plan.most);
    let efforts = || tally.efforts(plan.most);
    Submitted {
        answered: guesses[0].iter().all(Option::is_some).into(),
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

/// Reads the submission at `path`, which is empty if the file is missing or empty. A file with other
/// content is refused and not overwritten, because it might be the file of the tasks.
fn read_earlier(path: &Path) -> Result<Submission> {
    let Ok(metadata) = path.metadata() else { return Ok(Submission::default()) };
    let hint = "name a new file, such as submission.json";
    if !metadata.is_file() {
        return Err(bad_input(format!("{} is no file", path.display()), hint));
    }
    if metadata.len() == 0 {
        return Ok(Submission::default());
    }
    Submission::read(path)
        .map(Submission::without_blanks)
        .map_err(|_| bad_input(format!("{} exists, and is no submission", path.display()), hint))
}
