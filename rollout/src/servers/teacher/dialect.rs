//! The parts of a request that some providers need and other providers refuse. Each such feature is
//! sent until an error message from the provider names it.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use serde_json::Value;

use super::settings::{TeacherApi, TeacherSettings};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Feature {
    /// A copy of the token limit in `max_tokens`. DeepSeek reads only this field, and OpenAI
    /// refuses it beside `max_completion_tokens`.
    MaxTokens,
    /// A request for a summary of the reasoning. OpenAI shows no reasoning without this request,
    /// but refuses the request for some accounts.
    Summary,
    /// Earlier reasoning as plain text. vLLM takes it, but OpenAI takes only its own encrypted
    /// form.
    PlainReasoning,
}

impl Feature {
    fn is_named_in(self, error_message: &str) -> bool {
        let fragments: &[&str] = match self {
            Self::MaxTokens => &["max_tokens"],
            Self::Summary => &["summar", "'reasoning"],
            Self::PlainReasoning => &["array too long", "rs_"],
        };
        fragments.iter().any(|fragment| error_message.contains(fragment))
    }
}

/// What one provider has refused so far.
#[derive(Default)]
pub(super) struct Dialect {
    refused: Mutex<BTreeSet<Feature>>,
}

/// A request's body as it is sent, and the features that the body uses.
pub(super) struct AdaptedBody {
    pub(super) body: Value,
    pub(super) features: Vec<Feature>,
}

impl Dialect {
    /// Gives `body` every feature that the provider has not refused.
    pub(super) fn adapt(&self, settings: &TeacherSettings, body: Value) -> AdaptedBody {
        let refused = self.refused.lock().clone();
        let mut adapted = AdaptedBody { body, features: Vec::new() };

        match settings.api {
            TeacherApi::Chat => {
                if !refused.contains(&Feature::MaxTokens) {
                    adapted.add_max_tokens();
                }
                if settings.reasoning_fields.iter().any(|field| field == "reasoning_content") {
                    adapted.add_empty_reasoning_content();
                }
            }
            TeacherApi::Responses => {
                if !refused.contains(&Feature::Summary) {
                    adapted.ask_for_summary();
                }
                if refused.contains(&Feature::PlainReasoning) {
                    adapted.remove_plain_reasoning();
                } else if adapted.has_plain_reasoning() {
                    adapted.features.push(Feature::PlainReasoning);
                }
            }
            TeacherApi::Harmony | TeacherApi::Search | TeacherApi::Local => {}
        }
        adapted
    }

    /// If `error_message` names a feature that the request `used`, stops sending this feature and
    /// returns it.
    pub(super) fn drop_refused_feature(
        &self,
        used: &[Feature],
        error_message: &str,
    ) -> Option<Feature> {
        let feature = used.iter().copied().rfind(|feature| feature.is_named_in(error_message))?;
        self.refused.lock().insert(feature);
        Some(feature)
    }
}

impl AdaptedBody {
    fn add_max_tokens(&mut self) {
        let limit = self.body["max_completion_tokens"].clone();
        if !limit.is_null() && self.body["max_tokens"].is_null() {
            self.body["max_tokens"] = limit;
            self.features.push(Feature::MaxTokens);
        }
    }

    /// DeepSeek requires the field in every earlier turn, even in a turn without reasoning.
    fn add_empty_reasoning_content(&mut self) {
        let Some(messages) = self.body["messages"].as_array_mut() else { return };
        for message in messages {
            if message["role"] == "assistant" && message["reasoning_content"].is_null() {
                message["reasoning_content"] = "".into();
            }
        }
    }

    /// Leaves alone whatever the user has chosen in the `extra` setting.
    fn ask_for_summary(&mut self) {
        let reasoning = &self.body["reasoning"];
        let is_unset =
            reasoning.is_null() || (reasoning.is_object() && reasoning["summary"].is_null());
        if is_unset {
            self.body["reasoning"]["summary"] = "auto".into();
            self.features.push(Feature::Summary);
        }
    }

    fn has_plain_reasoning(&self) -> bool {
        self.body["input"].as_array().is_some_and(|items| items.iter().any(is_plain_reasoning))
    }

    fn remove_plain_reasoning(&mut self) {
        if let Some(items) = self.body["input"].as_array_mut() {
            items.retain(|item| !is_plain_reasoning(item));
        }
    }
}

fn is_plain_reasoning(item: &Value) -> bool {
    item["type"] == "reasoning" && item["encrypted_content"].is_null()
}
