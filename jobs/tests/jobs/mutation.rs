//! Random damage to text, JSON values and token ids, for the fuzz tests.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

/// Markup and syntax that the readers give a meaning to.
const WORDS: &str = r#"<think> </think> <thought> <tool_call> </tool_call> <tool_response> </tool_response> <tools>
    </tools> <function= </function> <parameter= </parameter> <arg_key> <|start|> <|end|> <|call|> <|return|> <|channel|>
    <|message|> assistant to= functions. final analysis { } [ ] ( ) , : ' " \ \u \x \U NaN None 1e999 é 😀 //"#;
/// JSON keys and values that the readers give a meaning to.
const KEYS: &str = "messages role content tool_calls function name arguments tools type text output input response
    request choices message prompt completion chosen history instruction from value reasoning summary human assistant
    train test test_input format_version metadata parameters properties system loss id";

fn random_word(random: &mut ChaCha8Rng, words: &str) -> String {
    let words: Vec<&str> = words.split_whitespace().collect();
    (*words.choose(random).unwrap()).to_owned()
}

/// Repeats or deletes a few short spans of `text`, or inserts markup before them.
pub(crate) fn mutate_text(random: &mut ChaCha8Rng, text: &str) -> String {
    let mut text = text.to_owned();
    for _ in 0..random.random_range(1..4) {
        let start = text.floor_char_boundary(random.random_range(0..=text.len()));
        let end = text.floor_char_boundary(start + random.random_range(0..30));
        let span = &text[start..end];
        let replacement = match random.random_range(0..40) {
            0 => span.repeat(2000),
            1..15 => String::new(),
            15..20 => span.repeat(2),
            _ => random_word(random, WORDS) + span,
        };
        text.replace_range(start..end, &replacement);
    }
    text
}

/// Changes one place in `value`, which is usually deep inside it.
fn mutate_json(random: &mut ChaCha8Rng, value: &mut Value) {
    let goes_deeper = random.random_bool(0.85);
    match value {
        Value::Array(items) if goes_deeper && !items.is_empty() => {
            let index = random.random_range(0..items.len());
            mutate_json(random, &mut items[index]);
        }
        Value::Object(fields) if goes_deeper && !fields.is_empty() => {
            let index = random.random_range(0..fields.len());
            mutate_json(random, fields.values_mut().nth(index).unwrap());
        }
        Value::String(text) if goes_deeper => *text = mutate_text(random, text),
        Value::Object(fields) if !fields.is_empty() && random.random() => {
            let index = random.random_range(0..fields.len());
            let copy = fields.values().nth(index).unwrap().clone();
            fields.insert(random_word(random, KEYS), copy);
        }
        _ => {
            let old = value.take();
            let key = random_word(random, KEYS);
            let replacements = [
                json!(null),
                json!([]),
                json!(-1),
                json!(old.to_string()),
                json!([old, old]),
                json!({&key: old}),
                json!(key),
            ];
            *value = replacements.choose(random).unwrap().clone();
        }
    }
}

/// Writes a few of `records` with mutated values, and now and then mutates the file's text too.
/// Returns the file's size in bytes.
pub(crate) fn write_mutated_file(random: &mut ChaCha8Rng, records: &[Value], path: &Path) -> usize {
    let mut text = String::new();
    for _ in 0..random.random_range(1..4) {
        let mut record = records.choose(random).unwrap().clone();
        for _ in 0..random.random_range(0..4) {
            mutate_json(random, &mut record);
        }
        text += &format!("{record}\n");
    }
    if random.random_bool(0.2) {
        text = mutate_text(random, &text);
    }

    std::fs::write(path, &text).unwrap();
    text.len()
}

/// Replaces a few short spans of `original` with runs of one token, which may be in no vocabulary.
pub(crate) fn mutate_ids(random: &mut ChaCha8Rng, original: &[u32]) -> Vec<u32> {
    let mut ids = original.to_vec();
    for _ in 0..random.random_range(1..6) {
        let start = random.random_range(0..=ids.len());
        let end = ids.len().min(start + random.random_range(0..4));
        let id = if random.random() {
            *original.choose(random).unwrap()
        } else {
            random.random_range(0..160_000)
        };
        let count = if random.random_bool(0.02) { 5000 } else { random.random_range(0..3) };
        ids.splice(start..end, std::iter::repeat_n(id, count));
    }
    ids
}
