//! Finds the reply and the token counts in a response of a teacher's API.

use anyhow::{Result, ensure};
use arc_data::traces::Finish;
use serde_json::Value;

use super::harmony::decode;
use super::ledger::{NativeReply, Usage};
use super::settings::TeacherApi;
use crate::servers::http::MAX_RESPONSE_BYTES;

/// The estimate for text whose tokens the server has not counted.
const BYTES_PER_TOKEN: u64 = 3;

/// A response, which is paid for whether or not it holds a reply.
pub(super) struct BilledReply {
    /// An error if the response holds no finished reply, as a proxy may send with status 200.
    pub(super) native: Result<NativeReply>,
    pub(super) usage: Usage,
}

impl BilledReply {
    pub(super) fn read(api: TeacherApi, request: &Value, response: &Value) -> Self {
        Self { native: native_reply(api, response), usage: usage(request, response) }
    }

    /// Stands for a response that was too large to read. The reply counts as cut off.
    pub(super) fn too_large(request: &Value) -> Self {
        let output_tokens = MAX_RESPONSE_BYTES / BYTES_PER_TOKEN;
        Self {
            native: Ok(NativeReply::cut_off()),
            usage: Usage { output_tokens, ..usage(request, &Value::Null) },
        }
    }
}

fn native_reply(api: TeacherApi, response: &Value) -> Result<NativeReply> {
    ensure!(response.is_object(), "the response is not valid JSON");
    let reply = reply_field(api, response);
    ensure!(!reply.is_null(), "the response holds no reply");

    let reason = finish_reason(api, response);
    let finish = Finish::of(reason);
    ensure!(matches!(finish, Finish::Stop | Finish::Length), "the reply ends with `{reason:.60}`");

    Ok(NativeReply { reply, was_cut: finish == Finish::Length }.within_size_limit())
}

/// Null if the response has no reply.
fn reply_field(api: TeacherApi, response: &Value) -> Value {
    let choice = &response["choices"][0];
    match api {
        TeacherApi::Responses => response["output"].clone(),
        TeacherApi::Harmony => {
            match serde_json::from_value::<Vec<u32>>(choice["token_ids"].clone()) {
                Ok(ids) => decode(&ids).into(),
                Err(_) => choice["text"].clone(),
            }
        }
        TeacherApi::Chat | TeacherApi::Search | TeacherApi::Local => {
            let mut message = choice["message"].clone();
            if message.is_object() {
                message["role"] = "assistant".into();
            }
            message
        }
    }
}

fn finish_reason(api: TeacherApi, response: &Value) -> &str {
    let reason = if api == TeacherApi::Responses {
        &response["status"]
    } else {
        &response["choices"][0]["finish_reason"]
    };
    let detailed_reason = &response["incomplete_details"]["reason"];
    detailed_reason.as_str().or(reason.as_str()).unwrap_or_default()
}

fn usage(request: &Value, response: &Value) -> Usage {
    let reported = |key: &str| response["usage"][key].as_u64();
    let estimated = |body: &Value| body.to_string().len() as u64 / BYTES_PER_TOKEN;

    let input_tokens = reported("prompt_tokens")
        .or(reported("input_tokens"))
        .unwrap_or_else(|| estimated(request));
    let completion_tokens = reported("completion_tokens")
        .or(reported("output_tokens"))
        .unwrap_or_else(|| estimated(response));
    // Some providers count reasoning tokens only in the total.
    let rest_of_total = reported("total_tokens").unwrap_or(0).saturating_sub(input_tokens);
    let output_tokens = completion_tokens.max(rest_of_total);

    Usage { replies: 1, input_tokens, output_tokens, ..Usage::default() }
}
