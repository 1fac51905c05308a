//! Seeded property tests of Qwen3's format on its real tokenizer. The generated text is hostile: it
//! spells control tokens, and is full of whitespace and unusual characters.
#![allow(clippy::unwrap_used)]

use std::sync::OnceLock;

use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_masking::{ChatFormat, Role, Tokens};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Map, json};

/// In Qwen3's vocabulary every id from here on is a control token.
const FIRST_CONTROL_ID: u32 = 151_643;

#[rustfmt::skip]
const TEXT_FRAGMENTS: &[&str] = &[
    "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>", "<tool_call>",
    "</tool_call>", "<tool_response>", "</tool_response>", "<|im_", "end|>", "<", ">", "assistant\n",
    "\n", "\n\n", "\r\n", " ", "\t", "42", "word", "\"", "\\", "{", "}", "é", "e\u{301}", "格子", "🧩",
    "\0", "\u{2028}", "```python\n",
];

fn text() -> impl Strategy<Value = String> {
    vec(select(TEXT_FRAGMENTS), 0..8).prop_map(|pieces| pieces.concat())
}

fn turn() -> impl Strategy<Value = Turn> {
    let call = (text(), text(), text(), any::<i32>()).prop_map(|(name, key, value, number)| {
        ToolCall { name, arguments: Map::from_iter([(key, json!([value, number, null]))]) }
    });
    (text(), text(), vec(call, 0..3)).prop_map(|(reasoning, content, calls)| Turn {
        reasoning,
        content,
        calls,
    })
}

fn conversation() -> impl Strategy<Value = Conversation> {
    let message = prop_oneof![
        text().prop_map(Message::System),
        text().prop_map(Message::User),
        text().prop_map(|content| Message::Tool(ToolResult { content, is_error: false })),
        turn().prop_map(Message::Assistant),
    ];
    let tool = text().prop_map(|text| json!({"function": {"description": text}}));
    (vec(message, 1..8), vec(tool, 0..2)).prop_map(|(messages, tools)| Conversation {
        messages,
        tools,
        ..Default::default()
    })
}

/// Runs `property` on 1,000 generated values. Does nothing if Qwen3's tokenizer is not available.
fn check_property<S: Strategy>(strategy: S, property: impl Fn(&ChatFormat, S::Value)) {
    static FORMAT: OnceLock<ChatFormat> = OnceLock::new();
    let folder = arc_testkit::shared("qwen3");
    let format = FORMAT.get_or_init(|| ChatFormat::load(&folder).unwrap());

    let rng_seed = RngSeed::Fixed(1);
    let config = Config { cases: 1000, rng_seed, failure_persistence: None, ..Config::default() };
    let holds = |value| {
        property(format, value);
        Ok(())
    };
    TestRunner::new(config).run(&strategy, holds).unwrap();
}

/// Imitates the tokenizer's NFC normalisation, which changes only this pair in `TEXT_FRAGMENTS`.
fn nfc(text: &str) -> String {
    text.replace("e\u{301}", "é")
}

#[test]
fn parsing_undoes_rendering() {
    check_property(turn(), |format, turn| {
        let parsed = format.parse(format.turn(&turn).unwrap().ids()).turn;
        assert_eq!(parsed.reasoning, nfc(turn.reasoning.trim_matches('\n')));
        assert_eq!(parsed.content.trim_matches('\n'), nfc(turn.content.trim_matches('\n')));
        assert_eq!(calls_as_json(&parsed.calls), nfc(&calls_as_json(&turn.calls)));
    });
}

fn calls_as_json(calls: &[ToolCall]) -> String {
    calls.iter().map(|call| json!([call.name, call.arguments]).to_string()).collect()
}

#[test]
fn each_turn_extends_the_last_and_an_episode_builds_the_same_tokens() {
    check_property(conversation(), |format, conversation| {
        let Conversation { messages, tools, .. } = &conversation;
        let whole = format.render(&conversation).unwrap();

        let mut episode = Tokens::default();
        let mut context_start = 0;
        for (index, message) in messages.iter().enumerate() {
            let Message::Assistant(turn) = message else { continue };
            let context = &messages[context_start..index];
            if context_start == 0 {
                episode.append(format.prompt(context, tools).unwrap());
            } else {
                episode.append(format.between_turns(context).unwrap());
            }
            episode.append(format.turn(turn).unwrap());
            context_start = index + 1;

            let so_far =
                Conversation { messages: messages[..=index].into(), ..conversation.clone() };
            for mut rendering in [format.render(&so_far).unwrap(), whole.clone()] {
                rendering.truncate(episode.len());
                assert_eq!(rendering, episode);
            }
        }
    });
}

#[test]
fn no_content_forges_a_control_token() {
    check_property(conversation(), |format, conversation| {
        let controls = |conversation: &Conversation| {
            let tokens = format.render(conversation).unwrap();
            let all = tokens.ids().iter().copied().zip(tokens.roles().iter().copied());
            all.filter(|(id, _)| *id >= FIRST_CONTROL_ID).collect::<Vec<(u32, Role)>>()
        };
        assert_eq!(controls(&conversation), controls(&with_harmless_text(&conversation)));
    });
}

/// A conversation of the same shape, with every text replaced by `x`.
fn with_harmless_text(conversation: &Conversation) -> Conversation {
    let x = || "x".to_owned();
    let replace = |message: &Message| match message {
        Message::System(_) => Message::System(x()),
        Message::User(_) => Message::User(x()),
        Message::Tool(_) => Message::Tool(ToolResult { content: x(), is_error: false }),
        Message::Assistant(turn) => {
            let calls = vec![ToolCall { name: x(), arguments: Map::new() }; turn.calls.len()];
            Message::Assistant(Turn { reasoning: x(), content: x(), calls })
        }
    };
    let messages = conversation.messages.iter().map(replace).collect();
    Conversation {
        messages,
        tools: vec![json!({}); conversation.tools.len()],
        ..Default::default()
    }
}

/// The expected mask is derived from the ids alone, which works only if content cannot forge a
/// header or a stop token.
#[test]
fn no_content_changes_the_mask() {
    /// `<|im_start|>assistant\n`
    const HEADER: [u32; 3] = [151_644, 77_091, 198];
    /// `<|im_end|>`
    const STOP: u32 = 151_645;
    check_property(conversation(), |format, conversation| {
        let tokens = format.render(&conversation).unwrap();
        let ids = tokens.ids();

        let mut in_turn = false;
        let mut turns = 0;
        for (index, trained) in tokens.trained().enumerate() {
            assert_eq!(trained, in_turn, "token {index}");
            if in_turn && ids[index] == STOP {
                in_turn = false;
                turns += 1;
            }
            if ids[..=index].ends_with(&HEADER) {
                in_turn = true;
            }
        }
        assert_eq!(turns, conversation.turns().count());
    });
}
