//! Stores a game's frames compactly: each step holds only the runs of pixels that its action
//! changed.

use serde_json::{Value, json};

use crate::games::action::Action;
use crate::games::engine::{Observation, State};
use crate::games::frame::{Frame, PIXELS, hex};

/// A run continues across up to this many unchanged pixels, which take less space than a new run.
const MAX_GAP: usize = 8;

#[derive(Default)]
pub(crate) struct Replay {
    pub(crate) steps: Vec<Value>,
}

impl Replay {
    /// Appends a step. The first step has no action and no frame `before`. `turn` counts the
    /// model's turns from 1, and is 0 if no turn has begun.
    pub(crate) fn add(
        &mut self,
        before: Option<&Frame>,
        action: Option<Action>,
        observation: &Observation,
        turn: usize,
    ) {
        let mut step = json!({
            "action": action.map(|action| action.to_string()),
            "levels_completed": observation.levels_completed,
            "pixels": changed_runs(before, &observation.frame),
        });
        if observation.state != State::NotFinished {
            step["state"] = json!(observation.state);
        }
        if turn > 0 {
            step["turn"] = turn.into();
        }
        self.steps.push(step);
    }
}

/// Each run is the index of its first pixel, and a string with a hexadecimal digit for each pixel.
fn changed_runs(before: Option<&Frame>, after: &Frame) -> Vec<Value> {
    let pixels = after.pixels();
    let changed: Vec<usize> = (0..PIXELS)
        .filter(|&index| before.is_none_or(|before| before.pixels()[index] != pixels[index]))
        .collect();

    let mut runs = Vec::new();
    for run in changed.chunk_by(|previous, next| next - previous <= MAX_GAP + 1) {
        let first = run[0];
        let last = run[run.len() - 1];
        runs.push(json!([first, hex(&pixels[first..=last])]));
    }
    runs
}
