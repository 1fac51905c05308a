//! Reads one record as a conversation: its tools, its messages, the reply that may be stored apart
//! from the messages, and its metadata.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::api_calls::{MESSAGE_LIST_KEYS, request_of, response_messages, response_of};
use super::assembler::{Assembler, NO_TURN};
use super::atif::from_atif;
use super::columns::messages_from_columns;
use super::endings::{cut_off_sign, response_cut_off_sign};
use super::fields::{elements, field, text_field};
use super::harmony::{is_harmony, read_harmony};
use super::media::check_no_media_field;
use super::message_search::{
    NO_MESSAGES, find_messages, is_list_of_messages, is_message, keys_of_message_lists,
};
use super::messages::{read_message, read_system};
use super::metadata::{foreign_metadata, own_metadata};
use super::null_padding::without_padding;
use super::python_literal::unpacked;
use super::tools::find_tools;
use super::training_flags::check_record_flags;
use crate::traces::conversation::{GIVEN_TURNS, Message};
use crate::traces::trace::{Format, Rejection, Trace};
use crate::traces::write::FORMAT_VERSION;

/// The fields in which a dataset keeps the reply to its prompt. Of a preference pair, the chosen
/// reply is trained.
const REPLY_KEYS: [&str; 3] = ["completion", "response", "chosen"];

/// The fields that mark a prompt set for RL. Most hold the ground truth for a reward function.
const RL_PROMPT_KEYS: [&str; 5] =
    ["reward_model", "ground_truth", "answer", "expected_answer", "responses_create_params"];

pub(crate) struct ReadOutcome {
    pub(crate) trace: Result<Trace, Rejection>,
    /// If the record was rejected, the messages that had been read until then.
    pub(crate) partial_messages: Vec<Message>,
}

/// Reads a record in any known format. `messages_field` is the path of keys to the messages, joined
/// by dots. Without a path, the messages are searched for.
pub(crate) fn read_record(record: &Value, messages_field: Option<&str>) -> ReadOutcome {
    let mut assembler = Assembler::default();
    let trace = assemble(&mut assembler, record, messages_field)
        .map_err(|rejection| explain_rl_prompt(record, rejection));
    ReadOutcome { trace, partial_messages: assembler.messages }
}

/// Gives a clearer rejection if a record has no reply because it belongs to a prompt set for RL.
fn explain_rl_prompt(record: &Value, rejection: Rejection) -> Rejection {
    let has_no_reply = rejection.reason == NO_TURN || rejection.detail == NO_MESSAGES;
    let rl_key = RL_PROMPT_KEYS.into_iter().find(|key| !record[key].is_null());
    if has_no_reply && let Some(key) = rl_key {
        let detail = format!(
            "the record has `{key}` and no reply: this is a prompt set for RL, and SFT needs traces"
        );
        return Rejection::new("prompt for RL", detail);
    }
    rejection
}

fn assemble(
    assembler: &mut Assembler,
    record: &Value,
    messages_field: Option<&str>,
) -> Result<Trace, Rejection> {
    let version = record["format_version"].as_u64();
    if version.is_some_and(|version| version > FORMAT_VERSION) {
        let detail = "the record was written by a newer arc-train; upgrade to read it";
        return Err(Rejection::broken(detail));
    }
    if let Some(converted) = from_atif(record)? {
        return assemble(assembler, &converted, None);
    }

    let is_own_format = version.is_some();
    assembler.is_own_format = is_own_format;
    let record = if is_own_format { Cow::Borrowed(record) } else { without_padding(record) };
    let parts = RecordParts::new(&record);
    parts.read_tools_and_flags(assembler)?;
    let given_turns = parts.read_conversation(assembler, messages_field)?;

    let mut metadata = if is_own_format {
        own_metadata(&record)
    } else {
        foreign_metadata(&record, &parts.request, &parts.response)
    };
    if !is_own_format && given_turns > 0 {
        metadata.insert(GIVEN_TURNS.to_owned(), given_turns.into());
    }

    let trace = assembler.finish(metadata)?;
    let (_prompt, completion) = trace.conversation.prompt_and_completion();
    if completion.is_empty() {
        return Err(Rejection::new(NO_TURN, "all of the assistant's turns belong to the prompt"));
    }
    Ok(trace)
}

/// A record with its request and its response. If the record is not a logged API call, both of
/// those are the record itself.
struct RecordParts<'a> {
    record: &'a Value,
    request: Cow<'a, Value>,
    response: Cow<'a, Value>,
}

impl<'a> RecordParts<'a> {
    fn new(record: &'a Value) -> Self {
        Self { record, request: request_of(record), response: response_of(record) }
    }

