//! Finds the messages, tools and metadata in a record.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::agent_logs::from_atif;
use super::assembler::{Assembler, NO_TURN};
use super::endings::{sign_of_cut, sign_of_cut_response};
use super::fields::{field, text_field};
use super::harmony::{is_harmony, read_harmony};
use super::layouts::{from_columns, target_key, without_padding};
use super::marks::check_record;
use super::messages::{ROLE_KEYS, read_message, read_system};
use super::python_literal::{parse_leniently, unpacked};
use super::tools::find_tools;
use crate::traces::conversation::{GIVEN_TURNS, Message};
use crate::traces::trace::{Format, Rejection, Trace};
use crate::traces::write::FORMAT_VERSION;

const MESSAGE_KEYS: [&str; 4] = ["messages", "conversations", "conversation", "input"];
const REQUEST_KEYS: [&str; 3] = ["request", "responses_create_params", "request_body"];
const RESPONSE_KEYS: [&str; 2] = ["response", "response_body"];
/// Of a preference, the better reply is trained.
const REPLY_KEYS: [&str; 3] = ["completion", "response", "chosen"];
const NO_MESSAGES: &str = "it has no list of messages; name one with --messages-field";
/// Loggers put what went over the wire under one of these.
const ENVELOPE_KEYS: [&str; 3] = ["body", "data", "payload"];
/// What is kept of a record that is not ours.
const METADATA_KEYS: [&str; 5] = ["id", "task_id", "teacher", "reward", "harness"];

/// What a record is on its own, which decides how it joins its neighbours.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    /// A conversation, or a request whose response is the next record.
    Conversation,
    /// A request with its response.
    Exchange,
    Response,
    /// One message of a conversation that is spread over the file.
    Message,
}

pub(crate) fn shape_of(record: &Value) -> Shape {
    let response = part(record, &RESPONSE_KEYS);
    let has_request = field(&part(record, &REQUEST_KEYS), &MESSAGE_KEYS).is_some();
    match (has_request, replies(&response).is_some()) {
        (true, true) => Shape::Exchange,
        (false, true) if field(record, &["prompt"]).is_none() => Shape::Response,
        (false, false) if is_message(record) && lists_of_messages(record).is_empty() => {
            Shape::Message
        }
        _ => Shape::Conversation,
    }
}

/// What a record gives.
pub(crate) struct Read {
    pub(crate) trace: Result<Trace, Rejection>,
    /// The messages before a rejection.
    pub(crate) partial: Vec<Message>,
}

/// `messages_field` is a path of keys joined by dots.
pub(crate) fn read_record(record: &Value, messages_field: Option<&str>) -> Read {
    let mut out = Assembler::default();
    let trace = assemble(&mut out, record, messages_field).map_err(|rejection| {
        let has_no_reply = rejection.reason == NO_TURN || rejection.detail == NO_MESSAGES;
        let Some(key) = target_key(record).filter(|_| has_no_reply) else { return rejection };
        let detail = format!(
            "it has `{key}` and no reply: this is a prompt set for RL, and SFT needs traces"
        );
        Rejection::new("prompt for RL", detail)
    });
    Read { trace, partial: out.messages }
}

