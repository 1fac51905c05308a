//! One conversation, written in each format, must come out the same.
#![allow(clippy::unwrap_used)]

use arc_data::traces::{
    Message, Note, ReadOptions, Rejection, ToolCall, ToolResult, Trace, Turn, read_api_reply,
    read_traces,
};
use serde_json::{Value, json};

fn read(records: &[Value]) -> Vec<Result<Trace, Rejection>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("traces.jsonl");
    std::fs::write(&path, records.iter().map(|record| format!("{record}\n")).collect::<String>())
        .unwrap();
    let mut traces = Vec::new();
    read_traces(&[path], &ReadOptions::default(), |entries| {
        traces.extend(entries.into_iter().map(|entry| entry.trace));
        Ok(())
    })
    .unwrap();
    traces
}

fn read_one(records: &[Value]) -> Trace {
    <[_; 1]>::try_from(read(records)).map(|[trace]| trace).unwrap().unwrap()
}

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

fn chat(question: &str, reasoning: &str) -> Vec<Value> {
    let call =
        json!({"id": "c", "function": {"name": "python", "arguments": "{\"code\":\"6*7\"}"}});
    vec![
        json!({"role": "user", "content": question}),
        json!({"role": "assistant", reasoning: "T1", "content": null, "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "c", "content": "42"}),
        json!({"role": "assistant", reasoning: "T2", "content": "A"}),
    ]
}

fn items() -> Vec<Value> {
    vec![
        json!({"role": "user", "content": [{"type": "input_text", "text": "Q"}]}),
        json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": "T1"}]}),
        json!({"type": "function_call", "call_id": "c", "name": "python", "arguments": "{\"code\":\"6*7\"}"}),
        json!({"type": "function_call_output", "call_id": "c", "output": "42"}),
        json!({"type": "reasoning", "summary": [{"text": "In short"}], "content": [{"text": "T2"}]}),
        json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]}),
    ]
}

