use anyhow::{Result, bail};

use crate::games::{Action, Game, Observation, Step};

/// Actions to take in a row: at least one.
pub struct Plan {
    pub actions: Vec<Action>,
    /// Becomes the thinking of a teacher's turn.
    pub reason: String,
}

impl Plan {
    pub(crate) fn new(actions: Vec<Action>, reason: impl Into<String>) -> Self {
        Self { actions, reason: reason.into() }
    }
}

pub trait Player {
    /// Gets every step, the game's start too. False if the rest of its plan no longer holds.
    fn observe(&mut self, step: &Step) -> bool;

    /// `seen` is that of the last step.
    fn plan(&mut self, seen: &Observation) -> Plan;
}

/// Plays until the game is over.
pub fn play(player: &mut dyn Player, game: &mut Game) -> Result<()> {
    let Some(mut last) = game.last().cloned() else { return Ok(()) };
    player.observe(&last);
    while !game.is_over() {
        for (place, action) in player.plan(&last.observation).actions.into_iter().enumerate() {
            match game.act(action)? {
                Ok(step) => last = step,
                // An earlier action of the plan may have changed what is legal.
                Err(_) if place > 0 || game.is_over() => break,
                Err(cause) => bail!("the player took the illegal action `{action}`: {cause}"),
            }
            if !player.observe(&last) {
                break;
            }
        }
    }
    Ok(())
}
