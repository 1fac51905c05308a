//! Chooses the fields of a record that become the conversation's metadata.

use serde_json::{Map, Value};

use super::fields::field;
use super::python_literal::unpacked;

/// The only metadata that is kept of a record that arc-train did not write.
const FOREIGN_METADATA_KEYS: [&str; 5] = ["id", "task_id", "teacher", "reward", "harness"];

/// All the metadata of a record in arc-train's own format.
pub(super) fn own_metadata(record: &Value) -> Map<String, Value> {
    // In Parquet, the metadata is one column of JSON text. In JSON Lines, it is the record's other
    // keys.
    let column = unpacked(&record["metadata"]);
    let is_parquet_row = record["metadata"].is_string() && column.is_object();
    let source = if is_parquet_row { &column } else { record };

    let mut metadata = source.as_object().cloned().unwrap_or_default();
    metadata.retain(|key, _| !matches!(key.as_str(), "format_version" | "messages" | "tools"));
    metadata
}

/// The known keys of a foreign record, from its top level or from its `metadata` field. If no
/// teacher is named, the `model` of the API call is the teacher.
pub(super) fn foreign_metadata(
    record: &Value,
    request: &Value,
    response: &Value,
) -> Map<String, Value> {
    let nested = unpacked(&record["metadata"]);
    let model = field(response, &["model"]).or(field(request, &["model"]));

    let mut metadata = Map::new();
    for key in FOREIGN_METADATA_KEYS {
        let fallback = if key == "teacher" { model } else { None };
        if let Some(value) = field(record, &[key]).or(field(&nested, &[key])).or(fallback) {
            metadata.insert(key.to_owned(), unpacked(value).into_owned());
        }
    }
    metadata
}
