//! Edits of the JSON objects in a request's body. Both edits keep the order of the keys.

use serde_json::Value;

/// Merges an object into an object, key by key. Any other `extra` replaces `target`.
pub(super) fn merge(target: &mut Value, extra: Value) {
    match extra {
        Value::Object(fields) if target.is_object() => {
            for (key, value) in fields {
                merge(&mut target[key], value);
            }
        }
        other => *target = other,
    }
}

/// Removes the null fields at the top level of an object.
pub(super) fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
