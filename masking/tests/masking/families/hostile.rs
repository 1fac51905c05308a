//! Seeded conversations whose text spells a family's control tokens.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "<", ">", "<|", "</parameter>", "</function>", "assistant", "thought\n", " to=functions.f",
    "call:f{", "\n", "\n\n", "\r\n", " ", "\t", "\x1f", "42", "True", "null", "word", "\"", "\\", "{",
    "}", ":", ",", "; ", "é", "格子", "🧩", "\0", "\u{2028}", "```python\n",
];

pub(crate) fn examples<S: Strategy>(strategy: S, count: usize) -> Vec<S::Value> {
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() });
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

pub(crate) fn text(family: ChatFamily) -> BoxedStrategy<String> {
    let added = tokenizer(family).get_added_tokens_decoder();
    let mut pieces: Vec<String> = added.into_values().map(|token| token.content).collect();
    pieces.sort();
    pieces.extend(PIECES.iter().map(|piece| piece.to_string()));
    vec(select(pieces), 0..6).prop_map(|pieces| pieces.concat()).boxed()
}

/// The tool that [`turn`] calls.
pub(crate) fn tool(description: &str) -> Value {
    let (text, data) =
        (json!({"type": "string", "description": description}), json!({"type": "array"}));
    super::tool("f", description, json!({"text": text, "data": data, "flag": {"type": "boolean"}}))
}

pub(crate) fn turn(text: &BoxedStrategy<String>) -> impl Strategy<Value = Turn> + use<> {
    let calls =
        (text.clone(), text.clone(), any::<i32>(), any::<bool>()).prop_map(|(a, b, n, flag)| {
            call(
                "f",
                json!({"text": a, "data": [b, n, 0.5, null, {"b": [], "A": {}}], "flag": flag}),
            )
        });
    (text.clone(), text.clone(), vec(calls, 0..3)).prop_map(|(reasoning, content, calls)| Turn {
        reasoning,
        content,
        calls,
    })
}

/// Its messages come in any order.
pub(crate) fn conversation(
    text: &BoxedStrategy<String>,
) -> impl Strategy<Value = Conversation> + use<> {
    let message = prop_oneof![
        1 => text.clone().prop_map(Message::System),
        1 => text.clone().prop_map(Message::User),
        2 => text.clone().prop_map(|text| result(&text)),
        2 => turn(text).prop_map(Message::Assistant),
    ];
    (vec(message, 1..7), vec(text.clone().prop_map(|text| tool(&text)), 0..2))
        .prop_map(|(messages, tools)| chat(&messages, &tools))
}
