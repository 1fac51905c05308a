//! The supported chat formats, under the names that `model.chat_format` takes.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::value::{Error, StrDeserializer};
use serde::{Deserialize, Serialize};

/// Models that share a chat format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ChatFamily {
    /// Qwen3, and ChatML models that have no tools of their own.
    #[serde(rename = "qwen3")]
    Qwen3,
    /// Qwen3.5 to 3.8.
    #[serde(rename = "qwen3.5")]
    Qwen3_5,
    /// Qwen2.5.
    #[serde(rename = "qwen2.5")]
    Qwen2_5,
    /// Llama 3 to 3.3.
    #[serde(rename = "llama3")]
    Llama3,
    /// gpt-oss.
    #[serde(rename = "harmony")]
    Harmony,
    /// Gemma 4.
    #[serde(rename = "gemma4")]
    Gemma4,
}

impl ChatFamily {
    pub(crate) const ALL: [Self; 6] =
        [Self::Qwen3, Self::Qwen3_5, Self::Qwen2_5, Self::Llama3, Self::Harmony, Self::Gemma4];

    /// Whether the family's official template has a place for thinking.
    pub(crate) fn has_thinking(self) -> bool {
        !matches!(self, Self::Qwen2_5 | Self::Llama3)
    }

    /// Whether a tool result is written with the name of the tool that was called.
    pub(crate) fn names_tool_results(self) -> bool {
        matches!(self, Self::Harmony | Self::Gemma4)
    }
}

impl fmt::Display for ChatFamily {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl FromStr for ChatFamily {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::deserialize(StrDeserializer::new(name))
    }
}
