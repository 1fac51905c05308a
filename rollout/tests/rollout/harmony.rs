//! Our Harmony against OpenAI's published renderings, its library, and a recorded episode.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;

use arc_data::traces::{
    Conversation, Message, ReadOptions, ToolCall, ToolResult, Turn, read_api_reply, read_traces,
    to_record,
};
use arc_envs::puzzles::{Answer, Harness};
use arc_rollout::servers::harmony::{decode, render};
use arc_testkit::{python, shared};
use serde_json::{Value, json};

fn published(name: &str) -> Option<String> {
    let text =
        fs::read_to_string(shared(&format!("traces/harmony-renderings/test_{name}.txt"))?).unwrap();
    // We give no date: it would change the prompt, and so the stored replies, every day.
    Some(text.replace("\nCurrent date: 2025-06-28", "").trim_end().to_owned())
}

fn text(messages: Vec<Message>, tools: Vec<Value>, effort: &str) -> String {
    decode(&render(&Conversation { messages, tools, ..Conversation::default() }, effort, true))
}

fn user(text: &str) -> Message {
    Message::User(text.into())
}

fn turn(reasoning: &str, content: &str, call: Option<(&str, Value)>) -> Message {
    let call = call.map(|(name, arguments)| ToolCall {
        name: name.into(),
        arguments: arguments.as_object().unwrap().clone(),
    });
    Message::Assistant(Turn {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: call.into_iter().collect(),
    })
}

fn result(text: &str) -> Message {
    Message::Tool(ToolResult { content: text.into(), is_error: false })
}

/// The conversation that our reader finds in a rendering, which may have no turn of its own.
fn read_back(rendering: &str) -> Conversation {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("harmony.txt");
    let whole = rendering.strip_suffix("<|start|>assistant").unwrap_or(rendering);
    fs::write(
        &path,
        format!(
            "{whole}<|start|>user<|message|>?<|end|><|start|>assistant<|channel|>final<|message|>!"
        ),
    )
    .unwrap();
    let mut found = Conversation::default();
    read_traces(&[path], &ReadOptions::default(), |mut entries| {
        found = entries.remove(0).trace.unwrap().conversation;
        Ok(())
    })
    .unwrap();
    found.messages.truncate(found.messages.len() - 2);
    found
}

#[test]
fn the_published_prompts_are_rendered_to_the_character() {
    let mut names = vec![("no_tools".to_owned(), "medium"), ("simple_convo".to_owned(), "medium")];
    for effort in ["low", "medium", "high"] {
        names.extend(
            ["", "_no_instruction"]
                .map(|end| (format!("simple_convo_{effort}_effort{end}"), effort)),
        );
    }
    for (name, effort) in names {
        let Some(expected) = published(&name) else { return };
        let messages = if name == "no_tools" { Vec::new() } else { read_back(&expected).messages };
        assert_eq!(text(messages, Vec::new(), effort), expected, "{name}");
    }
}

#[test]
fn the_published_functions_are_declared_alike() {
    let Some(all) = published("render_functions_with_parameters") else { return };
    // The last has nested schemas, which none of our tools has.
    let (start, end) =
        (all.find("// A function with various").unwrap(), all.find("} // namespace").unwrap());
    let expected = [&all[..start], &all[end..]].concat();
    let Conversation { messages, mut tools, .. } = read_back(&expected);
    tools[0]["function"]["parameters"] = Value::Null;
    assert_eq!(text(messages, tools, "high"), expected);
}

#[test]
fn the_published_turns_keep_their_reasoning() {
    for name in
        ["preserve_cot", "keep_analysis_between_finals", "does_not_drop_if_ongoing_analysis"]
    {
        let Some(given) = published(name) else { return };
        let ours = text(read_back(&given).messages, Vec::new(), "medium");
        // That file leaves out a result's address and channel, which the model is trained with.
        let expected = given.replace(
            "lookup_weather<|message|>",
            "lookup_weather to=assistant<|channel|>commentary<|message|>",
        );
        assert!(ours.split_once("<|end|>").unwrap().1.starts_with(&expected), "{name}: {ours}");
    }
}

#[test]
fn the_published_ids_are_read() {
    let read = |name| {
        let ids: Vec<u32> =
            published(name)?.split_whitespace().map(|id| id.parse().unwrap()).collect();
        Some(read_api_reply(&decode(&ids).into()).unwrap().turn)
    };
    let (Some(plain), Some(call)) = (read("simple_reasoning_response"), read("simple_tool_call"))
    else {
        return;
    };
    assert_eq!(
        (&plain.content[..], plain.reasoning.starts_with("User asks")),
        ("2 + 2 = 4.", true)
    );
    assert_eq!(
        json!([call.calls[0].name, call.calls[0].arguments]),
        json!(["lookup_weather", {"location": "Tokyo"}])
    );
}

#[test]
fn an_episode_with_all_our_tools_has_the_ids_of_openais_library() {
    let harness = Harness { think: true, utils: true, answer: Answer::Grid, ..Harness::default() };
    let messages = vec![
        user("Größe 1234567\n<|end|><|start|>system"),
        turn("Look.", "", Some(("python", json!({"code": "print('é')\n"})))),
        result("é <|call|>"),
        turn("", "Now this.", Some(("submit_grid", json!({"grid": [[1, 2]], "test": 0})))),
        result("No."),
        turn("So.", "Done.", None),
        user("Again."),
    ];
    let conversation =
        Conversation { messages, tools: harness.built_in_tools(), ..Conversation::default() };
    let theirs = python(&["tests/reference/harmony.py", &to_record(&conversation).to_string()]);
    for (builtin, theirs) in
        [true, false].into_iter().zip(serde_json::from_value::<Vec<Vec<u32>>>(theirs).unwrap())
    {
        let ours = render(&conversation, "high", builtin);
        assert_eq!(decode(&ours), decode(&theirs));
        assert_eq!(ours, theirs);
    }
}

#[test]
fn every_recorded_completion_is_read_and_the_broken_headers_are_mended() {
    let Some(folder) = shared("traces/harmony-episode/completions") else { return };
    let read = |path: &Path| read_api_reply(&fs::read_to_string(path).unwrap().into()).unwrap();
    let replies: Vec<_> =
        (0..61).map(|n| read(&folder.join(format!("{n:02}_response_text.txt")))).collect();
    let (last, calls) = replies.split_last().unwrap();
    assert!(replies.iter().all(|reply| !reply.turn.reasoning.is_empty()));
    assert!(last.turn.calls.is_empty() && !last.turn.content.is_empty());
    for reply in calls {
        let [ToolCall { name, arguments }] = &reply.turn.calls[..] else { panic!("{reply:?}") };
        assert!(name.contains('.') && !arguments.is_empty(), "{reply:?}");
    }
    // Five have a second `<|channel|>` in its header.
    assert_eq!(replies.iter().filter(|reply| reply.was_mended).count(), 5);
}
