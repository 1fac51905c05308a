//! The built-in teacher of games. It writes the [`Router`]'s plans as calls of the Python tool.

use anyhow::{Context, Result};
use arc_data::traces::{ToolCall, Turn};
use arc_rollout::Segment;
use serde_json::Map;

use crate::games::action::Action;
use crate::games::engine::Observation;
use crate::games::game::Step;
use crate::games::players::player::{PlannedActions, Player};
use crate::games::players::router::Router;

pub(crate) struct GameTeacher {
    router: Router,
    last_observation: Option<Observation>,
}

impl GameTeacher {
    pub(crate) fn new(seed: u64, uses_predictor: bool) -> Self {
        Self { router: Router::new(seed, uses_predictor), last_observation: None }
    }

    /// `new_steps` are the game's steps since the teacher's last turn.
    pub(crate) fn next_turn(&mut self, new_steps: &[Step], segment: &Segment) -> Result<Turn> {
        for step in new_steps {
            self.router.observe(step);
            self.last_observation = Some(step.observation.clone());
        }
        let observation = self.last_observation.as_ref().context("the game has shown nothing")?;

        if segment.is_forced || segment.wants_summary() {
            let content = format!(
                "{} of {} levels are complete.",
                observation.levels_completed, observation.levels
            );
            return Ok(Turn { content, ..Turn::default() });
        }

        let PlannedActions { actions, reason } = self.router.plan(observation);
        let lines: Vec<String> = actions.into_iter().map(Action::code).collect();
        let code = lines.join("\n");
        let arguments = Map::from_iter([("code".to_owned(), code.into())]);
        let call = ToolCall { name: "python".into(), arguments };
        Ok(Turn { reasoning: reason, content: String::new(), calls: vec![call] })
    }
}
