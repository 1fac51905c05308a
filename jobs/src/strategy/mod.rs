//! Divides episodes among puzzles, for `submit` and `eval.strategies`. A task's answers are dropped
//! when it becomes a [`Question`], so nothing here can see them.

mod episodes;
mod plan;
mod question;
mod queue;
mod records;
mod search;
mod solver;
mod tally;

pub(crate) use self::{
    plan::StrategyPlan, question::Question, records::Records, solver::solve, tally::Tally,
};
