//! What must be the same for a resumed stage to be the same stage.
//!
//! Only what a checkpoint recorded is compared, so a key that a later release adds blocks no run.

use arc_model::Yarn;
use serde::Deserialize;
use serde_json::{Map, Value};

/// Their values would tell a reader nothing.
const FINGERPRINTS: [&str; 3] = ["data", "starting adapter", "model's tokenizer"];
/// Format 1 has the harness's options here. Its adapter's record has them with their wording.
const SUPERSEDED: &str = "harness";
/// A stage goes on under a later release's loss, and says so.
pub(crate) const LOSS: &str = "loss version";
/// Raised by a release that reads the same files otherwise. A stage from before has another or none.
pub(crate) const READING: &str = "reading version";
pub(crate) const READING_VERSION: u64 = 1;
/// What that can change.
const AS_READ: [&str; 3] = ["data", "samples per epoch", "model's rope_theta"];
const YARN: &str = "model's yarn";

/// The first difference, in words.
pub(crate) fn change(stored: &Map<String, Value>, present: &Map<String, Value>) -> Option<String> {
    let (stored, present) = (with_defaults(stored), with_defaults(present));
    stored.iter().filter(|(key, _)| *key != SUPERSEDED && *key != LOSS && *key != READING).find_map(
        |(key, then)| {
            let (name, then, now) =
                first_change(key, then, present.get(key).unwrap_or(&Value::Null))?;
            Some(match FINGERPRINTS.contains(&&key[..]) {
                true => format!("its {name} has changed"),
                false => format!("its {name} has changed from {then} to {now}"),
            })
        },
    )
}

/// The stored inputs, with what this release reads from the same files in place of what an earlier
/// one did. `None` if that changes nothing.
pub(crate) fn as_read_now(
    stored: &Map<String, Value>,
    present: &Map<String, Value>,
) -> Option<Map<String, Value>> {
    let mut now = stored.clone();
    for key in AS_READ.into_iter().filter(|key| stored.contains_key(*key)) {
        now[key] = present.get(key)?.clone();
    }
    (stored.get(READING) != present.get(READING) && change(stored, &now).is_some()).then_some(now)
}

/// The YaRN that a stage was trained with, and the positions that it started from.
pub(crate) fn yarn(stored: &Map<String, Value>) -> Option<Yarn> {
    Yarn::deserialize(with_defaults(stored).get(YARN)?).ok()
}

fn first_change<'a>(
    name: &str,
    then: &'a Value,
    now: &'a Value,
) -> Option<(String, &'a Value, &'a Value)> {
    match then.as_object().filter(|_| now.is_object()) {
        Some(keys) => keys
            .iter()
            .find_map(|(key, then)| first_change(&format!("{name}.{key}"), then, &now[key])),
        // Numbers keep their spelling, and 1e-6 is 1e-06.
        None if then.is_f64() && then.as_f64() == now.as_f64() => None,
        None => (then != now).then(|| (name.to_owned(), then, now)),
    }
}

fn with_defaults(inputs: &Map<String, Value>) -> Map<String, Value> {
    let positions = inputs.get("model's max_position_embeddings").cloned().unwrap_or_default();
    let mut inputs = inputs.clone();
    if let Some(original @ Value::Null) =
        inputs.get_mut(YARN).and_then(|yarn| yarn.get_mut("original_positions"))
    {
        *original = positions;
    }
    inputs
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn change(stored: &Value, present: &Value) -> Option<String> {
        super::change(stored.as_object()?, present.as_object()?)
    }

    #[test]
    fn a_new_key_blocks_no_run_and_a_changed_one_is_named() {
        let stored = json!({"data": "ab", "lora": {"rank": 8}, "seed": 1});
        let mut present = json!({"data": "ab", "lora": {"rank": 8, "new": 0}, "seed": 1, "new": 1});
        assert_eq!(change(&stored, &present), None);
        for (path, value, words) in [
            ("/seed", json!(2), "its seed has changed from 1 to 2"),
            ("/lora/rank", json!(4), "its lora.rank has changed from 8 to 4"),
            ("/data", json!("cd"), "its data has changed"),
        ] {
            *present.pointer_mut(path).expect("it is there") = value;
            assert_eq!(change(&stored, &present).as_deref(), Some(words));
        }
    }

    #[test]
    fn a_run_whose_yarn_started_from_all_of_qwen3s_positions_resumes_once_it_says_so() {
        let inputs = |original: Option<u32>| {
            let yarn = json!({"factor": 4.0, "original_positions": original});
            json!({"model's max_position_embeddings": 40_960, "model's yarn": yarn})
        };
        assert_eq!(change(&inputs(None), &inputs(Some(40_960))), None);
        let words = "its model's yarn.original_positions has changed from 40960 to 32768";
        assert_eq!(change(&inputs(None), &inputs(Some(32_768))).as_deref(), Some(words));
    }
}
