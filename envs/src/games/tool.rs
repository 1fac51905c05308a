//! The `python` tool of a game. The model's code runs in a different process from the game, so it
//! cannot read the game's hidden state. Its `act` function sends each action to this module, which
//! passes the action on to the game's process.

use anyhow::{Result, ensure};
use arc_data::traces::ToolResult;
use arc_rollout::cell_result;
use arc_sandbox::{Sandbox, Session, Start};
use serde_json::{Value, json};

use crate::games::action::{Action, NAMES};
use crate::games::game::{Game, Step};
use crate::games::prompt::wording;

const HARNESS: &str = include_str!("../../../python/arc_train/games/harness.py");
/// Illegal actions cost nothing, so a tool call is stopped once it has tried more than this many.
const MAX_REFUSALS: usize = 100;

pub(crate) struct GameTool<'a> {
    pub(crate) sandbox: &'a Sandbox,
    pub(crate) seed: u64,
    /// Whether the model's variables persist from one call to the next.
    pub(crate) is_stateful: bool,
    /// The interpreter that is kept from the previous call, if any.
    pub(crate) session: Option<Session<'a>>,
}

impl<'a> GameTool<'a> {
    /// Runs the model's code, and appends each step that the code takes to `steps`.
    pub(crate) fn run(
        &mut self,
        code: &str,
        game: &mut Game,
        steps: &mut Vec<Step>,
    ) -> Result<ToolResult> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => self.open(game)?,
        };

        let mut refusals = 0;
        let outcome = session.run_answering(code, &mut |arguments| {
            let step = match Action::read(&arguments) {
                Ok(action) => game.act(action)?,
                Err(cause) => Err(cause),
            };
            match step {
                Ok(step) => {
                    steps.push(step);
                    Ok(Some(harness_variables(game)))
                }
                Err(cause) => {
                    refusals += 1;
                    // Giving no answer stops the code.
                    Ok((refusals <= MAX_REFUSALS).then(|| json!({"error": cause})))
                }
            }
        })?;

        self.session = (self.is_stateful && !outcome.variables_lost).then_some(session);
        Ok(cell_result(outcome, self.is_stateful.then(|| wording("lost"))))
    }

    /// Starts an interpreter with the harness loaded and the game's current state in its variables.
    fn open(&self, game: &Game) -> Result<Session<'a>> {
        let mut session = self.sandbox.session(Start { seed: self.seed, ..Start::default() });
        let loaded = session.load(HARNESS)?;
        let shown = session.call("_show", &harness_variables(game))?;
        for outcome in [loaded, shown] {
            ensure!(outcome.result.is_ok(), "the game's harness fails: {:?}", outcome.result);
        }
        Ok(session)
    }
}

/// The argument of the harness's `_show`, which sets the variables that the model's code can read.
fn harness_variables(game: &Game) -> Value {
    let Some(Step { observation, .. }) = game.last() else { return Value::Null };
    let action_names: Vec<_> =
        observation.available_actions.iter().filter_map(|&id| NAMES.get(usize::from(id))).collect();
    let frames: Vec<_> = observation.animation.iter().chain([&observation.frame]).collect();
    let status = json!({
        "state": observation.state,
        "levels_completed": observation.levels_completed,
        "levels": observation.levels,
        "available_actions": action_names,
        "actions_left": game.actions_left(),
    });
    json!({"frames": frames, "status": status})
}
