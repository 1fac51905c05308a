//! Evaluation: scores checkpoints by the official ARC metric, pass@k and mean reward.
//!
//! Every episode is stored in its checkpoint's journal, and no episode is played twice. Start reading
//! at `evaluator.rs`. `sets.rs` says what is played, `play.rs` plays it, and `scores.rs` turns the
//! episodes into the structs of `report.rs`.

mod evaluator;
mod games;
mod in_stage;
mod other_run;
mod play;
mod report;
mod result_file;
mod scores;
mod sets;
mod strategies;
mod task_result;
mod watch;

pub use self::evaluator::eval;
pub use self::games::play_games;
pub(crate) use self::in_stage::{StageEvaluations, check_stage_evaluations};
pub use self::report::{
    EqualTokens, Evaluation, Scores, SetScores, Spending, StrategyDifference, StrategyScores,
};
pub use self::watch::watch;
