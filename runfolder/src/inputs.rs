//! A stage's inputs: the data, model and settings that must be unchanged for the stage to resume.
//!
//! Only the keys that a checkpoint recorded are compared, so a key that a later release adds blocks
//! no run.

use arc_model::Yarn;
use serde::Deserialize;
use serde_json::{Map, Value};

/// The key of the loss's version. A stage resumes under a later release's loss, with a warning.
pub(crate) const LOSS_VERSION_KEY: &str = "loss version";
pub(crate) const READING_VERSION_KEY: &str = "reading version";
/// Raised by any release that reads the same files differently than the release before it.
pub(crate) const READING_VERSION: u64 = 1;
/// The inputs that can change with [`READING_VERSION`] alone.
const KEYS_AFFECTED_BY_READING: [&str; 3] = ["data", "samples per epoch", "model's rope_theta"];

/// Earlier releases stored the harness's options under `harness`. The adapter's record is compared
/// instead, because it also has the harness's wording.
const UNCOMPARED_KEYS: [&str; 3] = ["harness", LOSS_VERSION_KEY, READING_VERSION_KEY];
/// Messages leave out the values of these inputs, which would tell a reader nothing.
const FINGERPRINT_KEYS: [&str; 3] = ["data", "starting adapter", "model's tokenizer"];
const YARN_KEY: &str = "model's yarn";

/// The first difference between a checkpoint's inputs and the present ones, in words.
pub(crate) fn describe_change(
    stored: &Map<String, Value>,
    present: &Map<String, Value>,
) -> Option<String> {
    let stored = with_yarn_default(stored);
    let present = with_yarn_default(present);

    for (key, stored_value) in &stored {
        if UNCOMPARED_KEYS.contains(&key.as_str()) {
            continue;
        }
        let present_value = present.get(key).unwrap_or(&Value::Null);
        let Some(Change { name, old, new }) = first_change(key, stored_value, present_value) else {
            continue;
        };
        if FINGERPRINT_KEYS.contains(&key.as_str()) {
            return Some(format!("its {name} has changed"));
        }
        return Some(format!("its {name} has changed from {old} to {new}"));
    }
    None
}

/// The stored inputs as this release would have recorded them, if the files are still the same.
/// `None` if the checkpoint has this release's reading version, or if nothing would differ.
pub(crate) fn as_read_now(
    stored: &Map<String, Value>,
    present: &Map<String, Value>,
) -> Option<Map<String, Value>> {
    if stored.get(READING_VERSION_KEY) == present.get(READING_VERSION_KEY) {
        return None;
    }

    let mut updated = stored.clone();
    for key in KEYS_AFFECTED_BY_READING {
        if let Some(value) = updated.get_mut(key) {
            *value = present.get(key)?.clone();
        }
    }
    let differs = describe_change(stored, &updated).is_some();
    differs.then_some(updated)
}

/// The YaRN scaling that a stage was trained with, including its original context length.
pub(crate) fn yarn(stored: &Map<String, Value>) -> Option<Yarn> {
    Yarn::deserialize(with_yarn_default(stored).get(YARN_KEY)?).ok()
}

struct Change<'a> {
    /// The path to the value that differs, such as `lora.rank`.
    name: String,
    old: &'a Value,
    new: &'a Value,
}

/// Compares two values. Objects are compared recursively, by the keys that `old` has.
fn first_change<'a>(name: &str, old: &'a Value, new: &'a Value) -> Option<Change<'a>> {
    if let Some(old_entries) = old.as_object()
        && new.is_object()
    {
        return old_entries.iter().find_map(|(key, old_value)| {
            first_change(&format!("{name}.{key}"), old_value, &new[key])
        });
    }

    // JSON numbers keep their spelling, so 1e-6 and 1e-06 have to be compared as floats.
    let is_same_float = old.is_f64() && old.as_f64() == new.as_f64();
    if old == new || is_same_float {
        return None;
    }
    Some(Change { name: name.to_owned(), old, new })
}

/// Replaces a null `original_positions` of YaRN by what it meant: the model's own context length.
fn with_yarn_default(inputs: &Map<String, Value>) -> Map<String, Value> {
    let model_positions =
        inputs.get("model's max_position_embeddings").cloned().unwrap_or_default();

    let mut inputs = inputs.clone();
    if let Some(yarn) = inputs.get_mut(YARN_KEY)
        && let Some(original_positions) = yarn.get_mut("original_positions")
        && original_positions.is_null()
    {
        *original_positions = model_positions;
    }
    inputs
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn change(stored: &Value, present: &Value) -> Option<String> {
        super::describe_change(stored.as_object()?, present.as_object()?)
    }

    #[test]
    fn a_new_key_blocks_no_run_and_a_changed_one_is_named() {
        let stored = json!({"data": "ab", "lora": {"rank": 8}, "seed": 1});
        let mut present = json!({"data": "ab", "lora": {"rank": 8, "new": 0}, "seed": 1, "new": 1});
        assert_eq!(change(&stored, &present), None);

        for (path, value, expected) in [
            ("/seed", json!(2), "its seed has changed from 1 to 2"),
            ("/lora/rank", json!(4), "its lora.rank has changed from 8 to 4"),
            ("/data", json!("cd"), "its data has changed"),
        ] {
            *present.pointer_mut(path).expect("the key exists") = value;
            assert_eq!(change(&stored, &present).as_deref(), Some(expected));
        }
    }

    #[test]
    fn a_run_whose_yarn_started_from_all_of_qwen3s_positions_resumes_once_it_says_so() {
        let inputs = |original_positions: Option<u32>| {
            let yarn = json!({"factor": 4.0, "original_positions": original_positions});
            json!({"model's max_position_embeddings": 40_960, "model's yarn": yarn})
        };
        assert_eq!(change(&inputs(None), &inputs(Some(40_960))), None);

        let expected = "its model's yarn.original_positions has changed from 40960 to 32768";
        assert_eq!(change(&inputs(None), &inputs(Some(32_768))).as_deref(), Some(expected));
    }
}