fn assemble(
    out: &mut Assembler,
    record: &Value,
    messages_field: Option<&str>,
) -> Result<Trace, Rejection> {
    let version = record["format_version"].as_u64();
    if version.is_some_and(|version| version > FORMAT_VERSION) {
        return Err(Rejection::broken("it was written by a newer arc-train; upgrade to read it"));
    }
    if let Some(converted) = from_atif(record) {
        return assemble(out, &converted?, None);
    }
    out.verbatim = version.is_some();
    let record = &*if out.verbatim { Cow::Borrowed(record) } else { without_padding(record) };
    let (request, response) = request_and_response(record);
    if field(&request, &["previous_response_id"]).is_some() {
        return Err(Rejection::unsupported(
            "its history is on the server (`previous_response_id`)",
        ));
    }
    out.tools = find_tools(&[&request, record, &response])?;
    if !out.verbatim {
        check_record(out, record)?;
        out.cut_off(sign_of_cut(record));
    }

    let is_bare = messages_field.is_none() && field(&request, &MESSAGE_KEYS[..3]).is_none();
    let columns = from_columns(record).filter(|_| is_bare && lists_of_messages(record).is_empty());
    let has_reply = columns.is_some();
    let found = columns
        .map(Cow::Owned)
        .map_or_else(|| find_messages(record, &request, messages_field), Ok)?;
    match &*found {
        Value::String(text) if is_harmony(text) => {
            let completion = text_field(record, &["completion", "response"]).unwrap_or_default();
            read_harmony(out, &format!("{text}{completion}"))?;
        }
        found => {
            let system = field(&request, &["system", "system_prompt", "instructions"]);
            // Some datasets repeat their first message in such a column.
            if let Some(system) =
                system.filter(|text| **text != "" && **text != found[0]["content"])
            {
                read_system(out, system)?;
            }
            read_messages(out, found)?;
        }
    }
    let is_prompt = found.is_array()
        && *found == *unpacked(&record["prompt"])
        && field(record, &REPLY_KEYS).is_some();
    let is_turn = |message: &&Message| matches!(message, Message::Assistant(_));
    let given_turns = out.messages.iter().filter(is_turn).count();
    if !has_reply {
        read_reply(out, record, &response, &found)?;
    }
    let mut metadata = metadata(record, out.verbatim, &[&response, &request]);
    // As in TRL, only the completion is trained.
    if is_prompt && !out.verbatim && given_turns > 0 {
        metadata.insert(GIVEN_TURNS.to_owned(), given_turns.into());
    }
    let trace = out.finish(metadata)?;
    if trace.conversation.prompt_and_completion().1.is_empty() {
        return Err(Rejection::new(NO_TURN, "all of its assistant's turns belong to its prompt"));
    }
    Ok(trace)
}

fn read_messages(out: &mut Assembler, messages: &Value) -> Result<(), Rejection> {
    match messages {
        Value::String(text) => out.push(Message::User(text.clone())),
        Value::Array(messages) => messages.iter().try_for_each(|m| read_message(out, &unpacked(m))),
        _ => Err(Rejection::broken("the messages are not a list")),
    }
}

/// Adds an API's response, or the completion of a dataset, unless that is what `messages` are.
fn read_reply(
    out: &mut Assembler,
    record: &Value,
    response: &Value,
    messages: &Value,
) -> Result<(), Rejection> {
    if let Some(replies) = replies(response) {
        out.cut_off(sign_of_cut_response(response));
        if response["output"].is_array() {
            out.saw(Format::Responses);
        }
        return replies.into_iter().try_for_each(|reply| read_message(out, reply));
    }
    match field(record, &REPLY_KEYS).map(unpacked).as_deref().filter(|reply| *reply != messages) {
        Some(reply) if is_list_of_messages(reply) => {
            // A preference set may repeat its prompt at the start of each reply.
            let (reply, prompt) =
                (reply.as_array().map_or(&[][..], Vec::as_slice), messages.as_array());
            let own = prompt.and_then(|prompt| reply.strip_prefix(&prompt[..])).unwrap_or(reply);
            let repeats_text = *messages == reply[0]["content"] && reply[0]["role"] == "user";
            own.iter()
                .skip(usize::from(repeats_text))
                .try_for_each(|each| read_message(out, &unpacked(each)))
        }
        Some(reply) if is_message(reply) => read_message(out, reply),
        Some(Value::String(text)) if out.format != Format::Harmony && out.open_turn().is_none() => {
            read_message(out, &serde_json::json!({"role": "assistant", "content": text}))
        }
        _ => Ok(()),
    }
}

pub(super) fn request_and_response(record: &Value) -> (Cow<'_, Value>, Cow<'_, Value>) {
    (part(record, &REQUEST_KEYS), part(record, &RESPONSE_KEYS))
}

/// What is under one of `keys`, or else the record itself, without a logger's envelope.
fn part<'a>(record: &'a Value, keys: &[&str]) -> Cow<'a, Value> {
    fn inner<'a>(outer: &'a Value, keys: &[&str]) -> Option<Cow<'a, Value>> {
        field(outer, keys).map(unpacked).filter(|inner| inner.is_object())
    }
    let part = inner(record, keys).unwrap_or(Cow::Borrowed(record));
    if field(&part, &MESSAGE_KEYS).is_some() {
        return part;
    }
    let body = inner(&part, &ENVELOPE_KEYS).map(Cow::into_owned);
    body.map_or(part, Cow::Owned)
}

