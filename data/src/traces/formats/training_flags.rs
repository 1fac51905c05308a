//! Checks the fields with which other trainers decide what is trained, such as `weight` and
//! `loss_mask`.
//!
//! arc-train trains every assistant turn, so a record that excludes a turn, or itself, is rejected.
//! An unknown field with a similar name is noted, so that the user can decide about it.

use serde_json::Value;

use super::assembler::Assembler;
use super::fields::elements;
use crate::traces::trace::Rejection;

/// False or 0 in one of these fields means "do not train this turn". The names are those of OpenAI,
/// ms-swift, slime and axolotl.
const TURN_FLAGS: [&str; 9] = [
    "weight",
    "loss_weight",
    "loss",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
];

/// In these fields, *true* means "do not train this turn". torchtune uses such a flag, and so does
/// SWE-agent for its demonstrations.
const INVERTED_TURN_FLAGS: [&str; 3] = ["masked", "mask", "is_demo"];

/// False or 0 in one of these fields means "do not train this record". Data for KTO marks its bad
/// examples in this way.
const RECORD_FLAGS: [&str; 5] = ["label", "kto_tag", "weight", "sample_weight", "loss_scale"];

/// A field whose name contains one of these words might decide what is trained.
const SUSPECT_WORDS: [&str; 5] = ["loss", "weight", "mask", "label", "train_"];

/// The name of a suspect field is truncated to this many characters.
const MAX_NAME_CHARS: usize = 40;

/// Checks an assistant's message or Responses item, and each part of its content.
pub(super) fn check_turn_flags(assembler: &mut Assembler, turn: &Value) -> Result<(), Rejection> {
    let parts = elements(&turn["content"]).iter().chain(elements(&turn["train_detail"]));
    for part in parts.chain([turn]) {
        let switched_off = TURN_FLAGS.into_iter().find(|key| is_off(&part[key]));
        let masked = INVERTED_TURN_FLAGS.into_iter().find(|key| part[key] == true);
        if let Some(key) = switched_off.or(masked) {
            let detail = format!(
                "`{key}` marks a turn as not to be trained, but arc-train trains all turns"
            );
            return Err(Rejection::unsupported(detail));
        }
    }
    note_suspect_fields(assembler, turn);
    Ok(())
}

/// Checks the fields at the top of a record.
pub(super) fn check_record_flags(
    assembler: &mut Assembler,
    record: &Value,
) -> Result<(), Rejection> {
    if let Some(key) = RECORD_FLAGS.into_iter().find(|key| is_off(&record[key])) {
        return Err(Rejection::unsupported(format!(
            "`{key}` marks the record as not to be trained"
        )));
    }
    note_suspect_fields(assembler, record);
    Ok(())
}

/// Whether `flag` is false or 0, as data or as text. A list is off if any of its scalars is off.
fn is_off(flag: &Value) -> bool {
    match flag {
        Value::Array(flags) => flags.iter().any(|flag| !flag.is_array() && is_off(flag)),
        Value::String(text) => text == "0" || text.eq_ignore_ascii_case("false"),
        _ => *flag == false || flag.as_f64() == Some(0.0),
    }
}

fn note_suspect_fields(assembler: &mut Assembler, holder: &Value) {
    for (key, value) in holder.as_object().into_iter().flatten() {
        let lower_case_key = key.to_lowercase();
        let is_suspect = SUSPECT_WORDS.iter().any(|word| lower_case_key.contains(word));
        if is_suspect && !is_harmless(key, value) {
            assembler.unread_fields.insert(key.chars().take(MAX_NAME_CHARS).collect());
        }
    }
}

/// Null and a weight of 1 change nothing. A boolean is harmless only in a field whose meaning is
/// known.
fn is_harmless(key: &str, value: &Value) -> bool {
    if value.is_boolean() {
        return TURN_FLAGS.contains(&key) || RECORD_FLAGS.contains(&key) || key == "masked";
    }
    value.is_null() || value.as_f64() == Some(1.0)
}
