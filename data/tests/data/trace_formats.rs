//! Reading traces. Most tests write one conversation in several formats and expect the same
//! messages: a question, thinking with a call to `python`, the call's result, and thinking with an
//! answer.
#![allow(clippy::unwrap_used)]

use arc_data::traces::{
    Message, Note, ReadOptions, Rejection, ToolCall, ToolResult, Trace, Turn, read_api_reply,
    read_traces,
};
use serde_json::{Value, json};

/// Writes `records` to a JSON Lines file, and reads the file's traces.
fn read(records: &[Value]) -> Vec<Result<Trace, Rejection>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("traces.jsonl");
    let lines: String = records.iter().map(|record| format!("{record}\n")).collect();
    std::fs::write(&path, lines).unwrap();

    let mut traces = Vec::new();
    read_traces(&[path], &ReadOptions::default(), |entries| {
        traces.extend(entries.into_iter().map(|entry| entry.trace));
        Ok(())
    })
    .unwrap();
    traces
}

/// Reads `records`, which must give exactly one trace.
fn read_one(records: &[Value]) -> Trace {
    let mut traces = read(records);
    assert_eq!(traces.len(), 1, "{traces:?}");
    traces.remove(0).unwrap()
}

/// The conversation in its normal form.
fn expected(question: &str) -> Vec<Message> {
    let arguments = json!({"code": "6*7"}).as_object().unwrap().clone();
    let calls = vec![ToolCall { name: "python".into(), arguments }];
    vec![
        Message::User(question.into()),
        Message::Assistant(Turn { reasoning: "T1".into(), content: String::new(), calls }),
        Message::Tool(ToolResult { content: "42".into(), is_error: false }),
        Message::Assistant(Turn { reasoning: "T2".into(), content: "A".into(), calls: Vec::new() }),
    ]
}

/// The conversation as OpenAI chat messages, with the thinking under `reasoning_key`.
fn chat(question: &str, reasoning_key: &str) -> Vec<Value> {
    let call =
        json!({"id": "c", "function": {"name": "python", "arguments": "{\"code\":\"6*7\"}"}});
    vec![
        json!({"role": "user", "content": question}),
        json!({"role": "assistant", reasoning_key: "T1", "content": null, "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "c", "content": "42"}),
        json!({"role": "assistant", reasoning_key: "T2", "content": "A"}),
    ]
}

/// The conversation as items of the Responses API.
fn responses_items() -> Vec<Value> {
    vec![
        json!({"role": "user", "content": [{"type": "input_text", "text": "Q"}]}),
        json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": "T1"}]}),
        json!({"type": "function_call", "call_id": "c", "name": "python", "arguments": "{\"code\":\"6*7\"}"}),
        json!({"type": "function_call_output", "call_id": "c", "output": "42"}),
        json!({"type": "reasoning", "summary": [{"text": "In short"}], "content": [{"text": "T2"}]}),
        json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]}),
    ]
}

/// The conversation as messages of Anthropic's API.
fn anthropic_messages() -> Vec<Value> {
    let thinking = |text| json!({"type": "thinking", "thinking": text, "signature": "s"});
    let call = json!({"type": "tool_use", "id": "c", "name": "python", "input": {"code": "6*7"}});
    vec![
        json!({"role": "user", "content": "Q"}),
        json!({"role": "assistant", "content": [thinking("T1"), call], "stop_reason": "tool_use"}),
        json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "42"}]}),
        json!({"role": "assistant", "content": [thinking("T2"), {"type": "text", "text": "A"}], "stop_reason": "end_turn"}),
    ]
}

