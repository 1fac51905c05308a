//! The config of a teacher. The doc comments here become the config reference.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// A model that is asked, and not trained: the `[teacher]` section of a config, and other sections
/// with its keys.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TeacherSettings {
    /// The kind of teacher. The default contacts no server.
    #[default(TeacherApi::Search)]
    pub api: TeacherApi,
    /// The URL of the teacher's server, up to and including `/v1`.
    #[default = "http://localhost:8000/v1"]
    pub url: String,
    /// The model's name on the server. For a local teacher, its id on the Hugging Face hub, or its
    /// folder.
    #[default = "openai/gpt-oss-120b"]
    pub model: String,
    /// The environment variable that holds the API key. The key is written to no file or log. By
    /// default only api.openai.com is sent a key, from `OPENAI_API_KEY`.
    pub key_variable: Option<String>,
    /// How many episodes the teacher plays at once.
    #[default = 16]
    pub concurrency: usize,
    /// The sampling temperature. The default is the server's own, 1 for Harmony, or `eval.temperature`
    /// for a local teacher.
    pub temperature: Option<f64>,
    /// The reasoning effort, such as `low`, `medium` or `high`. The default is the server's own, or
    /// `medium` for Harmony.
    pub reasoning_effort: Option<String>,
    /// For Chat Completions: the fields of a message in which the teacher gets its earlier
    /// reasoning back. Leave out a field that the server refuses.
    #[default(vec!["reasoning".to_owned(), "reasoning_content".to_owned()])]
    pub reasoning_fields: Vec<String>,
    /// For Harmony: offer `python` as the built-in tool that takes plain code, and not as a
    /// function.
    #[default = true]
    pub builtin_python: bool,
    /// Also show the teacher a picture of each training pair and test input, or of a game's board
    /// at each turn. The student never sees the pictures.
    pub images: bool,
    /// More fields for the body of each request. A table is merged into an existing field of the
    /// same name.
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    pub extra: toml::Table,
    /// Check first whether the teacher interleaves thinking and tool calls, and stop if it does
    /// not.
    #[default = true]
    pub probe: bool,
    /// How long the teacher may take to write one turn.
    #[default = 1800.0]
    pub timeout_seconds: f64,
    /// How often a request is retried after a transient failure, such as a timeout or HTTP 429.
    #[default = 8]
    pub retries: u32,
    /// The price of a million input tokens.
    pub input_price: f64,
    /// The price of a million output tokens.
    pub output_price: f64,
    /// No request is sent once the run has spent this much on the teacher.
    pub max_cost: Option<f64>,
    /// No request is sent once the teacher's input and output tokens in the run add up to this
    /// number.
    pub max_total_tokens: Option<u64>,
}

impl TeacherSettings {
    /// The environment variable that holds the API key, or `None` if no key is sent.
    pub(super) fn key_variable(&self) -> Option<&str> {
        let is_openai = self.url.starts_with("https://api.openai.com/");
        self.key_variable.as_deref().or(is_openai.then_some("OPENAI_API_KEY"))
    }
}

/// A kind of teacher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TeacherApi {
    /// No model: the built-in search over grid operations, or the built-in explorer for games.
    Search,
    /// No server: `distill` loads the model that `model` names, and samples from it itself.
    Local,
    /// The Chat Completions API.
    Chat,
    /// The Responses API.
    Responses,
    /// The Completions API with a GPT-OSS model, whose Harmony format arc-train renders itself.
    Harmony,
}
