//! The `python` tool of a game. Its interpreter holds nothing of the game: `act` asks us, and we
//! ask the game's process.

use anyhow::{Result, ensure};
use arc_data::traces::ToolResult;
use arc_rollout::cell_result;
use arc_sandbox::{Sandbox, Session, Start};
use serde_json::{Value, json};

use crate::games::action::{Action, NAMES};
use crate::games::game::{Game, Step};
use crate::games::prompt::wording;

const HARNESS: &str = include_str!("../../../python/arc_train/games/harness.py");
/// Illegal actions cost nothing, so code that goes on after so many in one call is ended.
const MOST_REFUSALS: usize = 100;

pub(crate) struct GameTool<'a> {
    pub(crate) sandbox: &'a Sandbox,
    pub(crate) seed: u64,
    pub(crate) is_stateful: bool,
    pub(crate) session: Option<Session<'a>>,
}

impl<'a> GameTool<'a> {
    /// Adds each step that the code takes to `steps`.
    pub(crate) fn run(
        &mut self,
        code: &str,
        game: &mut Game,
        steps: &mut Vec<Step>,
    ) -> Result<ToolResult> {
        let mut session = self.session.take().map_or_else(|| self.open(game), Ok)?;
        let mut refusals = 0;
        let outcome = session.run_answering(code, &mut |arguments| {
            let step = match Action::read(&arguments) {
                Ok(action) => game.act(action)?,
                Err(cause) => Err(cause),
            };
            refusals += usize::from(step.is_err());
            Ok(match step {
                Ok(step) => {
                    steps.push(step);
                    Some(variables(game))
                }
                Err(cause) => (refusals <= MOST_REFUSALS).then(|| json!({"error": cause})),
            })
        })?;
        self.session = (self.is_stateful && !outcome.variables_lost).then_some(session);
        Ok(cell_result(outcome, self.is_stateful.then(|| wording("lost"))))
    }

    fn open(&self, game: &Game) -> Result<Session<'a>> {
        let mut session = self.sandbox.session(Start { seed: self.seed, ..Start::default() });
        for outcome in [session.load(HARNESS)?, session.call("_show", &variables(game))?] {
            ensure!(outcome.result.is_ok(), "the game's harness fails: {:?}", outcome.result);
        }
        Ok(session)
    }
}

/// What the harness's `_show` takes.
fn variables(game: &Game) -> Value {
    let Some(Step { observation: seen, .. }) = game.last() else { return Value::Null };
    let names = seen.available_actions.iter().filter_map(|&id| NAMES.get(usize::from(id)));
    let status = json!({
        "state": seen.state,
        "levels_completed": seen.levels_completed,
        "levels": seen.levels,
        "available_actions": Vec::from_iter(names),
        "actions_left": game.actions_left(),
    });
    json!({"frames": Vec::from_iter(seen.animation.iter().chain([&seen.frame])), "status": status})
}
