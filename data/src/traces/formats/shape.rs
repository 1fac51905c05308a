//! Classifies a record as a whole conversation or as a part of one. The shape decides how the
//! record is joined with its neighbours in the file.

use serde_json::Value;

use super::api_calls::{has_messages, request_of, response_messages, response_of};
use super::fields::field;
use super::message_search::{is_message, keys_of_message_lists};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    /// A conversation, or a request whose response is the next record.
    Conversation,
    /// A request together with its response.
    Exchange,
    /// A response whose request is the previous record.
    Response,
    /// One message of a conversation that is spread over the file.
    Message,
}

pub(crate) fn shape_of(record: &Value) -> Shape {
    let has_request = has_messages(&request_of(record));
    let has_response = response_messages(&response_of(record)).is_some();

    if has_request && has_response {
        Shape::Exchange
    } else if has_response && field(record, &["prompt"]).is_none() {
        Shape::Response
    } else if !has_request
        && !has_response
        && is_message(record)
        && keys_of_message_lists(record).is_empty()
    {
        Shape::Message
    } else {
        Shape::Conversation
    }
}
