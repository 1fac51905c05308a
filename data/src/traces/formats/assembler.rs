//! Builds the normal form from the pieces that the readers find, in their order.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::mem::take;

use serde_json::{Map, Value};

use crate::traces::conversation::{Conversation, Message, ToolCall, ToolResult, Turn};
use crate::traces::trace::{Format, Note, Rejection, Trace};

/// The key of a trace's metadata that names the fields which might have changed what is trained,
/// and were not understood.
pub const UNREAD_FIELDS: &str = "unread_fields";
pub(super) const NO_TURN: &str = "no assistant turn";

/// How a result names the call that it answers.
#[derive(Clone, Copy, Default)]
pub(super) struct Address<'a> {
    pub(super) id: Option<&'a str>,
    pub(super) name: Option<&'a str>,
}

#[derive(Default)]
pub(super) struct Assembler {
    pub(super) messages: Vec<Message>,
    pub(super) tools: Vec<Value>,
    pub(super) format: Format,
    /// The record is ours, so its text is exactly what was meant.
    pub(super) verbatim: bool,
    /// A call whose arguments cannot be read gets none, so that its tool can tell the model.
    pub(super) is_live: bool,
    pub(super) notes: BTreeMap<Note, usize>,
    /// As [`UNREAD_FIELDS`].
    pub(super) unread: BTreeSet<String>,
    /// The first sign that a turn did not end by itself.
    cut: Option<String>,
    /// The results so far of the last turn's calls, and those that answer none of them.
    results: Vec<Option<ToolResult>>,
    unasked: Vec<ToolResult>,
    /// The last turn's calls by id and by name. Ids repeat across turns in real data, so a result
    /// is only ever matched within the turn before it.
    waiting: HashMap<(bool, String), VecDeque<usize>>,
    first_unanswered: usize,
    has_results: bool,
}

impl Assembler {
    pub(super) fn note(&mut self, note: Note) {
        *self.notes.entry(note).or_default() += 1;
    }

    /// Reading goes on, as a log needs the whole of a call to find its conversation.
    pub(super) fn cut_off(&mut self, sign: impl Into<Option<String>>) {
        self.cut = self.cut.take().or(sign.into());
    }

    /// Records evidence of a format. A more specific format wins over a more general one.
    pub(super) fn saw(&mut self, format: Format) {
        self.format = self.format.max(format);
    }

    pub(super) fn push(&mut self, message: Message) -> Result<(), Rejection> {
        self.close_turn()?;
        self.messages.push(message);
        Ok(())
    }

    /// The last turn, if nothing has followed it yet.
    pub(super) fn open_turn(&mut self) -> Option<&mut Turn> {
        match self.messages.last_mut() {
            Some(Message::Assistant(turn)) if !self.has_results => Some(turn),
            _ => None,
        }
    }

    /// Starts a turn even if one is open.
    pub(super) fn new_turn(&mut self) -> Result<(), Rejection> {
        self.push(Message::Assistant(Turn::default()))
    }

    pub(super) fn reasoning(&mut self, text: &str) -> Result<(), Rejection> {
        join(&mut self.turn()?.reasoning, text);
        Ok(())
    }

    pub(super) fn content(&mut self, text: &str) -> Result<(), Rejection> {
        join(&mut self.turn()?.content, text);
        Ok(())
    }

    pub(super) fn call(&mut self, id: Option<&str>, call: ToolCall) -> Result<(), Rejection> {
        let name = call.name.clone();
        self.turn()?.calls.push(call);
        for key in id.map(|id| (true, id.to_owned())).into_iter().chain([(false, name)]) {
            self.waiting.entry(key).or_default().push_back(self.results.len());
        }
        self.results.push(None);
        Ok(())
    }

    /// Gives a result to the first unanswered call with its id, else its name, else to the first.
    pub(super) fn result(&mut self, address: Address, result: ToolResult) {
        self.has_results = true;
        let mut claim = |is_id: bool, key: Option<&str>| {
            let queue = self.waiting.get_mut(&(is_id, key?.to_owned()))?;
            std::iter::from_fn(|| queue.pop_front()).find(|&call| self.results[call].is_none())
        };
        let call = claim(true, address.id).or_else(|| claim(false, address.name));
        while self.results.get(self.first_unanswered).is_some_and(Option::is_some) {
            self.first_unanswered += 1;
        }
        match self.results.get_mut(call.unwrap_or(self.first_unanswered)) {
            Some(place) => *place = Some(result),
            None => {
                self.note(Note::ResultWithoutCall);
                self.unasked.push(result);
            }
        }
    }

    /// After a rejection, [`Assembler::messages`] still has what was read.
    pub(super) fn finish(&mut self, mut metadata: Map<String, Value>) -> Result<Trace, Rejection> {
        self.close_turn()?;
        let last = self.open_turn().filter(|turn| !turn.reasoning.is_empty());
        if last.is_some_and(|turn| turn.content.is_empty() && turn.calls.is_empty())
            && !self.verbatim
        {
            self.cut_off("it ends in thinking, with no answer or call".to_owned());
        }
        if let Some(sign) = self.cut.take() {
            return Err(Rejection::cut_off(sign));
        }
        let speaks = |message: &Message| matches!(message, Message::Assistant(turn) if *turn != Turn::default());
        if !self.messages.iter().any(speaks) {
            return Err(Rejection::new(NO_TURN, "the assistant never says anything"));
        }
        if !matches!(self.messages[0], Message::System(_) | Message::User(_)) {
            return Err(Rejection::new("no prompt", "it starts without a system or user message"));
        }
        if !self.unread.is_empty() {
            metadata.insert(UNREAD_FIELDS.to_owned(), take(&mut self.unread).into_iter().collect());
        }
        let (messages, tools) = (take(&mut self.messages), take(&mut self.tools));
        let conversation = Conversation { messages, tools, metadata };
        Ok(Trace { conversation, format: self.format, notes: take(&mut self.notes) })
    }

    fn turn(&mut self) -> Result<&mut Turn, Rejection> {
        if self.open_turn().is_none() {
            self.new_turn()?;
        }
        Ok(self.open_turn().expect("a turn has just been opened"))
    }

    fn close_turn(&mut self) -> Result<(), Rejection> {
        // The chat format ties results to calls by their order alone, so a gap would mislead.
        if self.results.windows(2).any(|pair| pair[0].is_none() && pair[1].is_some()) {
            return Err(Rejection::broken("a call has no result although a later call has one"));
        }
        let results = self.results.drain(..).flatten().chain(self.unasked.drain(..));
        self.messages.extend(results.map(Message::Tool));
        (self.waiting, self.first_unanswered, self.has_results) = (HashMap::new(), 0, false);
        Ok(())
    }
}

/// Appends a paragraph. Text that is only white space is none.
pub(super) fn join(text: &mut String, more: &str) {
    if more.trim().is_empty() {
        return;
    }
    if !text.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}
