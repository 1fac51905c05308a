//! Fields beside the text that decide what is trained.

use serde_json::Value;

use super::assembler::Assembler;
use super::fields::field;
use crate::traces::trace::Rejection;

/// False or 0 under these means "do not train": OpenAI's, ms-swift's, slime's and axolotl's.
const OF_TURNS: [&str; 9] = [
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
/// The same for a whole record. KTO's data marks its bad examples so.
const OF_RECORDS: [&str; 5] = ["label", "kto_tag", "weight", "sample_weight", "loss_scale"];
const SUSPECT_WORDS: [&str; 5] = ["loss", "weight", "mask", "label", "train_"];
const MEDIA: [&str; 7] =
    ["images", "image", "videos", "video", "audios", "audio", "multi_modal_data"];

/// For a message or an item of the assistant's.
pub(super) fn check_turn(out: &mut Assembler, turn: &Value) -> Result<(), Rejection> {
    let parts = ["content", "train_detail"].into_iter().filter_map(|key| turn[key].as_array());
    for part in parts.flatten().chain([turn]) {
        // torchtune has it the other way round, and so has SWE-agent for its demonstrations.
        let masked = ["masked", "mask", "is_demo"].into_iter().find(|key| part[key] == true);
        if let Some(key) = OF_TURNS.into_iter().find(|key| is_off(&part[key])).or(masked) {
            let detail = format!("`{key}` marks a turn as not to be trained, and all turns are");
            return Err(Rejection::unsupported(detail));
        }
    }
    note_unread(out, turn);
    Ok(())
}

pub(super) fn check_record(out: &mut Assembler, record: &Value) -> Result<(), Rejection> {
    if let Some(key) = OF_RECORDS.into_iter().find(|key| is_off(&record[key])) {
        return Err(Rejection::unsupported(format!("`{key}` marks it as not to be trained")));
    }
    note_unread(out, record);
    check_media(record)
}

/// Without its picture, a conversation would teach guessing.
pub(super) fn check_media(holder: &Value) -> Result<(), Rejection> {
    media_field(holder).map_or(Ok(()), |key| {
        Err(Rejection::unsupported(format!("it has `{key}`, which is not text")))
    })
}

/// The field that holds a record's pictures, sounds or videos, if it has any.
pub fn media_field(holder: &Value) -> Option<&'static str> {
    let is_empty = |value: &Value| {
        ["", "[]"].iter().any(|text| value == text)
            || value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(|object| object.is_empty())
    };
    MEDIA.into_iter().find(|key| field(holder, &[key]).is_some_and(|value| !is_empty(value)))
}

fn is_off(mark: &Value) -> bool {
    match mark {
        Value::Array(marks) => marks.iter().any(|mark| !mark.is_array() && is_off(mark)),
        Value::String(text) => text == "0" || text.eq_ignore_ascii_case("false"),
        _ => *mark == false || mark.as_f64() == Some(0.0),
    }
}

fn note_unread(out: &mut Assembler, holder: &Value) {
    for (key, value) in holder.as_object().into_iter().flatten() {
        let is_neutral = value.is_null() || value.is_boolean() || value.as_f64() == Some(1.0);
        let is_known =
            OF_TURNS.contains(&&key[..]) || OF_RECORDS.contains(&&key[..]) || key == "masked";
        let (name, is_flag) = (key.to_lowercase(), value.is_boolean());
        let is_suspect = SUSPECT_WORDS.iter().any(|word| name.contains(word));
        if is_suspect && (!is_neutral || (is_flag && !is_known)) {
            out.unread.insert(key.chars().take(40).collect());
        }
    }
}
