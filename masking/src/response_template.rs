//! How transformers reads a turn of each family: the `response_template` of a tokenizer, which
//! `parse_response` follows. We read turns with the families' own code, and only export this.

use serde_json::{Value, json};

use crate::ChatFamily;

const CHATML_HEADER: &str = "<|im_start|>assistant\n";

pub(crate) fn response_template(family: ChatFamily) -> Value {
    let (header, fields) = match family {
        ChatFamily::Qwen3 | ChatFamily::Qwen2_5 => (json!(CHATML_HEADER), chatml(json_calls())),
        ChatFamily::Qwen3_5 => (json!(CHATML_HEADER), chatml(xml_calls())),
        ChatFamily::Llama3 => {
            (json!("<|start_header_id|>assistant<|end_header_id|>\n\n"), llama3())
        }
        ChatFamily::Harmony => (json!("<|start|>assistant"), harmony()),
        ChatFamily::Gemma4 => (json!(["<|turn>model\n", "<tool_response|>"]), gemma4()),
    };
    json!({"defaults": {"role": "assistant"}, "start_anchor": header, "fields": fields})
}

fn chatml(calls: Value) -> Value {
    json!({"reasoning_content": think_block(), "tool_calls": calls, "content": words("<|im_end|>")})
}

fn think_block() -> Value {
    json!({"open": "<think>", "close": "</think>"})
}

/// What the turn says outside its other fields.
fn words(end: impl Into<Value>) -> Value {
    json!({"close": end.into(), "repeats": true, "join": ""})
}

fn json_calls() -> Value {
    json!({
        "open": "<tool_call>",
        "close": "</tool_call>",
        "repeats": true,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    })
}

/// Calls whose opening holds the group `name`, and whose body holds the arguments.
fn named_calls(opening: &str, closing: &str, parser: &str) -> Value {
    json!({
        "open_pattern": opening,
        "close_pattern": closing,
        "repeats": true,
        "content": parser,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    })
}

/// The values stay text, with their own white space, until the tool's schema gives them a type.
fn xml_calls() -> Value {
    let opening = r"<tool_call>\n<function=(?P<name>[^>]+)>";
    let mut calls = named_calls(opening, r"</function>\n</tool_call>", "xml-inline");
    calls["content_args"] =
        json!({"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n(?P<value>.*?)\n</parameter>"});
    calls
}

fn llama3() -> Value {
    let opening = r#"(?:; )?\{"name": "(?P<name>[^"]+)", "parameters": "#;
    let calls = named_calls(opening, r#"\}(?=; \{"name": |<\|eot_id\|>|<\|eom_id\|>)"#, "json");
    let content = words(["<|eot_id|>", "<|eom_id|>"]);
    json!({"reasoning_content": think_block(), "tool_calls": calls, "content": content})
}

fn harmony() -> Value {
    let opening = r" to=functions\.(?P<name>[^<\s]+)<\|channel\|>commentary json<\|message\|>";
    json!({
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "tool_calls": named_calls(opening, r"<\|call\|>", "json"),
        "content": {
            "open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"],
            "close": ["<|return|>", "<|end|>"],
        },
    })
}

fn gemma4() -> Value {
    let mut calls =
        named_calls(r"<\|tool_call>call:(?P<name>[^{]+)(?=\{)", r"<tool_call\|>", "json");
    calls["content_args"] = json!({"unquoted_keys": true, "string_delims": [["<|\"|>", "<|\"|>"]]});
    json!({
        "reasoning_content": {"open": "<|channel>thought\n", "close": "<channel|>"},
        "tool_calls": calls,
        "content": words(["<turn|>", "<|tool_response>"]),
    })
}
