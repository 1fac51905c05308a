//! A game's frames as they are stored: for each action, the runs of pixels that it changed.

use serde_json::{Value, json};

use crate::games::action::Action;
use crate::games::engine::{Observation, State};
use crate::games::frame::{Frame, PIXELS, hex};

/// A run goes on over so many unchanged pixels, which take less room than a new run.
const LONGEST_GAP: usize = 8;

#[derive(Default)]
pub(crate) struct Replay {
    pub(crate) steps: Vec<Value>,
}

impl Replay {
    /// The first has no action, and no frame `before`. `turn` counts the model's turns from 1.
    pub(crate) fn add(
        &mut self,
        before: Option<&Frame>,
        action: Option<Action>,
        seen: &Observation,
        turn: usize,
    ) {
        let pixels = seen.frame.pixels();
        let has_changed = |at: &usize| before.is_none_or(|old| old.pixels()[*at] != pixels[*at]);
        let changed: Vec<usize> = (0..PIXELS).filter(has_changed).collect();
        let run = |run: &[usize]| json!([run[0], hex(&pixels[run[0]..=run[run.len() - 1]])]);
        let runs: Value = changed.chunk_by(|a, b| b - a <= LONGEST_GAP + 1).map(run).collect();
        let action = action.map(|action| action.to_string());
        let mut step =
            json!({"action": action, "levels_completed": seen.levels_completed, "pixels": runs});
        if seen.state != State::NotFinished {
            step["state"] = json!(seen.state);
        }
        if turn > 0 {
            step["turn"] = turn.into();
        }
        self.steps.push(step);
    }
}
