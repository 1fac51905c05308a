//! Reduces a log of API calls to its conversations.
//!
//! Each request repeats the whole history, so a conversation appears in the log once per turn. This
//! module keeps only the conversation's last call. Clients often do not send thinking back, so the
//! thinking is restored from the earlier responses. Conversations may be interleaved, as in a
//! server's log, and each call may have a file of its own, in any order.
//!
//! Calls are matched by *turn keys*. The key of an assistant turn is a hash of all messages up to
//! and including that turn. A call continues an earlier call if its history has the key of the
//! earlier call's response.
//!
//! A conversation is kept whole or not at all. If a call fails and no retry takes its place, the
//! turns before the failed call are dropped too.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::traces::conversation::Message;
use crate::traces::trace::{Entry, Note, Rejection, Trace};

/// Only the most recent conversations that fit in this size can still be continued.
const WINDOW_BYTES: usize = 32 << 20;

/// What is needed to match a record with the other records of a log.
pub(super) struct Link {
    /// The key of each assistant turn, in order.
    turn_keys: Vec<u64>,
    /// The record's size in bytes.
    size: usize,
    /// Whether the record is a request together with its response.
    is_api_call: bool,
    /// Whether the record's last message is an assistant turn.
    ends_in_turn: bool,
}

impl Link {
    /// The keys leave out what clients drop or trim when they resend a history: the thinking, and
    /// the white space around a turn's content.
    pub(super) fn new(messages: &[Message], size: usize, is_api_call: bool) -> Self {
        let mut hasher = DefaultHasher::new();
        let mut turn_keys = Vec::new();
        for message in messages {
            std::mem::discriminant(message).hash(&mut hasher);
            match message {
                Message::System(text) | Message::User(text) => text.hash(&mut hasher),
                Message::Tool(result) => result.content.hash(&mut hasher),
                Message::Assistant(turn) => {
                    turn.content.trim().hash(&mut hasher);
                    for call in &turn.calls {
                        call.name.hash(&mut hasher);
                        call.arguments.hash(&mut hasher);
                    }
                    turn_keys.push(hasher.finish());
                }
            }
        }

        let ends_in_turn = matches!(messages.last(), Some(Message::Assistant(_)));
        Self { turn_keys, size, is_api_call, ends_in_turn }
    }
}

/// A conversation that a later call of the log may still continue.
struct OpenChain {
    /// The conversation as of its latest call.
    entry: Entry,
    size: usize,
    /// The key of the latest call's response.
    response_key: u64,
    /// The keys of the turns before that response.
    history_keys: Vec<u64>,
    /// Set if a call that continued this conversation failed. Unless a retry follows, the
    /// conversation is rejected for this reason.
    failure: Option<Rejection>,
    /// Set if this chain holds a failed call whose failure is stored in another chain. Only the
    /// other chain is handed out, so that the conversation is counted once.
    is_reported_elsewhere: bool,
}

/// The conversations of a log that are still open.
#[derive(Default)]
pub(super) struct CallChains {
    /// The chains by the time of their latest call.
    open: BTreeMap<u64, OpenChain>,
    /// For each response key, the times of the open chains that end in it, oldest first.
    times_by_key: HashMap<u64, VecDeque<u64>>,
    /// The keys of turns that appeared in a history before the call that produced them was read.
    awaited_keys: HashSet<u64>,
    /// Counts the calls that have opened or extended a chain.
    time: u64,
    /// The total size of the open chains.
    bytes: usize,
}

impl CallChains {
    /// Takes the next record, and appends any conversations that are now complete to `finished`.
    pub(super) fn push(&mut self, entry: Entry, link: Link, finished: &mut Vec<Entry>) {
        if link.is_api_call {
            self.push_api_call(entry, link, finished);
        } else {
            self.push_other_record(entry, &link, finished);
        }
    }

    /// Closes all open chains, oldest first.
    pub(super) fn flush(&mut self, finished: &mut Vec<Entry>) {
        while !self.open.is_empty() {
            self.close_oldest(finished);
        }
    }

    /// Takes a record that is a whole trace, or a request that has no response.
    fn push_other_record(&mut self, entry: Entry, link: &Link, finished: &mut Vec<Entry>) {
        // A file of whole traces ends the logs before it, so traces keep the order of their files.
        let continues_a_chain =
            link.turn_keys.iter().any(|key| self.times_by_key.contains_key(key));
        let is_whole_trace = entry.trace.is_ok() && !continues_a_chain;
        let last_log = self.open.last_key_value().map(|(_, chain)| &chain.entry.place.path);
        if is_whole_trace && last_log.is_some_and(|path| *path != entry.place.path) {
            self.flush(finished);
        }

        if !link.ends_in_turn {
            let failure = match &entry.trace {
                Ok(_) => Rejection::cut_off("the log has no response to its last request"),
                Err(rejection) => rejection.clone(),
            };
            if self.mark_failed(&link.turn_keys, failure) {
                return;
            }
        }
        finished.push(entry);
    }

