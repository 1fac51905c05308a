//! In a log of API calls each request repeats the history, so one conversation stands there once
//! per turn. This keeps only its last call, with the thinking that the client did not send back
//! restored from the earlier responses. Conversations may be interleaved, as in a server's log.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::conversation::{Conversation, Message};
use crate::trace::{Entry, Note, Trace};

/// The conversations that can still be continued are the most recent ones within this size.
const WINDOW_BYTES: usize = 32 << 20;

struct Open {
    entry: Entry,
    size: usize,
    key: u64,
}

#[derive(Default)]
pub(super) struct Chains {
    /// By the time of their last call.
    open: BTreeMap<u64, Open>,
    by_key: HashMap<u64, VecDeque<u64>>,
    time: u64,
    bytes: usize,
}

impl Chains {
    pub(super) fn push(
        &mut self,
        mut entry: Entry,
        size: usize,
        is_call: bool,
        out: &mut Vec<Entry>,
    ) {
        let oldest = self.open.values().next();
        if oldest.is_some_and(|open| open.entry.place.path != entry.place.path) {
            self.flush(out);
        }
        let (Ok(trace), true) = (&mut entry.trace, is_call) else { return out.push(entry) };
        let mut keys = keys_after_turns(&trace.conversation);
        let key = keys.pop().unwrap_or_default();
        if let Some(Entry { place, trace: Ok(earlier) }) =
            keys.iter().rev().find_map(|&k| self.take(k))
        {
            inherit(trace, earlier);
            entry.place = place;
        }
        self.time += 1;
        self.bytes += size;
        self.by_key.entry(key).or_default().push_back(self.time);
        self.open.insert(self.time, Open { entry, size, key });
        while self.bytes > WINDOW_BYTES {
            out.extend(self.take_oldest());
        }
    }

    pub(super) fn flush(&mut self, out: &mut Vec<Entry>) {
        out.extend(std::iter::from_fn(|| self.take_oldest()));
    }

    fn take_oldest(&mut self) -> Option<Entry> {
        self.take(self.open.first_key_value()?.1.key)
    }

    fn take(&mut self, key: u64) -> Option<Entry> {
        let times = self.by_key.get_mut(&key)?;
        let open = self.open.remove(&times.pop_front()?)?;
        if times.is_empty() {
            self.by_key.remove(&key);
        }
        self.bytes -= open.size;
        Some(open.entry)
    }
}

/// A hash of the history up to each turn, without what clients drop or trim when they resend it.
fn keys_after_turns(conversation: &Conversation) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    let mut keys = Vec::new();
    for message in &conversation.messages {
        std::mem::discriminant(message).hash(&mut hasher);
        match message {
            Message::System(text) | Message::User(text) => text.hash(&mut hasher),
            Message::Tool(result) => result.content.hash(&mut hasher),
            Message::Assistant(turn) => {
                turn.content.trim().hash(&mut hasher);
                turn.calls.iter().for_each(|call| (&call.name, &call.arguments).hash(&mut hasher));
                keys.push(hasher.finish());
            }
        }
    }
    keys
}

fn inherit(later: &mut Trace, earlier: Trace) {
    for pair in later.conversation.messages.iter_mut().zip(earlier.conversation.messages) {
        if let (Message::Assistant(turn), Message::Assistant(original)) = pair
            && turn.reasoning.is_empty()
        {
            turn.reasoning = original.reasoning;
        }
    }
    for (key, value) in earlier.conversation.metadata {
        later.conversation.metadata.entry(key).or_insert(value);
    }
    // What the history repeats is noted in both.
    for (note, count) in earlier.notes {
        let own = later.notes.entry(note).or_default();
        *own = count.max(*own);
    }
    *later.notes.entry(Note::JoinedCall).or_default() += 1;
}
