//! The [`Env`] of a game.

use anyhow::{Context, Result};
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_rollout::{Ending, Env, EnvBuilder, EnvStart, NO_OUTPUT, Outcome, Segment, code_of};
use arc_sandbox::Sandbox;
use serde_json::{Value, json};

use crate::games::board_text::{Layout, board, changes};
use crate::games::catalog::GameSpec;
use crate::games::engine::{Engine, Observation, State};
use crate::games::game::{Game, Step, Watcher, available};
use crate::games::players::GameTeacher;
use crate::games::prompt::wording;
use crate::games::settings::{GameReward, GameSettings};
use crate::games::tool::GameTool;

/// In an episode's record: its [`crate::games::GameResult`], with the `replay`.
pub const GAME_KEY: &str = "game";
/// How many turns in a row may call no tool, and be asked again.
const MOST_IDLE_TURNS: usize = 2;

pub(super) struct GameEnvBuilder<'a> {
    pub(super) spec: GameSpec,
    pub(super) settings: &'a GameSettings,
    pub(super) engine: &'a Engine,
    /// Where the player's code runs.
    pub(super) sandbox: &'a Sandbox,
    pub(super) is_stateful: bool,
    pub(super) watcher: Option<Watcher<'a>>,
}

struct GameEnv<'a> {
    task: &'a GameEnvBuilder<'a>,
    tool: GameTool<'a>,
    /// From `reset` on.
    game: Option<Game<'a>>,
    /// The steps that the agent has not been given yet, and those that it was given last.
    fresh: Vec<Step>,
    given: Vec<Step>,
    idle_turns: usize,
    /// The built-in teacher, from its first turn on.
    teacher: Option<GameTeacher>,
}

impl EnvBuilder for GameEnvBuilder<'_> {
    fn id(&self) -> &str {
        &self.spec.id
    }

    fn build(&self, EnvStart { seed, .. }: EnvStart) -> Box<dyn Env + '_> {
        let Self { sandbox, is_stateful, .. } = *self;
        let tool = GameTool { sandbox, seed, is_stateful, session: None };
        let (fresh, given) = Default::default();
        Box::new(GameEnv {
            task: self,
            tool,
            game: None,
            fresh,
            given,
            idle_turns: 0,
            teacher: None,
        })
    }

    fn to_json(&self) -> Value {
        self.spec.facts.clone()
    }
}

impl Env for GameEnv<'_> {
    /// Only the first board. The prompt that it joins is the caller's.
    fn reset(&mut self) -> Result<Conversation> {
        let GameEnvBuilder { ref spec, settings, engine, watcher, .. } = *self.task;
        let game = self.game.insert(Game::start(engine, spec, settings.max_actions, watcher)?);
        let first = game.last().with_context(|| game.result().error.clone().unwrap_or_default())?;
        self.fresh = vec![first.clone()];
        let messages = vec![Message::User(report(None, &first.observation, game.actions_left()))];
        Ok(Conversation { messages, ..Conversation::default() })
    }

    fn begin_turn(&mut self) {
        self.game.iter_mut().for_each(|game| game.turn += 1);
        self.given = std::mem::take(&mut self.fresh);
    }

    fn state_picture(&self) -> Result<Option<Vec<u8>>> {
        let last_step = self.game.as_ref().and_then(Game::last);
        last_step.map(|step| step.observation.frame.png()).transpose()
    }

    fn teacher_turn(&mut self, segment: &Segment) -> Result<Turn> {
        let new_teacher = || GameTeacher::new(self.tool.seed, self.task.settings.predictor);
        self.teacher.get_or_insert_with(new_teacher).next_turn(&self.given, segment)
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let game = self.game.as_mut().context("the game has not been started")?;
        let code = match code_of(call) {
            Ok(code) => code,
            Err(refusal) => return Ok(refusal),
        };
        let (before, earlier) = (game.last().cloned(), self.fresh.len());
        let mut result = self.tool.run(code, game, &mut self.fresh)?;
        self.idle_turns = 0;
        if let Some((before, after)) = before.zip(self.fresh[earlier..].last()) {
            let report = report(Some(&before.observation), &after.observation, game.actions_left());
            result.content = match &result.content[..] {
                NO_OUTPUT => report,
                printed => format!("{printed}\n{report}"),
            };
        }
        Ok(result)
    }

    fn reply(&mut self, _: &str) -> Result<Option<String>> {
        self.idle_turns += 1;
        Ok((self.idle_turns <= MOST_IDLE_TURNS).then(|| wording("go on").to_owned()))
    }

    fn is_done(&self) -> bool {
        self.game.as_ref().is_some_and(Game::is_over)
    }

    fn last_turn(&self, _: Ending) -> String {
        wording("last turn").to_owned()
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(outcome_of(
            self.game.context("the game has not been started")?,
            self.task.settings.reward,
        ))
    }
}

/// Both rewards are among its parts, and it has passed if the game is won.
pub fn outcome_of(game: Game, reward: GameReward) -> Outcome {
    let (result, mut outcome) = (game.result(), Outcome::default());
    let levels = result.levels_completed as f64 / result.levels.max(1) as f64;
    let parts = [(GameReward::Score, result.score), (GameReward::Levels, levels)];
    outcome.reward_parts = parts.map(|(kind, value)| (kind.name().to_owned(), value)).into();
    outcome.reward = outcome.reward_parts.get(reward.name()).copied();
    outcome.passed = Some(result.won);
    let mut record = json!(result);
    record["replay"] = game.replay.steps.into();
    outcome.info.insert(GAME_KEY.to_owned(), record);
    outcome
}

/// What is the same as `before` is not said again.
fn report(before: Option<&Observation>, now: &Observation, actions_left: usize) -> String {
    let level = (now.levels_completed + 1).min(now.levels);
    let before = before.filter(|before| before.levels_completed == now.levels_completed);
    let mut lines = vec![match before {
        Some(before) => changes(&before.frame, &now.frame),
        None => format!("Level {level} of {}.", now.levels),
    }];
    if before.is_none_or(|before| before.available_actions != now.available_actions) {
        lines.push(format!("Actions: {}.", available(now)));
    }
    let layout = Layout::of(&now.frame);
    if before.is_none_or(|before| Layout::of(&before.frame) != layout) {
        lines.push(layout.heading());
    }
    if before.is_none_or(|before| before.frame != now.frame) {
        lines.push(board(&now.frame, layout));
    }
    lines.extend((now.state == State::GameOver).then(|| "The level is lost.".to_owned()));
    lines.push(format!("Actions left: {actions_left}"));
    lines.join("\n")
}
