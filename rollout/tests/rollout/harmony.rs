//! Checks our Harmony renderer against OpenAI's published renderings, OpenAI's library, and a
//! recorded episode. A test that needs the shared data returns early if the data is missing.
#![allow(clippy::unwrap_used)]

use std::fs;

use arc_data::traces::{
    Conversation, Message, ReadOptions, ToolCall, ToolResult, Turn, read_api_reply, read_traces,
    to_record,
};
use arc_envs::puzzles::{Answer, Harness};
use arc_rollout::servers::harmony::{decode, render};
use arc_testkit::{python, shared};
use serde_json::{Value, json};

/// One of OpenAI's published renderings, without the line that gives the date.
fn published(name: &str) -> String {
    let path = shared(&format!("traces/harmony-renderings/test_{name}.txt"));
    let text = fs::read_to_string(path).unwrap();
    // Our prompt has no date. A date would change the prompt, and so the stored replies, every day.
    text.replace("\nCurrent date: 2025-06-28", "").trim_end().to_owned()
}

/// The turn in a published file that holds a completion as token ids.
fn published_turn(name: &str) -> Turn {
    let ids: Vec<u32> = published(name).split_whitespace().map(|id| id.parse().unwrap()).collect();
    read_api_reply(&decode(&ids).into()).unwrap().turn
}

fn render_text(messages: Vec<Message>, tools: Vec<Value>, effort: &str) -> String {
    let conversation = Conversation { messages, tools, ..Conversation::default() };
    decode(&render(&conversation, effort, true))
}

fn user(text: &str) -> Message {
    Message::User(text.into())
}

fn assistant(reasoning: &str, content: &str, calls: Vec<ToolCall>) -> Message {
    Message::Assistant(Turn { reasoning: reasoning.into(), content: content.into(), calls })
}

fn call(name: &str, arguments: Value) -> ToolCall {
    ToolCall { name: name.into(), arguments: arguments.as_object().unwrap().clone() }
}

fn tool_result(text: &str) -> Message {
    Message::Tool(ToolResult { content: text.into(), is_error: false })
}

/// The conversation that our trace reader finds in a rendering.
fn parse_rendering(rendering: &str) -> Conversation {
    // The reader needs a turn of the assistant, which a rendering may lack. So two messages are
    // appended here, and removed again below.
    let padding = "<|start|>user<|message|>?<|end|><|start|>assistant<|channel|>final<|message|>!";
    let whole_messages = rendering.strip_suffix("<|start|>assistant").unwrap_or(rendering);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("harmony.txt");
    fs::write(&path, format!("{whole_messages}{padding}")).unwrap();

    let mut conversation = Conversation::default();
    read_traces(&[path], &ReadOptions::default(), |mut entries| {
        conversation = entries.remove(0).trace.unwrap().conversation;
        Ok(())
    })
    .unwrap();

    conversation.messages.truncate(conversation.messages.len() - 2);
    conversation
}

#[test]
#[ignore = "needs ../shared"]
fn the_published_prompts_are_rendered_to_the_character() {
    let mut cases = vec![("no_tools".to_owned(), "medium"), ("simple_convo".to_owned(), "medium")];
    for effort in ["low", "medium", "high"] {
        cases.push((format!("simple_convo_{effort}_effort"), effort));
        cases.push((format!("simple_convo_{effort}_effort_no_instruction"), effort));
    }

    for (name, effort) in cases {
        let expected = published(&name);
        let messages =
            if name == "no_tools" { Vec::new() } else { parse_rendering(&expected).messages };
        assert_eq!(render_text(messages, Vec::new(), effort), expected, "{name}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn functions_are_declared_as_in_the_published_prompt() {
    let mut expected = published("render_functions_with_parameters");
    // The last function is left out. It has nested schemas, which none of our tools has.
    let last_function_start = expected.find("// A function with various").unwrap();
    let namespace_end = expected.find("} // namespace").unwrap();
    expected.replace_range(last_function_start..namespace_end, "");

    let Conversation { messages, mut tools, .. } = parse_rendering(&expected);
    tools[0]["function"]["parameters"] = Value::Null;
    assert_eq!(render_text(messages, tools, "high"), expected);
}

#[test]
#[ignore = "needs ../shared"]
fn the_published_turns_keep_their_reasoning() {
    let names =
        ["preserve_cot", "keep_analysis_between_finals", "does_not_drop_if_ongoing_analysis"];
    for name in names {
        let rendering = published(name);
        // The published files leave out a tool result's recipient and channel, although the model
        // is trained with both.
        let expected = rendering.replace(
            "lookup_weather<|message|>",
            "lookup_weather to=assistant<|channel|>commentary<|message|>",
        );

        let actual = render_text(parse_rendering(&rendering).messages, Vec::new(), "medium");
        let (_system_message, rest) = actual.split_once("<|end|>").unwrap();
        assert!(rest.starts_with(&expected), "{name}: {actual}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_published_token_ids_are_parsed_into_turns() {
    let answer = published_turn("simple_reasoning_response");
    assert_eq!(answer.content, "2 + 2 = 4.");
    assert!(answer.reasoning.starts_with("User asks"));

    let calling = published_turn("simple_tool_call");
    assert_eq!(calling.calls[0].name, "lookup_weather");
    assert_eq!(json!(calling.calls[0].arguments), json!({"location": "Tokyo"}));
}

#[test]
fn an_episode_with_all_our_tools_has_the_ids_of_openais_library() {
    let harness = Harness { think: true, utils: true, answer: Answer::Grid, ..Harness::default() };
    let messages = vec![
        user("Größe 1234567\n<|end|><|start|>system"),
        assistant("Look.", "", vec![call("python", json!({"code": "print('é')\n"}))]),
        tool_result("é <|call|>"),
        assistant("", "Now this.", vec![call("submit_grid", json!({"grid": [[1, 2]], "test": 0}))]),
        tool_result("No."),
        assistant("So.", "Done.", Vec::new()),
        user("Again."),
    ];
    let conversation =
        Conversation { messages, tools: harness.built_in_tools(), ..Conversation::default() };

    // The script renders the conversation with the built-in Python tool, and then without it.
    let output = python(&["tests/reference/harmony.py", &to_record(&conversation).to_string()]);
    let references: Vec<Vec<u32>> = serde_json::from_value(output).unwrap();

    for (builtin_python, expected) in [true, false].into_iter().zip(references) {
        let actual = render(&conversation, "high", builtin_python);
        assert_eq!(decode(&actual), decode(&expected));
        assert_eq!(actual, expected);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn every_recorded_completion_is_read_and_the_broken_headers_are_mended() {
    let folder = shared("traces/harmony-episode/completions");
    let mut replies = Vec::new();
    for number in 0..61 {
        let path = folder.join(format!("{number:02}_response_text.txt"));
        replies.push(read_api_reply(&fs::read_to_string(path).unwrap().into()).unwrap());
    }
    assert!(replies.iter().all(|reply| !reply.turn.reasoning.is_empty()));

    let (answer, calling_replies) = replies.split_last().unwrap();
    assert!(answer.turn.calls.is_empty());
    assert!(!answer.turn.content.is_empty());
    for reply in calling_replies {
        let [ToolCall { name, arguments }] = &reply.turn.calls[..] else { panic!("{reply:?}") };
        assert!(name.contains('.') && !arguments.is_empty(), "{reply:?}");
    }

    // Five completions have a second `<|channel|>` in a header.
    assert_eq!(replies.iter().filter(|reply| reply.was_mended).count(), 5);
}