/// The new messages in a response of any of the three APIs.
fn replies(response: &Value) -> Option<Vec<&Value>> {
    if let Some(message) = response["choices"][0].get("message") {
        return Some(vec![message]);
    }
    if response["role"] == "assistant" && response.get("stop_reason").is_some() {
        return Some(vec![response]);
    }
    let mut items: Vec<&Value> = Vec::new();
    for entry in response["output"].as_array()? {
        match entry {
            // NeMo Gym has a list for each step, which may repeat those before it.
            Value::Array(step) => {
                let repeats = step.iter().take(items.len()).eq(items.iter().copied());
                items.extend(step.iter().skip(if repeats { items.len() } else { 0 }));
            }
            item => items.push(item),
        }
    }
    items.iter().all(|item| item["type"].is_string() || item["role"].is_string()).then_some(items)
}

fn find_messages<'a>(
    record: &'a Value,
    request: &'a Value,
    messages_field: Option<&str>,
) -> Result<Cow<'a, Value>, Rejection> {
    if let Some(path) = messages_field {
        let found = path.split('.').try_fold(record, |value, key| field(value, &[key]));
        let found = found.or_else(|| field(request, &[path])).map(unpacked);
        return found.ok_or_else(|| Rejection::broken(format!("it has no field `{path}`")));
    }
    if record.is_array() || record.as_str().is_some_and(is_harmony) {
        return Ok(Cow::Borrowed(record));
    }
    // An `input` may be the text of a request, or just some column beside the messages.
    let lists = lists_of_messages(record);
    let named = field(request, &MESSAGE_KEYS[..3])
        .or(field(request, &["input"])
            .filter(|input| lists.is_empty() || is_list_of_messages(input)));
    if let Some(messages) = named {
        let cause = messages.as_str().filter(|text| text.starts_with("[{")).map(parse_leniently);
        return match cause {
            Some(Err(cause)) => Err(Rejection::broken(format!("its messages are {cause}"))),
            Some(Ok((messages, _))) => Ok(Cow::Owned(messages)),
            None => Ok(unpacked(messages)),
        };
    }
    let mut values = record.as_object().into_iter().flat_map(Map::values);
    let harmony =
        values.find(|value| value.as_str().is_some_and(|text| text.starts_with("<|start|>")));
    match (&lists[..], harmony.or(field(record, &["prompt"]))) {
        ([] | ["completion" | "chosen"], Some(text)) => Ok(unpacked(text)),
        (
            [key]
            | [key @ "prompt", "completion" | "chosen"]
            | ["completion" | "chosen", key @ "prompt"],
            _,
        ) => Ok(unpacked(&record[key])),
        ([], None) => Err(Rejection::broken(NO_MESSAGES)),
        (keys, _) => {
            let keys = keys.join("`, `");
            Err(Rejection::broken(format!(
                "`{keys}` all hold messages; choose with --messages-field"
            )))
        }
    }
}

fn is_message(value: &Value) -> bool {
    let is_item = |kind: &str| kind == "reasoning" || kind.starts_with("function_call");
    text_field(value, &ROLE_KEYS).is_some() || text_field(value, &["type"]).is_some_and(is_item)
}

fn is_list_of_messages(value: &Value) -> bool {
    text_field(&value[0], &ROLE_KEYS).is_some()
}

fn lists_of_messages(record: &Value) -> Vec<&str> {
    let fields = record.as_object().into_iter().flatten();
    let lists = fields.filter(|(key, value)| {
        !key.starts_with("rejected") && is_list_of_messages(&unpacked(value))
    });
    lists.map(|(key, _)| &key[..]).collect()
}

fn metadata(record: &Value, is_ours: bool, exchange: &[&Value]) -> Map<String, Value> {
    let nested = unpacked(&record["metadata"]);
    if is_ours {
        // In Parquet it is one column of JSON text.
        let source =
            if record["metadata"].is_string() && nested.is_object() { &nested } else { record };
        let mut all = source.as_object().cloned().unwrap_or_default();
        all.retain(|key, _| !matches!(key.as_str(), "format_version" | "messages" | "tools"));
        return all;
    }
    let mut kept = Map::new();
    for key in METADATA_KEYS {
        let model = || {
            exchange.iter().find_map(|part| field(part, &["model"])).filter(|_| key == "teacher")
        };
        if let Some(value) = field(record, &[key]).or(field(&nested, &[key])).or_else(model) {
            kept.insert(key.to_owned(), unpacked(value).into_owned());
        }
    }
    kept
}
