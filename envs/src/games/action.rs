//! The actions that a player can take in a game, and how the Python tool spells them.

use std::fmt;

use serde_json::Value;

use crate::games::frame::SIDE;

/// The actions' names, indexed by [`Action::id`]. A game need not move anything in the direction
/// that a name says.
pub(crate) const NAMES: [&str; 8] =
    ["reset", "up", "down", "left", "right", "interact", "click", "undo"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    /// Starts the level again.
    Reset,
    Up,
    Down,
    Left,
    Right,
    Interact,
    Click {
        x: u8,
        y: u8,
    },
    Undo,
}

impl Action {
    /// Every action except the reset and the clicks.
    pub const KEYS: [Self; 6] =
        [Self::Up, Self::Down, Self::Left, Self::Right, Self::Interact, Self::Undo];

    /// A click on the pixel whose index is `64 * y + x`.
    pub fn click(index: usize) -> Self {
        Self::Click { x: (index % SIDE) as u8, y: (index / SIDE) as u8 }
    }

    /// The action's number in ARC-AGI-3's API.
    pub fn id(self) -> u8 {
        match self {
            Self::Reset => 0,
            Self::Up => 1,
            Self::Down => 2,
            Self::Left => 3,
            Self::Right => 4,
            Self::Interact => 5,
            Self::Click { .. } => 6,
            Self::Undo => 7,
        }
    }

    pub fn name(self) -> &'static str {
        NAMES[usize::from(self.id())]
    }

    /// The line of Python that takes this action in the harness.
    pub fn code(self) -> String {
        match self {
            Self::Click { x, y } => format!("act('click', {x}, {y})"),
            _ => format!("act('{}')", self.name()),
        }
    }

    /// Parses the arguments of the harness's `act`: an action's name or number, and a click's `x`
    /// and `y`. The error is shown to the model.
    pub(crate) fn read(arguments: &Value) -> Result<Self, String> {
        let mut all = [Self::Reset, Self::click(0)].into_iter().chain(Self::KEYS);
        let Some(action) = all.find(|action| action.is_named_by(&arguments["action"])) else {
            return Err(format!("the actions are {}", NAMES.join(", ")));
        };

        if matches!(action, Self::Click { .. }) {
            return match (coordinate(&arguments["x"]), coordinate(&arguments["y"])) {
                (Some(x), Some(y)) => Ok(Self::Click { x, y }),
                _ => Err("a click needs x and y, whole numbers from 0 to 63".to_owned()),
            };
        }
        if !arguments["x"].is_null() || !arguments["y"].is_null() {
            return Err(format!("{action} takes no x or y"));
        }
        Ok(action)
    }

    fn is_named_by(self, name_or_id: &Value) -> bool {
        name_or_id.as_u64() == Some(self.id().into())
            || name_or_id.as_str().is_some_and(|name| name.eq_ignore_ascii_case(self.name()))
    }
}

/// Accepts a whole number that lies on the board, even if it is written as a float.
fn coordinate(value: &Value) -> Option<u8> {
    let number = value.as_f64()?;
    let is_valid = number.fract() == 0.0 && (0.0..SIDE as f64).contains(&number);
    is_valid.then_some(number as u8)
}

impl fmt::Display for Action {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Click { x, y } => write!(out, "click {x},{y}"),
            _ => out.write_str(self.name()),
        }
    }
}
