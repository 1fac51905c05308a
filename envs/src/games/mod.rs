//! ARC-AGI-3: games on a board of 64x64 pixels, whose rules must be found by acting.
//!
//! A game runs on `arcengine` in a confined process. Every action goes through [`Game::act`], which
//! counts the action. Only [`players`] has strategies, and nothing here knows of weights or training.

mod action;
mod board_text;
mod catalog;
pub(crate) mod engine;
mod env;
mod frame;
pub(crate) mod game;
mod objects;
pub mod players;
mod prompt;
mod replay;
mod score;
pub(crate) mod settings;
pub(crate) mod task;
mod tool;

pub use action::Action;
pub use board_text::LETTERS;
pub use catalog::{FAMILIES, GameSpec, find_games, generate_games};
pub use engine::{GameEngine, Observation, State};
pub use env::{GAME_KEY, outcome_of};
pub use frame::{Frame, PALETTE, PIXELS, SIDE};
pub use game::{Game, GameResult, Step, Watcher};
pub use objects::{Object, find_objects, landmarks, moves, regions};
pub use settings::{GameReward, GameSettings};
pub use task::{GameTask, games_of};
