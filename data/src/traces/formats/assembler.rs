//! Builds a conversation from the pieces that the format readers find: messages, thinking, text,
//! tool calls and tool results. The readers add the pieces in the order of the source.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::mem::take;

use serde_json::{Map, Value};

use crate::traces::conversation::{Conversation, Message, ToolCall, ToolResult, Turn};
use crate::traces::trace::{Format, Note, Rejection, Trace};

/// The metadata key that lists the record's fields that might change what is trained and that the
/// reader did not understand.
pub const UNREAD_FIELDS: &str = "unread_fields";

/// The reason for rejecting a record that has no assistant turn to train on.
pub(super) const NO_TURN: &str = "no assistant turn";

/// How a tool result refers to the call that it answers.
#[derive(Clone, Copy, Default)]
pub(super) struct CallReference<'a> {
    pub(super) id: Option<&'a str>,
    /// The name of the tool.
    pub(super) name: Option<&'a str>,
}

#[derive(Default)]
pub(super) struct Assembler {
    pub(super) messages: Vec<Message>,
    pub(super) tools: Vec<Value>,
    pub(super) format: Format,
    /// Set if arc-train wrote the record. Its text is then exactly what was meant, and is not
    /// repaired.
    pub(super) is_own_format: bool,
    /// Set for the reply of a running model. A call with unreadable arguments is then kept without
    /// arguments, so that the tool can tell the model about its mistake.
    pub(super) is_live: bool,
    pub(super) notes: BTreeMap<Note, usize>,
    /// Stored in the metadata under [`UNREAD_FIELDS`].
    pub(super) unread_fields: BTreeSet<String>,
    /// The first sign that the model did not finish a turn.
    cut_off_sign: Option<String>,
    pending: PendingResults,
}

impl Assembler {
    pub(super) fn note(&mut self, note: Note) {
        *self.notes.entry(note).or_default() += 1;
    }

    /// Makes [`Assembler::finish`] reject the record as cut off, unless `sign` is `None`. Reading
    /// goes on until then, because a log needs all of a call's messages to find the call's
    /// conversation.
    pub(super) fn mark_cut_off(&mut self, sign: impl Into<Option<String>>) {
        if self.cut_off_sign.is_none() {
            self.cut_off_sign = sign.into();
        }
    }

    /// Records evidence of a format. A more specific format wins over a more general format.
    pub(super) fn saw_format(&mut self, format: Format) {
        self.format = self.format.max(format);
    }

    /// Closes the current turn, and appends `message` after that turn's results.
    pub(super) fn add_message(&mut self, message: Message) -> Result<(), Rejection> {
        self.close_turn()?;
        self.messages.push(message);
        Ok(())
    }

    /// The last assistant turn, if no message or result has followed it yet.
    pub(super) fn open_turn(&mut self) -> Option<&mut Turn> {
        match self.messages.last_mut() {
            Some(Message::Assistant(turn)) if !self.pending.has_results => Some(turn),
            _ => None,
        }
    }

    /// Whether the open turn has made a tool call.
    pub(super) fn awaits_result(&mut self) -> bool {
        self.open_turn().is_some_and(|turn| !turn.calls.is_empty())
    }

    /// Starts a turn, even if another turn is open.
    pub(super) fn start_turn(&mut self) -> Result<(), Rejection> {
        self.add_message(Message::Assistant(Turn::default()))
    }

    pub(super) fn add_reasoning(&mut self, text: &str) -> Result<(), Rejection> {
        append_paragraph(&mut self.open_or_start_turn()?.reasoning, text);
        Ok(())
    }

    pub(super) fn add_content(&mut self, text: &str) -> Result<(), Rejection> {
        append_paragraph(&mut self.open_or_start_turn()?.content, text);
        Ok(())
    }

    pub(super) fn add_call(&mut self, id: Option<&str>, call: ToolCall) -> Result<(), Rejection> {
        let name = call.name.clone();
        self.open_or_start_turn()?.calls.push(call);
        self.pending.add_call(id, name);
        Ok(())
    }

    /// Gives `result` to one of the last turn's calls.
    pub(super) fn add_result(&mut self, reference: CallReference, result: ToolResult) {
        self.pending.has_results = true;
        match self.pending.find_unanswered_call(reference) {
            Some(call) => self.pending.results[call] = Some(result),
            None => {
                self.note(Note::ResultWithoutCall);
                self.pending.results_without_call.push(result);
            }
        }
    }

