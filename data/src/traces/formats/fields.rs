//! Looks up a field that different formats call by different names.

use serde_json::Value;

/// The value of the first of `keys` that `object` has and that is not null.
pub(super) fn field<'a>(object: &'a Value, keys: &[&str]) -> Option<&'a Value> {
    keys.iter().find_map(|key| object.get(key).filter(|value| !value.is_null()))
}

/// The value of the first of `keys` that holds a string.
pub(super) fn text_field<'a>(object: &'a Value, keys: &[&str]) -> Option<&'a str> {
    keys.iter().find_map(|key| object.get(key)?.as_str())
}

/// The elements of a list. Any other value counts as a list of that one value.
pub(super) fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Array(values) => values,
        single => std::slice::from_ref(single),
    }
}

/// The elements of a list. Any other value has no elements.
pub(super) fn elements(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
