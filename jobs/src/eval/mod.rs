//! Scores checkpoints by the official metric, pass@k and reward. Every episode is kept, and none is played twice.

mod evaluator;
mod games;
mod other_run;
mod play;
mod report;
mod scores;
mod sets;
mod strategies;
mod task_result;
mod watch;

pub(crate) use self::evaluator::Evaluator;
pub(crate) use self::games::play_games;
pub use self::report::{
    EqualTokens, Evaluation, Scores, SetScores, Spending, StrategyDifference, StrategyScores,
};
