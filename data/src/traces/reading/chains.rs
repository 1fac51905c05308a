//! In a log of API calls each request repeats the history, so one conversation stands there once
//! per turn. This keeps only its last call, with the thinking that the client did not send back
//! restored from the earlier responses. Conversations may be interleaved, as in a server's log,
//! and each call may have a file of its own, in any order.
//!
//! A conversation is kept whole or not at all. If a call fails and no other takes its place, the
//! turns before it are dropped too.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::traces::conversation::Message;
use crate::traces::trace::{Entry, Note, Rejection, Trace};

/// The conversations that can still be continued are the most recent ones within this size.
const WINDOW_BYTES: usize = 32 << 20;

/// What ties a record to the others of a log.
pub(super) struct Link {
    /// A hash of the history up to each turn, without what clients drop or trim when they resend it.
    keys: Vec<u64>,
    size: usize,
    /// A request with its response.
    is_call: bool,
    ends_in_turn: bool,
}

struct Open {
    entry: Entry,
    size: usize,
    key: u64,
    /// Those of its earlier turns.
    history: Vec<u64>,
    /// Why the call that went on from here is of no use.
    failure: Option<Rejection>,
    /// It is such a call, which its conversation reports.
    is_reported: bool,
}

#[derive(Default)]
pub(super) struct Chains {
    /// By the time of their last call.
    open: BTreeMap<u64, Open>,
    by_key: HashMap<u64, VecDeque<u64>>,
    /// The turns that open conversations have in their history, and whose own calls have not come.
    awaited: HashSet<u64>,
    time: u64,
    bytes: usize,
}

impl Chains {
    pub(super) fn push(&mut self, mut entry: Entry, link: Link, out: &mut Vec<Entry>) {
        let Link { mut keys, size, is_call, ends_in_turn } = link;
        if !is_call {
            // A file of whole traces ends the logs before it, so traces keep the order of their files.
            let last_log = self.open.last_key_value().map(|(_, open)| &open.entry.place.path);
            let is_whole =
                entry.trace.is_ok() && !keys.iter().any(|key| self.by_key.contains_key(key));
            if is_whole && last_log.is_some_and(|path| *path != entry.place.path) {
                self.flush(out);
            }
            let unanswered = Rejection::cut_off("the log has no response to its last request");
            let failure = entry.trace.as_ref().err().cloned().unwrap_or(unanswered);
            return out.extend((ends_in_turn || !self.fail(&keys, failure)).then_some(entry));
        }
        let own = keys.pop_if(|_| ends_in_turn);
        if own.is_some_and(|key| self.awaited.contains(&key) && self.fill_in(key, &entry)) {
            return;
        }
        let mut is_reported = false;
        match &mut entry.trace {
            Err(rejection) => {
                // Reading may have stopped in the history, just after the turn that is open.
                let history = [&keys[..], own.as_slice()].concat();
                is_reported = self.fail(&history, rejection.clone());
            }
            Ok(trace) => {
                let unseen = keys.iter().rev().take_while(|key| !self.by_key.contains_key(key));
                self.awaited.extend(unseen.copied().collect::<Vec<_>>());
                if let Some(earlier) = keys.iter().rev().find_map(|&key| self.take(key)) {
                    (entry.place, is_reported) = (earlier.entry.place, earlier.is_reported);
                    match earlier.entry.trace {
                        Ok(earlier) => inherit(trace, earlier),
                        Err(rejection) => entry.trace = Err(rejection),
                    }
                }
            }
        }
        let Some(key) = own else { return out.extend((!is_reported).then_some(entry)) };
        self.time += 1;
        self.bytes += size;
        self.by_key.entry(key).or_default().push_back(self.time);
        self.open.insert(
            self.time,
            Open { entry, size, key, history: keys, failure: None, is_reported },
        );
        while self.bytes > WINDOW_BYTES {
            self.release_oldest(out);
        }
    }

    pub(super) fn flush(&mut self, out: &mut Vec<Entry>) {
        while !self.open.is_empty() {
            self.release_oldest(out);
        }
    }

    /// Gives an earlier call to the conversation that has come before it in another file, if there is one.
    fn fill_in(&mut self, key: u64, call: &Entry) -> bool {
        let is_later = |open: &&mut Open| {
            open.history.contains(&key) && open.entry.place.path != call.place.path
        };
        let later = self.open.values_mut().rev().find(is_later).map(|open| &mut open.entry.trace);
        let (Some(Ok(later)), Ok(earlier)) = (later, &call.trace) else { return false };
        inherit(later, earlier.clone());
        self.awaited.remove(&key);
        true
    }

    /// Whether there is a good conversation that this history goes on from.
    fn fail(&mut self, keys: &[u64], failure: Rejection) -> bool {
        let times = keys.iter().rev().filter_map(|key| self.by_key.get(key)?.front());
        let time = times.copied().find(|time| self.open[time].entry.trace.is_ok());
        time.and_then(|time| self.open.get_mut(&time))
            .map(|open| open.failure = Some(failure))
            .is_some()
    }

    fn release_oldest(&mut self, out: &mut Vec<Entry>) {
        let key = self.open.first_key_value().map(|(_, open)| open.key);
        if let Some(Open { mut entry, failure, is_reported: false, .. }) =
            key.and_then(|key| self.take(key))
        {
            entry.trace = failure.map_or(entry.trace, Err);
            out.push(entry);
        }
    }

    fn take(&mut self, key: u64) -> Option<Open> {
        let times = self.by_key.get_mut(&key)?;
        let open = self.open.remove(&times.pop_front()?)?;
        if times.is_empty() {
            self.by_key.remove(&key);
        }
        self.bytes -= open.size;
        Some(open)
    }
}

impl Link {
    pub(super) fn of(messages: &[Message], size: usize, is_call: bool) -> Self {
        let mut hasher = DefaultHasher::new();
        let mut keys = Vec::new();
        for message in messages {
            std::mem::discriminant(message).hash(&mut hasher);
            match message {
                Message::System(text) | Message::User(text) => text.hash(&mut hasher),
                Message::Tool(result) => result.content.hash(&mut hasher),
                Message::Assistant(turn) => {
                    turn.content.trim().hash(&mut hasher);
                    turn.calls
                        .iter()
                        .for_each(|call| (&call.name, &call.arguments).hash(&mut hasher));
                    keys.push(hasher.finish());
                }
            }
        }
        Self {
            keys,
            size,
            is_call,
            ends_in_turn: matches!(messages.last(), Some(Message::Assistant(_))),
        }
    }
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