fn anthropic() -> Vec<Value> {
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
    let said = |from, value: &str| json!({"from": from, "value": value});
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
        ("responses", json!({"input": items()})),
        ("anthropic", json!({"messages": anthropic()})),
        ("harmony", json!({"text": harmony})),
        (
            "sharegpt",
            json!({"conversations": [
                said("human", "Q"),
                said("function_call", &format!("<think>T1</think>{call}")),
                said("observation", "42"),
                said("gpt", "<think>\nT2\n</think>\n\nA"),
            ]}),
        ),
        (
            "hermes",
            json!({"conversations": [
                said("human", "Q"),
                said("gpt", &format!("<think>T1</think>\n<tool_call>\n{}\n</tool_call>", call.replace('"', "'"))),
                said("tool", "<tool_response>\n42\n</tool_response>"),
                said("gpt", "T2</think>A"),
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
        assert_eq!(
            (trace.format.name(), trace.conversation.messages),
            (format, expected("Q")),
            "{record}"
        );
    }
}

/// The two calls of a client that does not send thinking back, as requests and responses.
fn chat_calls(question: &str) -> [(Value, Value); 2] {
    let mut messages = chat(question, "reasoning");
    let responses = [1, 3].map(|turn| json!({"choices": [{"message": messages[turn]}]}));
    messages[1]["reasoning"].take();
    let [first, second] = responses;
    [(json!({"messages": messages[..1]}), first), (json!({"messages": messages[..3]}), second)]
}

#[test]
fn a_log_of_calls_is_one_conversation_with_all_its_thinking() {
    let (items, blocks) = (items(), anthropic());
    let apis = [
        chat_calls("Q"),
        [(1, 3), (4, 6)].map(|(from, to)| {
            (json!({"input": items[..from]}), json!({"output": items[from..to]}))
        }),
        [1, 3].map(|turn| (json!({"messages": blocks[..turn]}), blocks[turn].clone())),
    ];
    for calls in apis {
        let paired = calls
            .clone()
            .map(|(request, response)| json!({"request": request, "response": response}));
        let alternating = calls.map(<[Value; 2]>::from).concat();
        for log in [&paired[..], &alternating] {
            let trace = read_one(log);
            assert_eq!(trace.conversation.messages, expected("Q"));
            assert_eq!(trace.notes[&Note::JoinedCall], 1);
        }
    }
}

#[test]
fn interleaved_conversations_in_a_log_stay_apart() {
    let ([a1, a2], [b1, b2]) = (chat_calls("a"), chat_calls("b"));
    let traces = read(&[a1, b1, a2, b2].map(<[Value; 2]>::from).concat());
    let messages: Vec<_> =
        traces.into_iter().map(|trace| trace.unwrap().conversation.messages).collect();
    assert_eq!(messages, [expected("a"), expected("b")]);
}

#[test]
fn a_reused_call_id_belongs_to_the_turn_before_its_result() {
    let mut messages = [chat("Q", "reasoning"), chat("Q", "reasoning")].concat();
    messages[6]["content"] = "43".into();
    let read = read_one(&[json!({"messages": messages})]).conversation.messages;
    assert_eq!(read[..4], expected("Q"));
    assert!(matches!(&read[6], Message::Tool(result) if result.content == "43"));
}

#[test]
fn what_would_teach_the_wrong_thing_is_rejected_with_its_reason() {
    let [user, call, result, answer] = <[Value; 4]>::try_from(chat("Q", "reasoning")).unwrap();
    let picture =
        json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]});
    let cut_call = call.to_string().replace("7\\\"}", "").parse::<Value>().unwrap();
    let cut_off = json!({"choices": [{"message": answer, "finish_reason": "length"}]});
    let cases = [
        ("no assistant turn", json!({"messages": [user]})),
        ("no prompt", json!({"messages": [call, result, answer]})),
        ("unsupported content", json!({"messages": [picture, answer]})),
        ("broken record", json!({"messages": [user, cut_call]})),
        ("broken record", json!({"format_version": 2, "messages": [user, answer]})),
        (
            "broken record",
            json!({"messages": [user, call.to_string().replace("python", "").parse::<Value>().unwrap()]}),
        ),
        ("cut off", json!({"request": {"messages": [user]}, "response": cut_off})),
    ];
    for (reason, record) in cases {
        assert_eq!(read(&[record]).remove(0).unwrap_err().reason, reason);
    }
}

#[test]
fn a_harmony_reply_ends_at_its_call_or_answer_however_its_markers_go_wrong() {
    let thinks = "<|channel|>analysis<|message|>T1<|end|>";
    let calls = "<|channel|>analysis to=python<|message|>6*7";
    let invents = "<|start|>assistant<|channel|>final<|message|>42<|return|>";
    let Message::Assistant(turn) = expected("Q").remove(1) else { unreachable!() };
    for text in [
        format!("{thinks}<|start|>assistant{calls}<|call|>commentary<|message|>42<|end|>{invents}"),
        format!("{thinks}<|start|>assistant{calls}<|call|>{invents}"),
        format!("{thinks}<|start|>assistant{calls}<|end|>{invents}"),
        format!("{thinks}assistant{calls}"),
        format!("{thinks}{calls}"),
        format!("<|channel|>analysis<|message|>T1<|start|>assistant{calls}"),
        format!("Sure, e.g.{thinks}<|start|>assistant{calls}"),
        format!("<|channel|>analysis?\n<|message|>T1<|end|><|start|>assistant{calls}"),
    ] {
        assert_eq!(read_api_reply(&json!(text)).unwrap().turn, turn, "{text}");
        if text.starts_with("<|") {
            let unparsed = json!({"role": "assistant", "content": text});
            assert_eq!(read_api_reply(&unparsed).unwrap().turn, turn, "{text}");
        }
    }
    for text in
        ["<|channel|>thoughts<|message|>T1", "T1", "<|channel|>final<|message|>A<|message|>B"]
    {
        assert!(read_api_reply(&json!(text)).is_err(), "{text}");
    }
}
