//! One update of an adapter: micro-batches, the loss, AdamW, and the state that resuming needs.
//!
//! It takes token ids with a weight for each and, for RL, an advantage and the sampler's
//! log-probabilities. It knows nothing of ARC or chat.

mod batches;
mod loss;
mod optimizer;
mod passes;
pub mod ranks;
mod sample;
mod schedule;
mod trainer;

pub use batches::{balance_by_flops, training_flops};
pub use loss::{Clipping, LOSS_VERSION, Loss, LossConfig, StepLoss};
pub use optimizer::OptimizerSettings;
pub use passes::{BeforePass, Measured, Passes, TargetScores, Totals, TrainerSettings};
pub use sample::{Reinforcement, Sample};
pub use schedule::{Decay, Schedule};
pub use trainer::{NotFinite, Trainer, Update};
