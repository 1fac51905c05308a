//! The built-in teacher of puzzles: a search over grid operations, which needs no model.

mod chains;
mod hypotheses;
mod teacher;

pub(super) use teacher::Search;
