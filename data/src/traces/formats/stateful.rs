//! A Responses request with `previous_response_id` leaves its history on the server. This puts the
//! history back, from the earlier calls of the same log.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::fields::text_field;
use super::record::request_and_response;

/// The histories that can still be continued are the most recent ones within this size.
const WINDOW_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct Histories {
    /// By a response's id: all items up to its last, and their size.
    items: HashMap<String, (Vec<Value>, usize)>,
    oldest_first: VecDeque<String>,
    bytes: usize,
}

impl Histories {
    /// For a request with its response, of that size. Returns its size with the history.
    pub(crate) fn restore(&mut self, record: &mut Value, mut size: usize) -> usize {
        let (request, response) = request_and_response(record);
        let Some((id, output)) = text_field(&response, &["id"]).zip(response["output"].as_array())
        else {
            return size;
        };
        let mut input = match &request["input"] {
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            other => other.as_array().cloned().unwrap_or_default(),
        };
        let mut restored = None;
        if let Some(previous) = text_field(&request, &["previous_response_id"]) {
            let Some((history, history_size)) = self.items.get(previous) else { return size };
            input.splice(..0, history.iter().cloned());
            size += history_size;
            let mut whole = request.clone().into_owned();
            whole["input"] = input.clone().into();
            whole["previous_response_id"] = Value::Null;
            restored = Some(whole);
        }
        input.extend(output.iter().cloned());
        self.keep(id.to_owned(), input, size);
        if let Some(whole) = restored {
            record["request"] = whole;
        }
        size
    }

    fn keep(&mut self, id: String, items: Vec<Value>, size: usize) {
        self.bytes += size;
        self.oldest_first.push_back(id.clone());
        self.bytes -= self.items.insert(id, (items, size)).map_or(0, |(_, size)| size);
        while self.bytes > WINDOW_BYTES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.bytes -= self.items.remove(&oldest).map_or(0, |(_, size)| size);
        }
    }
}
