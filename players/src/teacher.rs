//! The teacher of `teacher.api = "search"`. It plays through the real harness.

use std::any::Any;

use anyhow::{Context, Result};
use arc_datasets::SearchTeacher;
use arc_games::{GameSettings, Observation, Step};
use arc_rollout::{Agent, EpisodeStart, Policy, Reply, Segment};
use arc_traces::{ToolCall, Turn};
use serde_json::Map;

use crate::player::{Plan, Player};
use crate::router::Router;

/// Sends a game to the [`Router`], and a static puzzle to the search.
pub struct BuiltInTeacher;

struct GameTeacher {
    router: Router,
    last: Option<Observation>,
}

impl Policy for BuiltInTeacher {
    fn concurrency(&self) -> usize {
        SearchTeacher.concurrency()
    }

    fn start<'a>(&'a self, episode: EpisodeStart<'a>) -> Result<Box<dyn Agent + 'a>> {
        let Some(GameSettings { predictor, .. }) = episode.input.downcast_ref() else {
            return SearchTeacher.start(episode);
        };
        Ok(Box::new(GameTeacher { router: Router::new(episode.seed, *predictor), last: None }))
    }
}

impl Agent for GameTeacher {
    fn observe(&mut self, observation: &dyn Any) {
        for step in observation.downcast_ref::<Vec<Step>>().into_iter().flatten() {
            self.router.observe(step);
            self.last = Some(step.observation.clone());
        }
    }

    fn reply(&mut self, segment: &Segment, _max_tokens: usize) -> Result<Reply> {
        let seen = self.last.as_ref().context("the game has shown nothing")?;
        let mut turn = Turn::default();
        if segment.is_forced || segment.wants_summary() {
            turn.content =
                format!("{} of {} levels are complete.", seen.levels_completed, seen.levels);
        } else {
            let Plan { actions, reason } = self.router.plan(seen);
            let code = Vec::from_iter(actions.iter().map(|action| action.code())).join("\n");
            let arguments = Map::from_iter([("code".to_owned(), code.into())]);
            (turn.reasoning, turn.calls) =
                (reason, vec![ToolCall { name: "python".into(), arguments }]);
        }
        Ok(Reply::Written { turn, was_cut: false })
    }
}
