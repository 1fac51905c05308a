use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// A model behind an API: the `[teacher]` section of a config, and those shaped like it.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TeacherSettings {
    /// What kind it is. The default contacts no one.
    #[default(TeacherApi::Search)]
    pub api: TeacherApi,
    /// Its server, up to and including `/v1`.
    #[default = "http://localhost:8000/v1"]
    pub url: String,
    /// Its name there.
    #[default = "openai/gpt-oss-120b"]
    pub model: String,
    /// The environment variable that holds the key, which reaches no file or log. By default only
    /// api.openai.com gets one, from `OPENAI_API_KEY`.
    pub key_variable: Option<String>,
    /// How many episodes it plays at once.
    #[default = 16]
    pub concurrency: usize,
    /// By default the server's own, but 1 for Harmony.
    pub temperature: Option<f64>,
    /// Such as `low`, `medium` or `high`. By default the server's own, but `medium` for Harmony.
    pub reasoning_effort: Option<String>,
    /// Chat Completions: the fields in which it gets its earlier reasoning back. Leave one out
    /// for a server that refuses it.
    #[default(vec!["reasoning".to_owned(), "reasoning_content".to_owned()])]
    pub reasoning_fields: Vec<String>,
    /// Harmony: offer `python` as the built-in tool that takes plain code, and not as a function.
    #[default = true]
    pub builtin_python: bool,
    /// Also show it each pair and test input as a picture, or a game's board at each turn. The
    /// student never sees them.
    pub images: bool,
    /// More fields for each request. A table adds to one that is there.
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    pub extra: toml::Table,
    /// Check first whether it interleaves thinking and tool calls, and stop if it does not.
    #[default = true]
    pub probe: bool,
    /// How long one turn may take.
    #[default = 1800.0]
    pub timeout_seconds: f64,
    /// How often a request is repeated after a failure that may pass.
    #[default = 8]
    pub retries: u32,
    /// The price of a million tokens that it reads.
    pub input_price: f64,
    /// The price of a million that it writes.
    pub output_price: f64,
    /// No request is sent once the run has spent this much on it.
    pub max_cost: Option<f64>,
    /// The same, in tokens read and written.
    pub max_total_tokens: Option<u64>,
}

impl TeacherSettings {
    pub(crate) fn key_variable(&self) -> Option<&str> {
        let usual = self.url.starts_with("https://api.openai.com/").then_some("OPENAI_API_KEY");
        self.key_variable.as_deref().or(usual)
    }
}

/// A kind of teacher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TeacherApi {
    /// No model: the built-in search over grid operations, and for games the explorer.
    Search,
    /// Chat Completions.
    Chat,
    /// Responses.
    Responses,
    /// Completions of GPT-OSS, whose format we render ourselves.
    Harmony,
}
