//! What traces and adapters record of their harness, and how two such records differ.

use std::collections::BTreeSet;

use arc_data::files::Fingerprint;
use arc_sandbox::excerpt;
use serde_json::{Map, Value, json};

use crate::harness::Harness;

/// How much of a differing value a message shows.
const MAX_SHOWN_BYTES: usize = 160;

impl Harness {
    /// The record of the built-in options. One that has its default is left out, so that a new option
    /// changes no stored record. `wording` changes with any edit of the prompt or the tools' schemas.
    pub fn record(&self) -> Value {
        let tool_names: Vec<Value> =
            self.built_in_tools().iter().map(|tool| tool["function"]["name"].clone()).collect();
        let mut record =
            json!({"prompt": self.prompt, "grid_format": self.grid_format, "tools": tool_names});

        let defaults = Self::default().options();
        for (key, value) in self.options() {
            if value != defaults[&key] {
                record[key] = value;
            }
        }

        let schemas = json!(self.announced(&self.built_in_tools())).to_string();
        record["wording"] = Fingerprint::of([self.prompt_with(""), schemas]).into();
        record
    }

    fn options(&self) -> Map<String, Value> {
        let mut keys = json!(self).as_object().cloned().unwrap_or_default();
        keys.retain(|key, _| !Self::USER_KEYS.contains(&key.as_str()));
        keys
    }
}

/// Says in words how a `recorded` harness differs from the `present` one, if it does.
///
/// A run with several environments has a list of records. Each recorded entry must then equal one of
/// the present entries.
pub fn harness_difference(recorded: &Value, present: &Value) -> Option<String> {
    let present = as_list(present);
    as_list(recorded).iter().find_map(|recorded| {
        if present.iter().any(|entry| difference(recorded, entry).is_none()) {
            return None;
        }
        let namesake = present.iter().find(|entry| entry["name"] == recorded["name"]);
        difference(recorded, namesake.or(present.first())?)
    })
}

fn as_list(record: &Value) -> &[Value] {
    record.as_array().map_or(std::slice::from_ref(record), Vec::as_slice)
}

fn difference(recorded: &Value, present: &Value) -> Option<String> {
    let defaults = Value::from(Harness::default().options());
    let differs = |key: &str| recorded[key] != present[key];

    let mut seen = BTreeSet::from(["wording", "name"]);
    let mut keys = Vec::new();
    for record in [&defaults, present, recorded].into_iter().filter_map(Value::as_object) {
        keys.extend(
            record.keys().map(String::as_str).filter(|key| seen.insert(key) && differs(key)),
        );
    }
    // Most options change the wording too, so it is named only if nothing else explains it.
    if keys.is_empty() && differs("wording") {
        keys.push("wording");
    }
    if keys.is_empty() {
        return None;
    }

    let shown = |record: &Value, key: &str| match record.get(key).or(defaults.get(key)) {
        Some(value) => excerpt(&value.to_string(), MAX_SHOWN_BYTES).replace('\n', " "),
        None => "unset".to_owned(),
    };
    let clause = |key: &&str| {
        format!("{key} is {} there and {} here", shown(recorded, key), shown(present, key))
    };
    Some(keys.iter().map(clause).collect::<Vec<_>>().join("; "))
}