    /// Checks the conversation and returns it. After a rejection, [`Assembler::messages`] still has
    /// the messages that were read.
    pub(super) fn finish(&mut self, mut metadata: Map<String, Value>) -> Result<Trace, Rejection> {
        self.close_turn()?;
        self.check_complete()?;

        if !self.unread_fields.is_empty() {
            let names = take(&mut self.unread_fields).into_iter().collect();
            metadata.insert(UNREAD_FIELDS.to_owned(), names);
        }
        let conversation = Conversation {
            messages: take(&mut self.messages),
            tools: take(&mut self.tools),
            metadata,
        };
        Ok(Trace { conversation, format: self.format, notes: take(&mut self.notes) })
    }

    /// Rejects a conversation that was cut off, or that lacks a reply or a prompt.
    fn check_complete(&mut self) -> Result<(), Rejection> {
        let ends_in_thinking = self.open_turn().is_some_and(|turn| {
            !turn.reasoning.is_empty() && turn.content.is_empty() && turn.calls.is_empty()
        });
        if ends_in_thinking && !self.is_own_format {
            self.mark_cut_off("the trace ends in thinking, with no answer or call".to_owned());
        }
        if let Some(sign) = self.cut_off_sign.take() {
            return Err(Rejection::cut_off(sign));
        }

        let has_reply = self.messages.iter().any(|message| match message {
            Message::Assistant(turn) => *turn != Turn::default(),
            _ => false,
        });
        if !has_reply {
            return Err(Rejection::new(NO_TURN, "the assistant never says anything"));
        }
        if !matches!(self.messages[0], Message::System(_) | Message::User(_)) {
            let detail = "the trace starts without a system or user message";
            return Err(Rejection::new("no prompt", detail));
        }
        Ok(())
    }

    fn open_or_start_turn(&mut self) -> Result<&mut Turn, Rejection> {
        if self.open_turn().is_none() {
            self.start_turn()?;
        }
        Ok(self.open_turn().expect("a turn has just been opened"))
    }

    /// Appends the last turn's results to the messages, in the order of the turn's calls.
    fn close_turn(&mut self) -> Result<(), Rejection> {
        // The chat format ties results to calls by their order alone, so a gap would mislead.
        if self.pending.results.windows(2).any(|pair| pair[0].is_none() && pair[1].is_some()) {
            return Err(Rejection::broken("a call has no result although a later call has one"));
        }

        let pending = take(&mut self.pending);
        let results = pending.results.into_iter().flatten().chain(pending.results_without_call);
        self.messages.extend(results.map(Message::Tool));
        Ok(())
    }
}

/// The last turn's calls, and the results that have arrived for them. Call ids repeat across turns
/// in real data, so a result is only ever matched within the turn before it.
#[derive(Default)]
struct PendingResults {
    /// An entry for each call, in the order of the calls.
    results: Vec<Option<ToolResult>>,
    results_without_call: Vec<ToolResult>,
    /// Indices into `results`, by call id and by tool name.
    calls_by_id: HashMap<String, VecDeque<usize>>,
    calls_by_name: HashMap<String, VecDeque<usize>>,
    /// Every call before this index has its result.
    first_unanswered: usize,
    /// Whether any result has arrived. The turn cannot be extended after that.
    has_results: bool,
}

impl PendingResults {
    fn add_call(&mut self, id: Option<&str>, name: String) {
        let index = self.results.len();
        if let Some(id) = id {
            self.calls_by_id.entry(id.to_owned()).or_default().push_back(index);
        }
        self.calls_by_name.entry(name).or_default().push_back(index);
        self.results.push(None);
    }

    /// The index of the first unanswered call with the reference's id, or else with the reference's
    /// name, or else of the first unanswered call of all.
    fn find_unanswered_call(&mut self, reference: CallReference) -> Option<usize> {
        let lookups =
            [(&mut self.calls_by_id, reference.id), (&mut self.calls_by_name, reference.name)];
        for (calls_by_key, key) in lookups {
            let Some(calls) = key.and_then(|key| calls_by_key.get_mut(key)) else { continue };
            while let Some(call) = calls.pop_front() {
                if self.results[call].is_none() {
                    return Some(call);
                }
            }
        }

        while self.results.get(self.first_unanswered)?.is_some() {
            self.first_unanswered += 1;
        }
        Some(self.first_unanswered)
    }
}

/// Appends `paragraph` after a blank line. A paragraph that is only white space is dropped.
pub(super) fn append_paragraph(text: &mut String, paragraph: &str) {
    if paragraph.trim().is_empty() {
        return;
    }
    if !text.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(paragraph);
}