    fn push_api_call(&mut self, mut entry: Entry, link: Link, finished: &mut Vec<Entry>) {
        let mut history_keys = link.turn_keys;
        let response_key = if link.ends_in_turn { history_keys.pop() } else { None };
        if let Some(key) = response_key
            && self.awaited_keys.contains(&key)
            && self.merge_into_later_call(key, &entry)
        {
            return;
        }

        let is_reported_elsewhere = match &entry.trace {
            Ok(_) => self.continue_chain(&mut entry, &history_keys),
            Err(rejection) => {
                // Reading may have stopped inside the history. The last turn that was read is then
                // not this call's response, but the response of an open chain.
                let all_keys = [&history_keys[..], response_key.as_slice()].concat();
                self.mark_failed(&all_keys, rejection.clone())
            }
        };

        let Some(response_key) = response_key else {
            if !is_reported_elsewhere {
                finished.push(entry);
            }
            return;
        };
        self.insert(OpenChain {
            entry,
            size: link.size,
            response_key,
            history_keys,
            failure: None,
            is_reported_elsewhere,
        });
        while self.bytes > WINDOW_BYTES {
            self.close_oldest(finished);
        }
    }

    /// Removes the open chain that `call` continues, if there is such a chain, and merges it into
    /// `call`. Returns the chain's `is_reported_elsewhere`.
    fn continue_chain(&mut self, call: &mut Entry, history_keys: &[u64]) -> bool {
        for key in history_keys.iter().rev() {
            if self.times_by_key.contains_key(key) {
                break;
            }
            self.awaited_keys.insert(*key);
        }

        let Some(chain) = history_keys.iter().rev().find_map(|&key| self.remove(key)) else {
            return false;
        };
        call.place = chain.entry.place;
        match chain.entry.trace {
            Ok(earlier) => {
                if let Ok(later) = &mut call.trace {
                    inherit(later, earlier);
                }
            }
            Err(rejection) => call.trace = Err(rejection),
        }
        chain.is_reported_elsewhere
    }

    /// Handles files that are out of order. If a later call of the same conversation has already
    /// been read from another file, merges `call` into that later call and returns true.
    fn merge_into_later_call(&mut self, response_key: u64, call: &Entry) -> bool {
        let later_chain = self.open.values_mut().rev().find(|chain| {
            chain.history_keys.contains(&response_key) && chain.entry.place.path != call.place.path
        });
        if let Some(chain) = later_chain
            && let Ok(later) = &mut chain.entry.trace
            && let Ok(earlier) = &call.trace
        {
            inherit(later, earlier.clone());
            self.awaited_keys.remove(&response_key);
            return true;
        }
        false
    }

    /// Stores `failure` in the chain that a failed call with these turn keys continues. Chains that
    /// are already rejected are passed over. Returns whether a chain was found.
    fn mark_failed(&mut self, turn_keys: &[u64], failure: Rejection) -> bool {
        for key in turn_keys.iter().rev() {
            if let Some(time) = self.times_by_key.get(key).and_then(VecDeque::front)
                && let Some(chain) = self.open.get_mut(time)
                && chain.entry.trace.is_ok()
            {
                chain.failure = Some(failure);
                return true;
            }
        }
        false
    }

    fn close_oldest(&mut self, finished: &mut Vec<Entry>) {
        let oldest_key = self.open.first_key_value().map(|(_, chain)| chain.response_key);
        let Some(chain) = oldest_key.and_then(|key| self.remove(key)) else { return };
        if chain.is_reported_elsewhere {
            return;
        }

        let mut entry = chain.entry;
        if let Some(failure) = chain.failure {
            entry.trace = Err(failure);
        }
        finished.push(entry);
    }

    fn insert(&mut self, chain: OpenChain) {
        self.time += 1;
        self.bytes += chain.size;
        self.times_by_key.entry(chain.response_key).or_default().push_back(self.time);
        self.open.insert(self.time, chain);
    }

    /// Removes the oldest open chain that ends in `response_key`.
    fn remove(&mut self, response_key: u64) -> Option<OpenChain> {
        let times = self.times_by_key.get_mut(&response_key)?;
        let chain = self.open.remove(&times.pop_front()?)?;
        if times.is_empty() {
            self.times_by_key.remove(&response_key);
        }
        self.bytes -= chain.size;
        Some(chain)
    }
}

/// Gives a later call what only an earlier call of its conversation has: thinking, metadata and
/// notes.
fn inherit(later: &mut Trace, earlier: Trace) {
    for pair in later.conversation.messages.iter_mut().zip(earlier.conversation.messages) {
        if let (Message::Assistant(resent), Message::Assistant(original)) = pair
            && resent.reasoning.is_empty()
        {
            resent.reasoning = original.reasoning;
        }
    }

    for (key, value) in earlier.conversation.metadata {
        later.conversation.metadata.entry(key).or_insert(value);
    }

    // A note on the shared history appears in both calls, so the two counts are not added.
    for (note, earlier_count) in earlier.notes {
        let count = later.notes.entry(note).or_default();
        *count = earlier_count.max(*count);
    }
    *later.notes.entry(Note::JoinedCall).or_default() += 1;
}
