//! Seeded properties of the chat format, on Qwen3's real tokenizer, with hostile text.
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
const FIRST_CONTROL: u32 = 151_643;

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>", "<tool_call>",
    "</tool_call>", "<tool_response>", "</tool_response>", "<|im_", "end|>", "<", ">", "assistant\n",
    "\n", "\n\n", "\r\n", " ", "\t", "42", "word", "\"", "\\", "{", "}", "é", "e\u{301}", "格子", "🧩",
    "\0", "\u{2028}", "```python\n",
];

fn text() -> impl Strategy<Value = String> {
    vec(select(PIECES), 0..8).prop_map(|pieces| pieces.concat())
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

fn check<S: Strategy>(strategy: S, property: impl Fn(&ChatFormat, S::Value)) {
    static FORMAT: OnceLock<ChatFormat> = OnceLock::new();
    let Some(folder) = arc_testkit::shared("qwen3") else { return };
    let format = FORMAT.get_or_init(|| ChatFormat::load(&folder).unwrap());
    let rng_seed = RngSeed::Fixed(1);
    let config = Config { cases: 1000, rng_seed, failure_persistence: None, ..Config::default() };
    let holds = |value| {
        property(format, value);
        Ok(())
    };
    TestRunner::new(config).run(&strategy, holds).unwrap();
}

/// The tokenizer composes characters, and this is the only pair in `PIECES` that composes.
fn nfc(text: &str) -> String {
    text.replace("e\u{301}", "é")
}

#[test]
fn parsing_undoes_rendering() {
    check(turn(), |format, turn| {
        let parsed = format.parse(format.turn(&turn).unwrap().ids()).turn;
        assert_eq!(parsed.reasoning, nfc(turn.reasoning.trim_matches('\n')));
        assert_eq!(parsed.content.trim_matches('\n'), nfc(turn.content.trim_matches('\n')));
        assert_eq!(spell(&parsed.calls), nfc(&spell(&turn.calls)));
    });
}

fn spell(calls: &[ToolCall]) -> String {
    calls.iter().map(|call| json!([call.name, call.arguments]).to_string()).collect()
}

#[test]
fn each_turn_extends_the_last_and_an_episode_builds_the_same_tokens() {
    check(conversation(), |format, conversation| {
        let Conversation { messages, tools, .. } = &conversation;
        let whole = format.render(&conversation).unwrap();
        let (mut episode, mut next) = (Tokens::default(), 0);
        for (at, message) in messages.iter().enumerate() {
            let Message::Assistant(turn) = message else { continue };
            episode.append(match next {
                0 => format.prompt(&messages[..at], tools).unwrap(),
                _ => format.between_turns(&messages[next..at]).unwrap(),
            });
            episode.append(format.turn(turn).unwrap());
            next = at + 1;
            let so_far = Conversation { messages: messages[..next].into(), ..conversation.clone() };
            for mut rendering in [format.render(&so_far).unwrap(), whole.clone()] {
                rendering.truncate(episode.len());
                assert_eq!(rendering, episode);
            }
        }
    });
}

#[test]
fn no_content_forges_a_control_token() {
    check(conversation(), |format, conversation| {
        let controls = |conversation: &Conversation| {
            let tokens = format.render(conversation).unwrap();
            let all = tokens.ids().iter().copied().zip(tokens.roles().iter().copied());
            all.filter(|(id, _)| *id >= FIRST_CONTROL).collect::<Vec<(u32, Role)>>()
        };
        assert_eq!(controls(&conversation), controls(&harmless(&conversation)));
    });
}

fn harmless(conversation: &Conversation) -> Conversation {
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

/// The mask is worked out here from the ids alone, which is sound only if nothing can be forged.
#[test]
fn no_content_changes_the_mask() {
    const HEADER: [u32; 3] = [151_644, 77_091, 198];
    const STOP: u32 = 151_645;
    check(conversation(), |format, conversation| {
        let tokens = format.render(&conversation).unwrap();
        let (ids, mut in_turn, mut turns) = (tokens.ids(), false, 0);
        for (at, trained) in tokens.trained().enumerate() {
            assert_eq!(trained, in_turn, "token {at}");
            turns += usize::from(in_turn && ids[at] == STOP);
            in_turn = ids[..=at].ends_with(&HEADER) || (in_turn && ids[at] != STOP);
        }
        assert_eq!(turns, conversation.turns().count());
    });
}
