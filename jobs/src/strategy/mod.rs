//! Test-time compute for `submit` and `eval.strategies`: divides episodes among puzzles, and chooses
//! each puzzle's guesses by vote.
//!
//! Start reading at `solver.rs`. A task's answers are dropped when it becomes a [`Question`], so
//! nothing in this module can see them.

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
