//! The fixed texts that a model reads in a game. They are the sections of `prompts/game.md`.

use arc_data::files::Fingerprint;
use arc_rollout::section;

use crate::puzzles::Prompt;

const WORDING: &str = include_str!("../../prompts/game.md");

pub(crate) fn wording(name: &str) -> &'static str {
    section(WORDING, name)
}

/// The part of the first user message that comes before the board.
pub(super) fn instructions(prompt: Prompt) -> &'static str {
    wording(if prompt == Prompt::Full { "full" } else { "brief" })
}

/// A fingerprint that changes with any edit of the texts.
pub(super) fn wording_digest() -> String {
    Fingerprint::of([WORDING])
}
