//! Players that need no model: the baselines of ARC-AGI-3, and the built-in teacher.
//!
//! A player sees what a model sees, and every action that it takes counts. Nothing here is
//! particular to one game.

mod candidates;
mod clusters;
mod counters;
mod explorer;
mod forecast;
mod goals;
mod graph;
mod map;
mod modular;
mod movement;
mod player;
mod predictor;
mod random;
mod ranking;
mod router;
mod teacher;

pub use player::{Plan, Player, play};
pub use random::RandomPlayer;
pub use router::Router;
pub(super) use teacher::GameTeacher;
