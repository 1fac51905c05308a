//! The interface of a built-in player, and the loop that lets a player play a game.

use anyhow::{Result, bail};

use crate::games::{Action, Game, Observation, Step};

/// One or more actions to take in a row.
pub struct PlannedActions {
    pub actions: Vec<Action>,
    /// Why the player takes the actions. A teacher's turn has this text as its reasoning.
    pub reason: String,
}

impl PlannedActions {
    pub(crate) fn new(actions: Vec<Action>, reason: impl Into<String>) -> Self {
        Self { actions, reason: reason.into() }
    }
}

pub trait Player {
    /// Receives every step, including the game's start. Returns false if the rest of the current
    /// plan should be dropped.
    fn observe(&mut self, step: &Step) -> bool;

    /// Chooses the next actions. `observation` belongs to the latest step.
    fn plan(&mut self, observation: &Observation) -> PlannedActions;
}

/// Plays until the game is over.
pub fn play(player: &mut dyn Player, game: &mut Game) -> Result<()> {
    let Some(mut last) = game.last().cloned() else { return Ok(()) };
    player.observe(&last);
    while !game.is_over() {
        let plan = player.plan(&last.observation);
        for (index, action) in plan.actions.into_iter().enumerate() {
            match game.act(action)? {
                Ok(step) => last = step,
                // An earlier action of the plan may have changed what is legal.
                Err(_) if index > 0 || game.is_over() => break,
                Err(cause) => bail!("the player took the illegal action `{action}`: {cause}"),
            }
            if !player.observe(&last) {
                break;
            }
        }
    }
    Ok(())
}
