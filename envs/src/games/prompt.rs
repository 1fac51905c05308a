//! What the harness says to a model, from `prompts/game.md`.

use arc_data::files::Fingerprint;
use arc_rollout::section;

use crate::puzzles::Prompt;

const WORDING: &str = include_str!("../../prompts/game.md");

pub(crate) fn wording(name: &str) -> &'static str {
    section(WORDING, name)
}

/// The user's message, up to the first board.
pub(super) fn instructions(prompt: Prompt) -> &'static str {
    wording(if prompt == Prompt::Full { "full" } else { "brief" })
}

/// Changes with any edit of what the harness says.
pub(super) fn wording_digest() -> String {
    Fingerprint::of([WORDING])
}
