//! Removes the nulls with which a table pads its records.
//!
//! Arrow gives each object in a column the keys of all the other objects, with null values. The
//! Parquet reader leaves those nulls out. This module does the same for a table exported as JSON.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::fields::elements;

/// The record without any nulls if it shows signs of padding, and otherwise the record as it is.
pub(super) fn without_padding(record: &Value) -> Cow<'_, Value> {
    let columns = record.as_object().into_iter().flat_map(Map::values);
    if !columns.flat_map(elements).any(is_padded) {
        return Cow::Borrowed(record);
    }

    let mut record = record.clone();
    remove_nulls(&mut record);
    Cow::Owned(record)
}

/// Whether `entry` is a tool schema with a null parameter, or a user message with null
/// `tool_calls`.
fn is_padded(entry: &Value) -> bool {
    let function = entry.get("function").unwrap_or(entry);
    let parameters = function["parameters"]["properties"].as_object();
    parameters.is_some_and(|parameters| parameters.values().any(Value::is_null))
        || (entry["role"] == "user" && entry.get("tool_calls").is_some_and(Value::is_null))
}

/// Removes the keys with null values from every object in `value`, at any depth.
pub fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(list) => {
            for element in list {
                remove_nulls(element);
            }
        }
        Value::Object(object) => {
            object.retain(|_, member| !member.is_null());
            for member in object.values_mut() {
                remove_nulls(member);
            }
        }
        _ => {}
    }
}
