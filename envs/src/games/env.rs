//! The [`Env`] of a game. The model acts by calling `act` in the `python` tool, and each tool result
//! ends with a description of the board.

use anyhow::{Context, Result};
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_rollout::{Ending, Env, EnvBuilder, EnvStart, NO_OUTPUT, Outcome, Segment, code_of};
use arc_sandbox::Sandbox;
use serde_json::{Value, json};

use crate::games::board_text::{Layout, board, changes};
use crate::games::catalog::GameSpec;
use crate::games::engine::{GameEngine, Observation, State};
use crate::games::game::{Game, Step, Watcher, available};
use crate::games::players::GameTeacher;
use crate::games::prompt::wording;
use crate::games::settings::{GameReward, GameSettings};
use crate::games::tool::GameTool;

/// The key in an episode's record that holds the [`crate::games::GameResult`] and its `replay`.
pub const GAME_KEY: &str = "game";
/// How many turns in a row may call no tool before the episode ends.
const MAX_IDLE_TURNS: usize = 2;

/// Makes an environment for each episode of one game.
pub(super) struct GameEnvBuilder<'a> {
    pub(super) spec: GameSpec,
    pub(super) settings: &'a GameSettings,
    pub(super) engine: &'a GameEngine,
    /// Where the player's code runs.
    pub(super) sandbox: &'a Sandbox,
    /// Whether the player's variables last from call to call.
    pub(super) is_stateful: bool,
    pub(super) watcher: Option<Watcher<'a>>,
}

struct GameEnv<'a> {
    task: &'a GameEnvBuilder<'a>,
    tool: GameTool<'a>,
    /// `None` until `reset` has started the game.
    game: Option<Game<'a>>,
    /// The steps that the current turn has taken so far.
    current_steps: Vec<Step>,
    /// The steps that the previous turn took, which the built-in teacher reads. For the first turn,
    /// the initial board.
    previous_steps: Vec<Step>,
    /// How many turns in a row have called no tool.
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

        Box::new(GameEnv {
            task: self,
            tool,
            game: None,
            current_steps: Vec::new(),
            previous_steps: Vec::new(),
            idle_turns: 0,
            teacher: None,
        })
    }

    fn to_json(&self) -> Value {
        self.spec.facts.clone()
    }
}

impl Env for GameEnv<'_> {
    /// Starts the game, and returns only the first board. The caller adds the board to the prompt.
    fn reset(&mut self) -> Result<Conversation> {
        let GameEnvBuilder { ref spec, settings, engine, watcher, .. } = *self.task;
        let game = self.game.insert(Game::start(engine, spec, settings.max_actions, watcher)?);
        let first = game.last().with_context(|| game.result().error.clone().unwrap_or_default())?;
        self.current_steps = vec![first.clone()];

        let first_board = describe_state(None, &first.observation, game.actions_left());
        let messages = vec![Message::User(first_board)];
        Ok(Conversation { messages, ..Conversation::default() })
    }

    fn begin_turn(&mut self) {
        if let Some(game) = &mut self.game {
            game.turn += 1;
        }
        self.previous_steps = std::mem::take(&mut self.current_steps);
    }

    fn state_picture(&self) -> Result<Option<Vec<u8>>> {
        let last_step = self.game.as_ref().and_then(Game::last);
        last_step.map(|step| step.observation.frame.png()).transpose()
    }

    fn teacher_turn(&mut self, segment: &Segment) -> Result<Turn> {
        let new_teacher = || GameTeacher::new(self.tool.seed, self.task.settings.predictor);
        self.teacher.get_or_insert_with(new_teacher).next_turn(&self.previous_steps, segment)
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let game = self.game.as_mut().context("the game has not been started")?;
        let code = match code_of(call) {
            Ok(code) => code,
            Err(refusal) => return Ok(refusal),
        };

        let step_before = game.last().cloned();
        let earlier_step_count = self.current_steps.len();
        let mut result = self.tool.run(code, game, &mut self.current_steps)?;
        self.idle_turns = 0;

        // The board is described only if the code has acted.
        if let Some(before) = step_before
            && let Some(after) = self.current_steps[earlier_step_count..].last()
        {
            let state =
                describe_state(Some(&before.observation), &after.observation, game.actions_left());
            result.content = match result.content.as_str() {
                NO_OUTPUT => state,
                printed => format!("{printed}\n{state}"),
            };
        }
        Ok(result)
    }

    fn reply(&mut self, _: &str) -> Result<Option<String>> {
        self.idle_turns += 1;
        Ok((self.idle_turns <= MAX_IDLE_TURNS).then(|| wording("go on").to_owned()))
    }

    fn is_done(&self) -> bool {
        self.game.as_ref().is_some_and(Game::is_over)
    }

    fn last_turn(&self, _: Ending) -> String {
        wording("last turn").to_owned()
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        let game = self.game.context("the game has not been started")?;
        Ok(outcome_of(game, self.task.settings.reward))
    }
}

/// The outcome of a finished game. `reward` chooses which kind of reward counts, but both kinds are
/// recorded as reward parts. The episode has passed if the game is won.
pub fn outcome_of(game: Game, reward: GameReward) -> Outcome {
    let result = game.result();
    let share_of_levels = result.levels_completed as f64 / result.levels.max(1) as f64;

    let mut outcome = Outcome { passed: Some(result.won), ..Outcome::default() };
    outcome.reward_parts.insert(GameReward::Score.name().to_owned(), result.score);
    outcome.reward_parts.insert(GameReward::Levels.name().to_owned(), share_of_levels);
    outcome.reward = outcome.reward_parts.get(reward.name()).copied();

    let mut record = json!(result);
    record["replay"] = game.replay.steps.into();
    outcome.info.insert(GAME_KEY.to_owned(), record);
    outcome
}

/// Describes the game's state to the model. To save tokens, whatever is unchanged since `before` is
/// left out, unless a new level has begun.
fn describe_state(before: Option<&Observation>, now: &Observation, actions_left: usize) -> String {
    let before = before.filter(|before| before.levels_completed == now.levels_completed);
    let layout = Layout::of(&now.frame);

    let mut lines = Vec::new();
    if let Some(before) = before {
        lines.push(changes(&before.frame, &now.frame));
    } else {
        let level = (now.levels_completed + 1).min(now.levels);
        lines.push(format!("Level {level} of {}.", now.levels));
    }
    if before.is_none_or(|before| before.available_actions != now.available_actions) {
        lines.push(format!("Actions: {}.", available(now)));
    }
    if before.is_none_or(|before| Layout::of(&before.frame) != layout) {
        lines.push(layout.heading());
    }
    if before.is_none_or(|before| before.frame != now.frame) {
        lines.push(board(&now.frame, layout));
    }
    if now.state == State::GameOver {
        lines.push("The level is lost.".to_owned());
    }
    lines.push(format!("Actions left: {actions_left}"));
    lines.join("\n")
}
