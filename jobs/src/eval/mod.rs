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

pub use self::evaluator::eval;
pub use self::games::play_games;
pub use self::report::{
    EqualTokens, Evaluation, Scores, SetScores, Spending, StrategyDifference, StrategyScores,
};
pub use self::watch::watch;
