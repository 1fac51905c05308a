use arc_data::files::Fingerprint;
use arc_data::puzzles::{Problem, Puzzle};
use serde_json::Value;

use crate::rows::Row;

/// A task, with the environment that it is played in.
#[derive(Clone, Debug, PartialEq)]
pub struct EnvTask {
    /// The environment's name. `None` is the config's `[env]`.
    pub env: Option<String>,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Puzzle(Problem),
    Row(Row),
}

/// What a prompt is made from.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Puzzle(&'a Puzzle),
    Row(&'a Row),
}

impl EnvTask {
    pub fn new(env: Option<String>, content: Content) -> Self {
        Self { env, content }
    }

    pub fn id(&self) -> &String {
        match &self.content {
            Content::Puzzle(Problem { id, .. }) | Content::Row(Row { id, .. }) => id,
        }
    }

    pub fn rename(&mut self, new: String) {
        let (Content::Puzzle(Problem { id, .. }) | Content::Row(Row { id, .. })) =
            &mut self.content;
        *id = new;
    }

    pub fn puzzle(&self) -> Option<&Problem> {
        if let Content::Puzzle(problem) = &self.content { Some(problem) } else { None }
    }

    pub fn row(&self) -> Option<&Row> {
        if let Content::Row(row) = &self.content { Some(row) } else { None }
    }

    /// What is stored of it beside its episodes.
    pub fn to_json(&self) -> Value {
        match &self.content {
            Content::Puzzle(problem) => problem.to_json(),
            Content::Row(row) => row.fields.clone().into(),
        }
    }

    pub(crate) fn input(&self) -> Input<'_> {
        match &self.content {
            Content::Puzzle(problem) => Input::Puzzle(&problem.puzzle),
            Content::Row(row) => Input::Row(row),
        }
    }
}

/// Identifies tasks whatever their order. For the puzzles of `[env]` it is
/// [`arc_data::puzzles::fingerprint`], which runs have stored.
pub fn fingerprint<'a>(tasks: impl IntoIterator<Item = &'a EnvTask>) -> String {
    let of_task = |task: &EnvTask| {
        let content = match &task.content {
            Content::Puzzle(problem) => vec![problem.to_json().to_string()],
            Content::Row(row) => vec![row.id.clone(), row.key()],
        };
        Fingerprint::of(content.iter().chain(&task.env))
    };
    let mut each: Vec<String> = tasks.into_iter().map(of_task).collect();
    each.sort();
    Fingerprint::of(each)
}
