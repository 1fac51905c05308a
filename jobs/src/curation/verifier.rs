//! Grades the answer in an imported trace against its puzzle, so that only solutions are kept.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use arc_data::puzzles::PuzzleTask;
use arc_data::traces::{Conversation, Rejection};
use arc_envs::puzzles::submitted;
use arc_rewards::Attempt;
use arc_sandbox::Sandbox;

pub struct Verifier<'a> {
    /// The puzzles with their answers, by id.
    pub tasks: HashMap<String, PuzzleTask>,
    /// Runs the programs that the traces answer with.
    pub sandbox: &'a Sandbox,
}

impl Verifier<'_> {
    /// Grades a trace from `file`, and records a reward of 1 in it if it solves its puzzle. The outer
    /// error is a failure of the sandbox. The inner error drops only this trace.
    pub(super) fn verify(
        &self,
        file: &Path,
        conversation: &mut Conversation,
    ) -> Result<Result<(), Rejection>> {
        let Some(id) = self.identify(file, conversation) else {
            return Ok(Err(Rejection::new("unknown task", "it has no `task_id`")));
        };
        let Some(task) = self.tasks.get(&id) else {
            return Ok(Err(Rejection::new("unknown task", format!("no task is called {id}"))));
        };

        let attempt = self.attempt_of(conversation, task)?;
        if attempt.reward(&task.answers) < 1.0 {
            let last_error_line = attempt.error.as_deref().and_then(|error| error.lines().last());
            let detail = last_error_line.unwrap_or("its grids are wrong");
            return Ok(Err(Rejection::new("not solved", detail)));
        }
        conversation.metadata.insert("reward".to_owned(), 1.0.into());
        Ok(Ok(()))
    }

    /// The id of a trace's task. Published runs often have the id only in the name of a file or a
    /// folder. An id that is found there is recorded in the trace.
    fn identify(&self, file: &Path, conversation: &mut Conversation) -> Option<String> {
        if let Some(id) = conversation.task_id() {
            return Some(id);
        }
        let mut names = file.ancestors().filter_map(|path| path.file_prefix()?.to_str());
        let id = names.find(|name| self.tasks.contains_key(*name))?;
        conversation.metadata.insert("task_id".to_owned(), id.into());
        Some(id.to_owned())
    }

    /// The grids that the trace submitted through a tool, or else the result of its final answer.
    fn attempt_of(&self, conversation: &Conversation, task: &PuzzleTask) -> Result<Attempt> {
        let earlier_segments = conversation.earlier_segments().unwrap_or_default();
        let whole = Conversation::joined(earlier_segments.iter().chain([conversation]));
        let predictions = submitted(&whole, &task.puzzle);
        if predictions.iter().any(Option::is_some) {
            return Ok(Attempt::of_grids(predictions));
        }
        let answer = conversation.answer().map_or("", |turn| &turn.content);
        Attempt::of_answer(self.sandbox, answer, &task.puzzle)
    }
}
