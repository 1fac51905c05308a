use std::fmt;

use serde_json::Value;

use crate::games::frame::SIDE;

/// By ARC-AGI-3's numbers. A game need not move anything in the direction that a name says.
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
    /// All but the reset and the clicks.
    pub const KEYS: [Self; 6] =
        [Self::Up, Self::Down, Self::Left, Self::Right, Self::Interact, Self::Undo];

    /// A click on the pixel with that index.
    pub fn click(index: usize) -> Self {
        Self::Click { x: (index % SIDE) as u8, y: (index / SIDE) as u8 }
    }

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

    /// The line of Python that takes it in the harness.
    pub fn code(self) -> String {
        match self {
            Self::Click { x, y } => format!("act('click', {x}, {y})"),
            _ => format!("act('{}')", self.name()),
        }
    }

    /// From the arguments of the harness's `act`: a name or a number, and a click's place.
    pub(crate) fn read(arguments: &Value) -> Result<Self, String> {
        let is_named = |action: &Self| {
            let given = &arguments["action"];
            given.as_u64() == Some(action.id().into())
                || given.as_str().is_some_and(|name| name.eq_ignore_ascii_case(action.name()))
        };
        let action = [Self::Reset, Self::click(0)].into_iter().chain(Self::KEYS).find(is_named);
        let coordinate = |key: &str| {
            let number = arguments[key].as_f64().filter(|number| number.fract() == 0.0);
            number.filter(|number| (0.0..SIDE as f64).contains(number)).map(|number| number as u8)
        };
        match (action, coordinate("x").zip(coordinate("y"))) {
            (None, _) => Err(format!("the actions are {}", NAMES.join(", "))),
            (Some(Self::Click { .. }), Some((x, y))) => Ok(Self::Click { x, y }),
            (Some(Self::Click { .. }), None) => {
                Err("a click needs x and y, whole numbers from 0 to 63".to_owned())
            }
            (Some(key), _) if arguments["x"].is_null() && arguments["y"].is_null() => Ok(key),
            (Some(key), _) => Err(format!("{key} takes no x or y")),
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Click { x, y } => write!(out, "click {x},{y}"),
            _ => out.write_str(self.name()),
        }
    }
}
