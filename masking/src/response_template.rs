//! Each family's `response_template`, which tells transformers' `parse_response` how to parse a
//! turn. These templates are only exported with a tokenizer. Our own parsers are in `families`.

use serde_json::{Value, json};

use crate::ChatFamily;

const CHATML_HEADER: &str = "<|im_start|>assistant\n";

pub(crate) fn response_template(family: ChatFamily) -> Value {
    json!({
        "defaults": {"role": "assistant"},
        "start_anchor": start_anchor(family),
        "fields": fields(family),
    })
}

/// The text after which a turn starts, or a list of such texts.
fn start_anchor(family: ChatFamily) -> Value {
    match family {
        ChatFamily::Qwen3 | ChatFamily::Qwen2_5 | ChatFamily::Qwen3_5 => json!(CHATML_HEADER),
        ChatFamily::Llama3 => json!("<|start_header_id|>assistant<|end_header_id|>\n\n"),
        ChatFamily::Harmony => json!("<|start|>assistant"),
        ChatFamily::Gemma4 => json!(["<|turn>model\n", "<tool_response|>"]),
    }
}

/// How to find the thinking, the tool calls and the content in a turn.
fn fields(family: ChatFamily) -> Value {
    match family {
        ChatFamily::Qwen3 | ChatFamily::Qwen2_5 => chatml_fields(json_calls()),
        ChatFamily::Qwen3_5 => chatml_fields(xml_calls()),
        ChatFamily::Llama3 => llama3_fields(),
        ChatFamily::Harmony => harmony_fields(),
        ChatFamily::Gemma4 => gemma4_fields(),
    }
}

fn chatml_fields(calls: Value) -> Value {
    json!({
        "reasoning_content": think_block(),
        "tool_calls": calls,
        "content": content_until("<|im_end|>"),
    })
}

fn think_block() -> Value {
    json!({"open": "<think>", "close": "</think>"})
}

/// The field for all text outside the other fields, up to `stop`, which is a tag or a list of tags.
fn content_until(stop: impl Into<Value>) -> Value {
    json!({"close": stop.into(), "repeats": true, "join": ""})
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

/// The field for tool calls. The regex `opening` captures the tool's name in the group `name`, and
/// `parser` names the transformers parser that reads the arguments.
fn named_calls(opening: &str, closing: &str, parser: &str) -> Value {
    json!({
        "open_pattern": opening,
        "close_pattern": closing,
        "repeats": true,
        "content": parser,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    })
}

/// An argument stays text, with its whitespace, until the tool's schema gives it a type.
fn xml_calls() -> Value {
    let opening = r"<tool_call>\n<function=(?P<name>[^>]+)>";
    let mut calls = named_calls(opening, r"</function>\n</tool_call>", "xml-inline");
    calls["content_args"] =
        json!({"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n(?P<value>.*?)\n</parameter>"});
    calls
}

fn llama3_fields() -> Value {
    let opening = r#"(?:; )?\{"name": "(?P<name>[^"]+)", "parameters": "#;
    let closing = r#"\}(?=; \{"name": |<\|eot_id\|>|<\|eom_id\|>)"#;
    let calls = named_calls(opening, closing, "json");
    let content = content_until(["<|eot_id|>", "<|eom_id|>"]);
    json!({"reasoning_content": think_block(), "tool_calls": calls, "content": content})
}

fn harmony_fields() -> Value {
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

fn gemma4_fields() -> Value {
    let opening = r"<\|tool_call>call:(?P<name>[^{]+)(?=\{)";
    let mut calls = named_calls(opening, r"<tool_call\|>", "json");
    calls["content_args"] = json!({"unquoted_keys": true, "string_delims": [["<|\"|>", "<|\"|>"]]});
    json!({
        "reasoning_content": {"open": "<|channel>thought\n", "close": "<channel|>"},
        "tool_calls": calls,
        "content": content_until(["<turn|>", "<|tool_response>"]),
    })
}
