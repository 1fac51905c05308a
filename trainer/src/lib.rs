//! One update of a LoRA adapter: micro-batches, the loss, AdamW, and the state that resuming needs.
//!
//! The input is a list of [`Sample`]s: token ids with a loss weight for each token and, for RL, an
//! advantage and the sampler's log-probability for each target. A token whose weight is not 0 is
//! called a *target*. Start at [`Trainer`]. The [`ranks`] module spreads the same work over several
//! processes.
//!
//! This crate knows nothing of ARC or chat.

mod balance;
mod loss;
mod micro_batches;
mod optimizer;
mod passes;
pub mod ranks;
mod sample;
mod schedule;
mod shared_prefix;
mod trainer;

pub use balance::{balance_by_flops, training_flops};
pub use loss::{Clipping, LOSS_VERSION, Loss, LossConfig, StepLoss};
pub use optimizer::OptimizerSettings;
pub use passes::{BeforePass, Measured, Passes, TargetScores, Totals, TrainerSettings};
pub use sample::{Reinforcement, Sample};
pub use schedule::{Decay, Schedule};
pub use trainer::{NotFinite, Trainer, Update};
