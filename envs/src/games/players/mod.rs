//! Players that need no model: the baselines of ARC-AGI-3, and the built-in teacher.
//!
//! A player sees what a model sees, and every action that it takes counts towards its score. No
//! code here is specific to one game.
//!
//! [`Router`] is the player that users know as the explorer. It chooses between two strategies:
//!
//! - The cluster solver (`clusters`) handles levels in which clicks recolour tiles. It guesses the
//!   target board (`goals`), and solves for the clicks that produce it (`modular`).
//! - The graph explorer (`explorer`) handles every other level. It ignores pixels that only count
//!   actions (`counters`), and learns which objects the keys move (`movement`). Its `map` of a
//!   level holds the known states (`graph`), the actions worth trying in each (`candidates`), and
//!   how promising those actions are (`ranking`, helped by `forecast` and `predictor`).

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

pub use player::{PlannedActions, Player, play};
pub use random::RandomPlayer;
pub use router::Router;
pub(super) use teacher::GameTeacher;
