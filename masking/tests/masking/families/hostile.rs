//! Generates seeded conversations with hostile text, which spells a family's control tokens and
//! parts of its syntax.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

#[rustfmt::skip]
const TEXT_FRAGMENTS: &[&str] = &[
    "<", ">", "<|", "</parameter>", "</function>", "assistant", "thought\n", " to=functions.f",
    "call:f{", "\n", "\n\n", "\r\n", " ", "\t", "\x1f", "42", "True", "null", "word", "\"", "\\", "{",
    "}", ":", ",", "; ", "é", "格子", "🧩", "\0", "\u{2028}", "```python\n",
];

/// The first `count` values of `strategy`, which are the same in every run.
pub(crate) fn examples<S: Strategy>(strategy: S, count: usize) -> Vec<S::Value> {
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() });
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

/// Up to five fragments, each an added token of the family or one of [`TEXT_FRAGMENTS`].
pub(crate) fn text(family: ChatFamily) -> BoxedStrategy<String> {
    let added = tokenizer(family).get_added_tokens_decoder();
    let mut pieces: Vec<String> = added.into_values().map(|token| token.content).collect();
    pieces.sort();
    pieces.extend(TEXT_FRAGMENTS.iter().map(|piece| piece.to_string()));
    vec(select(pieces), 0..6).prop_map(|pieces| pieces.concat()).boxed()
}

/// The tool that [`turn`] calls.
pub(crate) fn tool(description: &str) -> Value {
    let properties = json!({
        "text": {"type": "string", "description": description},
        "data": {"type": "array"},
        "flag": {"type": "boolean"},
    });
    super::tool("f", description, properties)
}

pub(crate) fn turn(text: &BoxedStrategy<String>) -> impl Strategy<Value = Turn> + use<> {
    let arguments = (text.clone(), text.clone(), any::<i32>(), any::<bool>());
    let calls = arguments.prop_map(|(text, item, number, flag)| {
        let data = json!([item, number, 0.5, null, {"b": [], "A": {}}]);
        call("f", json!({"text": text, "data": data, "flag": flag}))
    });
    (text.clone(), text.clone(), vec(calls, 0..3)).prop_map(|(reasoning, content, calls)| Turn {
        reasoning,
        content,
        calls,
    })
}

/// A conversation whose messages come in any order, even one that makes no sense.
pub(crate) fn conversation(
    text: &BoxedStrategy<String>,
) -> impl Strategy<Value = Conversation> + use<> {
    let message = prop_oneof![
        1 => text.clone().prop_map(Message::System),
        1 => text.clone().prop_map(Message::User),
        2 => text.clone().prop_map(|text| tool_result(&text)),
        2 => turn(text).prop_map(Message::Assistant),
    ];
    let tool_schema = text.clone().prop_map(|text| tool(&text));
    (vec(message, 1..7), vec(tool_schema, 0..2))
        .prop_map(|(messages, tools)| chat(&messages, &tools))
}