#[test]
fn every_format_of_messages_gives_the_same_conversation() {
    let call = r#"{"name": "python", "arguments": {"code": "6*7"}}"#;
    let sharegpt = |from, value: &str| json!({"from": from, "value": value});
    let typed = |role, blocks: &[(&str, &str)]| {
        let blocks: Vec<_> =
            blocks.iter().map(|(kind, value)| json!({"type": kind, "value": value})).collect();
        json!({"role": role, "content": blocks})
    };
    let harmony = "<|start|>user<|message|>Q<|end|><|start|>assistant<|channel|>analysis<|message|>T1<|end|>\
        <|start|>assistant<|channel|>analysis to=python code<|message|>6*7<|call|>\
        <|start|>python to=assistant<|channel|>analysis<|message|>42<|end|>\
        <|start|>assistant<|channel|>analysis<|message|>T2<|end|>\
        <|start|>assistant<|channel|>final<|message|>A<|return|>";

    let cases = [
        ("openai-chat", json!({"messages": chat("Q", "reasoning_content")})),
        ("openai-chat", json!({"messages": chat("Q", "reasoning")})),
        ("openai-chat", json!(chat("Q", "thinking"))),
        ("responses", json!({"input": responses_items()})),
        ("anthropic", json!({"messages": anthropic_messages()})),
        ("harmony", json!({"text": harmony})),
        (
            "sharegpt",
            json!({"conversations": [
                sharegpt("human", "Q"),
                sharegpt("function_call", &format!("<think>T1</think>{call}")),
                sharegpt("observation", "42"),
                sharegpt("gpt", "<think>\nT2\n</think>\n\nA"),
            ]}),
        ),
        (
            "hermes",
            json!({"conversations": [
                sharegpt("human", "Q"),
                sharegpt("gpt", &format!("<think>T1</think>\n<tool_call>\n{}\n</tool_call>", call.replace('"', "'"))),
                sharegpt("tool", "<tool_response>\n42\n</tool_response>"),
                sharegpt("gpt", "T2</think>A"),
            ]}),
        ),
        (
            "typed-blocks",
            json!({"messages": [
                typed("user", &[("text", "Q")]),
                typed("assistant", &[("reasoning", "T1"), ("tool_call", call)]),
                typed("tool", &[("text", "42")]),
                typed("assistant", &[("reasoning", "T2"), ("text", "</think>\nA")]),
            ]}),
        ),
    ];
    for (format, record) in cases {
        let trace = read_one(std::slice::from_ref(&record));
        assert_eq!(trace.format.name(), format, "{record}");
        assert_eq!(trace.conversation.messages, expected("Q"), "{record}");
    }
}

struct ApiCall {
    request: Value,
    response: Value,
}

/// A log with a record for each call.
fn paired_log(calls: &[ApiCall]) -> Vec<Value> {
    calls.iter().map(|call| json!({"request": call.request, "response": call.response})).collect()
}

/// A log with a record for each request, followed by a record for the response.
fn alternating_log(calls: &[ApiCall]) -> Vec<Value> {
    calls.iter().flat_map(|call| [call.request.clone(), call.response.clone()]).collect()
}

/// The conversation as two calls to the chat API, by a client that does not send thinking back.
fn chat_calls(question: &str) -> [ApiCall; 2] {
    let messages = chat(question, "reasoning");
    let mut history = messages.clone();
    history[1]["reasoning"] = Value::Null;
    [1, 3].map(|turn| ApiCall {
        request: json!({"messages": history[..turn]}),
        response: json!({"choices": [{"message": messages[turn]}]}),
    })
}

#[test]
fn a_log_of_calls_is_one_conversation_with_all_its_thinking() {
    let items = responses_items();
    let responses_calls = [1..3, 4..6].map(|output| ApiCall {
        request: json!({"input": items[..output.start]}),
        response: json!({"output": items[output]}),
    });
    let messages = anthropic_messages();
    let anthropic_calls = [1, 3].map(|turn| ApiCall {
        request: json!({"messages": messages[..turn]}),
        response: messages[turn].clone(),
    });

    for calls in [chat_calls("Q"), responses_calls, anthropic_calls] {
        for log in [paired_log(&calls), alternating_log(&calls)] {
            let trace = read_one(&log);
            assert_eq!(trace.conversation.messages, expected("Q"));
            assert_eq!(trace.notes[&Note::JoinedCall], 1);
        }
    }
}

