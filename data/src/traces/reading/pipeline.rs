//! Turns batches of raw records into entries, in five steps:
//!
//! 1. Parse each record's JSON, in parallel.
//! 2. Join neighbouring records that are parts of one record.
//! 3. Restore the histories that Responses requests left on the server.
//! 4. Read each joined record as a conversation, in parallel.
//! 5. Merge the API calls that belong to one conversation.
//!
//! Steps 2, 3 and 5 keep state from one batch to the next.

use rayon::prelude::*;
use serde_json::Value;

use super::call_chains::{CallChains, Link};
use super::neighbours::{JoinedRecord, Neighbours, ParsedRecord};
use super::options::{ReadOptions, reject_unknown_fields, rename_tools};
use crate::files::Record;
use crate::traces::formats::{ReadOutcome, ServerHistories, Shape, read_record};
use crate::traces::trace::{Entry, Rejection};

pub(super) struct Pipeline<'a> {
    options: &'a ReadOptions,
    neighbours: Neighbours,
    histories: ServerHistories,
    chains: CallChains,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(options: &'a ReadOptions) -> Self {
        Self {
            options,
            neighbours: Neighbours::default(),
            histories: ServerHistories::default(),
            chains: CallChains::default(),
        }
    }

    /// Takes a batch, and returns the entries that no later record can change.
    pub(super) fn process(&mut self, batch: Vec<Record>) -> Vec<Entry> {
        let joined = self.parse_and_join(batch);
        self.read_and_merge(joined)
    }

    /// Takes the last batch, and returns all remaining entries.
    pub(super) fn finish(mut self, last_batch: Vec<Record>) -> Vec<Entry> {
        let mut joined = self.parse_and_join(last_batch);
        self.neighbours.flush(&mut joined);

        let mut entries = self.read_and_merge(joined);
        self.chains.flush(&mut entries);
        entries
    }

    fn parse_and_join(&mut self, batch: Vec<Record>) -> Vec<JoinedRecord> {
        let parsed: Vec<ParsedRecord> = batch.into_par_iter().map(ParsedRecord::parse).collect();

        let mut joined = Vec::new();
        for record in parsed {
            match &self.options.convert {
                // A user's converter takes each record alone, so nothing is joined.
                Some(convert) => {
                    let value = record.value.map_err(Rejection::broken);
                    joined.push(JoinedRecord {
                        place: record.place,
                        size: record.size,
                        shape: Shape::Conversation,
                        value: value.and_then(|value| convert(&value)),
                    });
                }
                None => self.neighbours.push(record, &mut joined),
            }
        }
        joined
    }

    fn read_and_merge(&mut self, mut records: Vec<JoinedRecord>) -> Vec<Entry> {
        for record in &mut records {
            if record.shape == Shape::Exchange
                && let Ok(exchange) = &mut record.value
            {
                record.size = self.histories.restore(exchange, record.size);
            }
        }

        let options = self.options;
        let linked_entries: Vec<(Entry, Link)> =
            records.into_par_iter().map(|record| read_entry(record, options)).collect();

        let mut finished = Vec::new();
        for (entry, link) in linked_entries {
            self.chains.push(entry, link, &mut finished);
        }
        finished
    }
}

pub(super) fn is_own_format(record: &Value) -> bool {
    record.get("format_version").is_some()
}

fn read_entry(record: JoinedRecord, options: &ReadOptions) -> (Entry, Link) {
    let is_own_format = record.value.as_ref().is_ok_and(is_own_format);
    let ReadOutcome { mut trace, partial_messages } = match record.value {
        Ok(value) => read_record(&value, options.messages_field.as_deref()),
        Err(rejection) => ReadOutcome { trace: Err(rejection), partial_messages: Vec::new() },
    };

    // A rejected call needs a link too, so that the rest of its conversation is rejected with it.
    let messages = match &trace {
        Ok(trace) => &trace.conversation.messages,
        Err(_) => &partial_messages,
    };
    let link = Link::new(messages, record.size, record.shape == Shape::Exchange);

    if let Ok(trace) = &mut trace {
        rename_tools(&mut trace.conversation, &options.rename_tools);
    }
    if !is_own_format {
        trace = trace.and_then(|trace| reject_unknown_fields(trace, &options.harmless_fields));
    }
    (Entry { place: record.place, trace }, link)
}
