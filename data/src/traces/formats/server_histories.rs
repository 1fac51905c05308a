//! A Responses request with `previous_response_id` leaves its history on the server. This module
//! puts the history back into the request, from the earlier calls of the same log.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::api_calls::{request_of, response_of};
use super::fields::{elements, text_field};

/// Only the most recent histories that fit in this size can still be continued.
const WINDOW_BYTES: usize = 32 << 20;

/// All items of a conversation, up to the end of one response.
struct History {
    items: Vec<Value>,
    bytes: usize,
}

#[derive(Default)]
pub(crate) struct ServerHistories {
    by_response_id: HashMap<String, History>,
    ids_oldest_first: VecDeque<String>,
    total_bytes: usize,
}

impl ServerHistories {
    /// Restores the history in `exchange`, a request with its response, and remembers the exchange
    /// for later requests. Takes the size of the exchange, and returns its size with the history.
    ///
    /// If the history is unknown, the request keeps its `previous_response_id` and is rejected
    /// later.
    pub(crate) fn restore(&mut self, exchange: &mut Value, mut size: usize) -> usize {
        let request = request_of(exchange);
        let response = response_of(exchange);
        let Some(response_id) = text_field(&response, &["id"]) else { return size };
        let Some(output) = response["output"].as_array() else { return size };

        let mut items = match &request["input"] {
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            other => elements(other).to_vec(),
        };
        let mut restored_request = None;
        if let Some(previous_id) = text_field(&request, &["previous_response_id"]) {
            let Some(history) = self.by_response_id.get(previous_id) else { return size };
            items.splice(..0, history.items.iter().cloned());
            size += history.bytes;

            let mut request = request.clone().into_owned();
            request["input"] = items.clone().into();
            request["previous_response_id"] = Value::Null;
            restored_request = Some(request);
        }

        items.extend(output.iter().cloned());
        self.remember(response_id.to_owned(), History { items, bytes: size });
        if let Some(request) = restored_request {
            exchange["request"] = request;
        }
        size
    }

    fn remember(&mut self, response_id: String, history: History) {
        self.total_bytes += history.bytes;
        self.ids_oldest_first.push_back(response_id.clone());
        if let Some(replaced) = self.by_response_id.insert(response_id, history) {
            self.total_bytes -= replaced.bytes;
        }

        while self.total_bytes > WINDOW_BYTES
            && let Some(oldest_id) = self.ids_oldest_first.pop_front()
        {
            if let Some(evicted) = self.by_response_id.remove(&oldest_id) {
                self.total_bytes -= evicted.bytes;
            }
        }
    }
}