    /// Reads the tool schemas, and checks the fields beside the messages that rule out training.
    fn read_tools_and_flags(&self, assembler: &mut Assembler) -> Result<(), Rejection> {
        if field(&self.request, &["previous_response_id"]).is_some() {
            let detail = "the request's history is on the server (`previous_response_id`)";
            return Err(Rejection::unsupported(detail));
        }
        assembler.tools = find_tools(&[&self.request, self.record, &self.response])?;

        if !assembler.is_own_format {
            check_record_flags(assembler, self.record)?;
            check_no_media_field(self.record)?;
            assembler.mark_cut_off(cut_off_sign(self.record));
        }
        Ok(())
    }

    /// Reads the messages and the reply. Returns how many assistant turns belong to the prompt.
    fn read_conversation(
        &self,
        assembler: &mut Assembler,
        messages_field: Option<&str>,
    ) -> Result<usize, Rejection> {
        let columns = if messages_field.is_none() { self.messages_in_columns() } else { None };
        let includes_reply = columns.is_some();
        let messages = match columns {
            Some(messages) => Cow::Owned(messages),
            None => find_messages(self.record, &self.request, messages_field)?,
        };
        self.read_messages(assembler, &messages)?;

        // As in TRL, only the completion of a prompt-completion record is trained.
        let given_turns = if self.is_prompt_of_a_completion(&messages) {
            let is_turn = |message: &&Message| matches!(message, Message::Assistant(_));
            assembler.messages.iter().filter(is_turn).count()
        } else {
            0
        };

        if !includes_reply {
            self.read_reply(assembler, &messages)?;
        }
        Ok(given_turns)
    }

    /// The messages of a record that has its query and reply in columns, and no list of messages.
    fn messages_in_columns(&self) -> Option<Value> {
        let messages = messages_from_columns(self.record)?;
        let has_list = field(&self.request, &MESSAGE_LIST_KEYS).is_some()
            || !keys_of_message_lists(self.record).is_empty();
        if has_list { None } else { Some(messages) }
    }

    /// Whether `messages` are the `prompt` of a record that has its reply in another field.
    fn is_prompt_of_a_completion(&self, messages: &Value) -> bool {
        messages.is_array()
            && *messages == *unpacked(&self.record["prompt"])
            && field(self.record, &REPLY_KEYS).is_some()
    }

    /// Reads `messages`, after any system prompt that the request has in a separate field.
    fn read_messages(&self, assembler: &mut Assembler, messages: &Value) -> Result<(), Rejection> {
        if let Value::String(text) = messages
            && is_harmony(text)
        {
            let completion =
                text_field(self.record, &["completion", "response"]).unwrap_or_default();
            return read_harmony(assembler, &format!("{text}{completion}"));
        }

        // Some datasets repeat their first message in such a field.
        if let Some(system) = field(&self.request, &["system", "system_prompt", "instructions"])
            && *system != ""
            && *system != messages[0]["content"]
        {
            read_system(assembler, system)?;
        }

        match messages {
            Value::String(text) => assembler.add_message(Message::User(text.clone())),
            Value::Array(messages) => read_message_list(assembler, messages),
            _ => Err(Rejection::broken("the messages are not a list")),
        }
    }

    /// Reads the reply to `messages`: an API's response, or a dataset's completion.
    fn read_reply(&self, assembler: &mut Assembler, messages: &Value) -> Result<(), Rejection> {
        if let Some(new_messages) = response_messages(&self.response) {
            assembler.mark_cut_off(response_cut_off_sign(&self.response));
            if self.response["output"].is_array() {
                assembler.saw_format(Format::Responses);
            }
            for message in new_messages {
                read_message(assembler, message)?;
            }
            return Ok(());
        }

        let Some(reply) = field(self.record, &REPLY_KEYS).map(unpacked) else { return Ok(()) };
        if *reply == *messages {
            // The reply's field held the whole conversation, which has been read already.
            Ok(())
        } else if is_list_of_messages(&reply) {
            read_message_list(assembler, without_repeated_prompt(elements(&reply), messages))
        } else if is_message(&reply) {
            read_message(assembler, &reply)
        } else if reply.is_string()
            && assembler.format != Format::Harmony
            && assembler.open_turn().is_none()
        {
            read_message(assembler, &json!({"role": "assistant", "content": reply}))
        } else {
            Ok(())
        }
    }
}

/// Each message may be stored as data or as text.
fn read_message_list(assembler: &mut Assembler, messages: &[Value]) -> Result<(), Rejection> {
    for message in messages {
        read_message(assembler, &unpacked(message))?;
    }
    Ok(())
}

/// A preference dataset may repeat the prompt at the start of each reply. `prompt` is a list of
/// messages or a user's text, and `reply` is not empty.
fn without_repeated_prompt<'a>(reply: &'a [Value], prompt: &Value) -> &'a [Value] {
    let after_messages = reply.strip_prefix(elements(prompt)).unwrap_or(reply);
    let repeats_text = reply[0]["role"] == "user" && reply[0]["content"] == *prompt;
    if repeats_text { after_messages.get(1..).unwrap_or_default() } else { after_messages }
}