#[test]
fn interleaved_conversations_in_a_log_stay_apart() {
    let [a_first, a_second] = chat_calls("a");
    let [b_first, b_second] = chat_calls("b");
    let traces = read(&alternating_log(&[a_first, b_first, a_second, b_second]));

    let messages: Vec<_> =
        traces.into_iter().map(|trace| trace.unwrap().conversation.messages).collect();
    assert_eq!(messages, [expected("a"), expected("b")]);
}

#[test]
fn a_reused_call_id_belongs_to_the_turn_before_its_result() {
    let mut messages = [chat("Q", "reasoning"), chat("Q", "reasoning")].concat();
    messages[6]["content"] = "43".into();

    let messages = read_one(&[json!({"messages": messages})]).conversation.messages;
    assert_eq!(messages[..4], expected("Q"));
    assert!(matches!(&messages[6], Message::Tool(result) if result.content == "43"));
}

#[test]
fn what_would_teach_the_wrong_thing_is_rejected_with_its_reason() {
    let [user, call, result, answer] = <[Value; 4]>::try_from(chat("Q", "reasoning")).unwrap();
    let picture =
        json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]});
    let cut_call = call.to_string().replace("7\\\"}", "").parse::<Value>().unwrap();
    let nameless_call = call.to_string().replace("python", "").parse::<Value>().unwrap();
    let cut_off = json!({"choices": [{"message": answer, "finish_reason": "length"}]});

    let cases = [
        ("no assistant turn", json!({"messages": [user]})),
        ("no prompt", json!({"messages": [call, result, answer]})),
        ("unsupported content", json!({"messages": [picture, answer]})),
        ("broken record", json!({"messages": [user, cut_call]})),
        ("broken record", json!({"format_version": 2, "messages": [user, answer]})),
        ("broken record", json!({"messages": [user, nameless_call]})),
        ("cut off", json!({"request": {"messages": [user]}, "response": cut_off})),
    ];
    for (reason, record) in cases {
        assert_eq!(read(&[record]).remove(0).unwrap_err().reason, reason);
    }
}

#[test]
fn a_harmony_reply_ends_at_its_call_or_answer_however_its_markers_go_wrong() {
    let thinking = "<|channel|>analysis<|message|>T1<|end|>";
    let call = "<|channel|>analysis to=python<|message|>6*7";
    let invented_answer = "<|start|>assistant<|channel|>final<|message|>42<|return|>";
    let Message::Assistant(turn) = expected("Q").remove(1) else { unreachable!() };

    let repairable = [
        format!(
            "{thinking}<|start|>assistant{call}<|call|>commentary<|message|>42<|end|>{invented_answer}"
        ),
        format!("{thinking}<|start|>assistant{call}<|call|>{invented_answer}"),
        format!("{thinking}<|start|>assistant{call}<|end|>{invented_answer}"),
        format!("{thinking}assistant{call}"),
        format!("{thinking}{call}"),
        format!("<|channel|>analysis<|message|>T1<|start|>assistant{call}"),
        format!("Sure, e.g.{thinking}<|start|>assistant{call}"),
        format!("<|channel|>analysis?\n<|message|>T1<|end|><|start|>assistant{call}"),
    ];
    for text in repairable {
        assert_eq!(read_api_reply(&json!(text)).unwrap().turn, turn, "{text}");
        if text.starts_with("<|") {
            let unparsed = json!({"role": "assistant", "content": text});
            assert_eq!(read_api_reply(&unparsed).unwrap().turn, turn, "{text}");
        }
    }

    let unreadable =
        ["<|channel|>thoughts<|message|>T1", "T1", "<|channel|>final<|message|>A<|message|>B"];
    for text in unreadable {
        assert!(read_api_reply(&json!(text)).is_err(), "{text}");
    }
}
