//! What some providers need and others refuse. All of it is sent until a refusal names it.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use serde_json::Value;

use super::settings::{TeacherApi, TeacherSettings};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Feature {
    /// DeepSeek reads only `max_tokens`. OpenAI refuses it beside `max_completion_tokens`.
    MaxTokens,
    /// OpenAI shows reasoning only as a summary that was asked for, and not to every account.
    Summary,
    /// vLLM takes earlier reasoning as text. OpenAI takes only its own, encrypted.
    PlainReasoning,
}

#[derive(Default)]
pub(super) struct Dialect {
    refused: Mutex<BTreeSet<Feature>>,
}

impl Dialect {
    /// The body to send, and the features that it has.
    pub(super) fn adapt(
        &self,
        settings: &TeacherSettings,
        mut body: Value,
    ) -> (Value, Vec<Feature>) {
        let (refused, mut used) = (self.refused.lock().clone(), Vec::new());
        let mut uses = |feature| {
            !refused.contains(&feature) && {
                used.push(feature);
                true
            }
        };
        match settings.api {
            TeacherApi::Chat => {
                let limit = body["max_completion_tokens"].clone();
                if !limit.is_null() && body["max_tokens"].is_null() && uses(Feature::MaxTokens) {
                    body["max_tokens"] = limit;
                }
                // DeepSeek wants the field back even where it was empty.
                let wants_field =
                    settings.reasoning_fields.iter().any(|name| name == "reasoning_content");
                for message in body["messages"].as_array_mut().into_iter().flatten() {
                    if wants_field
                        && message["role"] == "assistant"
                        && message["reasoning_content"].is_null()
                    {
                        message["reasoning_content"] = "".into();
                    }
                }
            }
            TeacherApi::Responses => {
                let reasoning = &body["reasoning"];
                let is_open = reasoning.is_null()
                    || (reasoning.is_object() && reasoning["summary"].is_null());
                if is_open && uses(Feature::Summary) {
                    body["reasoning"]["summary"] = "auto".into();
                }
                let is_plain = |item: &Value| {
                    item["type"] == "reasoning" && item["encrypted_content"].is_null()
                };
                if let Some(items) = body["input"].as_array_mut()
                    && items.iter().any(is_plain)
                    && !uses(Feature::PlainReasoning)
                {
                    items.retain(|item| !is_plain(item));
                }
            }
            TeacherApi::Harmony | TeacherApi::Search => {}
        }
        (body, used)
    }

    /// Gives up the one of `used` that a refusal names, and returns it.
    pub(super) fn learn(&self, used: &[Feature], refusal: &str) -> Option<Feature> {
        let is_named = |feature: &Feature| {
            let signs: &[&str] = match feature {
                Feature::MaxTokens => &["max_tokens"],
                Feature::Summary => &["summar", "'reasoning"],
                Feature::PlainReasoning => &["array too long", "rs_"],
            };
            signs.iter().any(|sign| refusal.contains(sign))
        };
        let named = used.iter().copied().rfind(is_named)?;
        self.refused.lock().insert(named);
        Some(named)
    }
}
