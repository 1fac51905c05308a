//! Distillation: a teacher plays the training tasks, and its correct episodes become SFT's traces.

mod collector;
mod distiller;

pub use collector::Yield;
pub use distiller::{DistillPilot, distill, distill_pilot};
