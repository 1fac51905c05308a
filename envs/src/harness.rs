//! The harness: how a task is put to a model, and which tools the model has.

use arc_rollout::Persona;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::puzzles::grid_format::GridFormat;

/// The `[harness]` section of a config. Every option is off by default, because what a model learns
/// under a simple harness carries over better.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Harness {
    /// How much the prompt explains.
    pub prompt: Prompt,
    /// How the prompt writes grids.
    pub grid_format: GridFormat,
    /// Name the ten colours in the prompt.
    pub legend: bool,
    /// Whether the model has a `python` tool, and of which kind.
    pub python: PythonTool,
    /// Offer a `think` tool, which does nothing.
    pub think: bool,
    /// Tell the model of the `arc_utils` library, and offer the `lookup_util` tool.
    pub utils: bool,
    /// How the model gives its answer, which ends the episode.
    pub answer: Answer,
    /// Send back a program that does not reproduce the training pairs, with its first fault. An
    /// episode whose program never does earns 0.
    pub check: bool,
    /// A system prompt.
    pub system: Option<String>,
    /// A template for the user's message. In it `{{prompt}}` is the usual message, `{{grids}}` is a
    /// puzzle's grids, and `{{NAME}}` is a row's field.
    pub template: Option<String>,
    /// Further tools: typed Python functions with docstrings, as `file.py:name` or `module:name`.
    pub tools: Vec<String>,
    /// Roles that the model plays in turn: `analyst`, `validator`, `implementer`, `tester`, or
    /// `{ name, prompt }`.
    #[schemars(with = "Vec<serde_json::Value>")]
    pub personas: Vec<Persona>,
    /// Whether the config gives `harness.python`. Only then do rows get that tool.
    #[serde(skip)]
    pub names_python: bool,
}

impl Harness {
    /// The keys that hold the user's own text and code. All others are options of the built-in harness.
    pub const USER_KEYS: [&str; 4] = ["system", "template", "tools", "personas"];

    /// The same harness, with the options that only puzzles have at their defaults.
    pub fn without_puzzle_options(&self) -> Self {
        Self {
            grid_format: GridFormat::default(),
            legend: false,
            think: false,
            utils: false,
            answer: Answer::default(),
            check: false,
            ..self.clone()
        }
    }
}

/// A prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    /// Explains the task, the tools and the answer.
    #[default]
    Full,
    /// The grids and one line. The tools work but are not announced, so only a student that was
    /// trained on this prompt knows of them. It saves a small model a few hundred tokens.
    Brief,
}

/// The `python` tool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PythonTool {
    /// Variables last from call to call.
    #[default]
    Stateful,
    /// Each call has a fresh interpreter.
    Stateless,
    /// There is none: plain chain of thought.
    None,
}

/// A kind of answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// A code block that defines `transform`.
    #[default]
    Program,
    /// A call of `submit_grid` for each test input. The last of them ends the episode.
    Grid,
}

impl Answer {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Grid { "grid" } else { "program" }
    }
}
