//! Tool calls, however their name and arguments were written down.

use serde_json::{Map, Value};

use super::assembler::Assembler;
use super::fields::{field, text_field};
use super::python_literal::parse_leniently;
use crate::conversation::ToolCall;
use crate::trace::{Note, Rejection};

/// Adds a call, or a list of calls, given as data or as text.
pub(super) fn add_calls(out: &mut Assembler, calls: &Value) -> Result<(), Rejection> {
    let Value::String(text) = calls else { return add_parsed(out, calls) };
    let calls = parse(out, text)?;
    add_parsed(out, &calls)
}

fn add_parsed(out: &mut Assembler, calls: &Value) -> Result<(), Rejection> {
    for call in calls.as_array().map_or(std::slice::from_ref(calls), Vec::as_slice) {
        let read = read_call(out, call)?;
        out.call(text_field(call, &["call_id", "id"]), read)?;
    }
    Ok(())
}

/// Reads the text between a pair of `<tool_call>` tags.
pub(super) fn read_call_text(out: &mut Assembler, text: &str) -> Result<ToolCall, Rejection> {
    // Some datasets were escaped twice, which left the two characters `\n` around the call.
    let call = parse(out, text.trim().trim_start_matches("\\n").trim_end_matches("\\n"));
    match call.and_then(|call| read_call(out, &call)) {
        // A live model is told of its malformed call, so it is kept, without arguments.
        Err(_) if out.is_live => {
            out.note(Note::MendedCall);
            Ok(ToolCall { name: "python".to_owned(), arguments: Map::new() })
        }
        read => read,
    }
}

fn read_call(out: &mut Assembler, call: &Value) -> Result<ToolCall, Rejection> {
    let function = call.get("function").filter(|inner| inner.is_object()).unwrap_or(call);
    let given = field(function, &["arguments", "input", "parameters", "args"]);
    if let Some(name) = text_field(function, &["name"]).filter(|name| !name.is_empty()) {
        return with_arguments(out, name, given.unwrap_or(&Value::Null));
    }
    // A misplaced brace leaves the name as the last of the arguments.
    let mut arguments = given.and_then(Value::as_object).cloned().unwrap_or_default();
    match arguments.shift_remove("name") {
        Some(Value::String(name))
            if out.tools.iter().any(|tool| tool["function"]["name"] == name) =>
        {
            out.note(Note::MendedCall);
            Ok(ToolCall { name, arguments })
        }
        _ => Err(Rejection::broken("a tool call has no name")),
    }
}

pub(super) fn with_arguments(
    out: &mut Assembler,
    name: &str,
    given: &Value,
) -> Result<ToolCall, Rejection> {
    let arguments = match given {
        Value::Null => Map::new(),
        Value::Object(arguments) => arguments.clone(),
        Value::String(text) if text.trim().is_empty() => Map::new(),
        Value::String(text) => match parse(out, text) {
            Ok(Value::Object(arguments)) => arguments,
            Ok(Value::String(again)) if again.trim_start().starts_with('{') => {
                out.note(Note::MendedCall);
                return with_arguments(out, name, &again.into());
            }
            // GPT-OSS's built-in tool takes plain code. Text that starts an object is a cut call.
            _ if name == "python" && !text.trim_start().starts_with("{\"") => {
                Map::from_iter([("code".to_owned(), given.clone())])
            }
            _ if out.is_live => {
                out.note(Note::MendedCall);
                Map::new()
            }
            Ok(_) => return Err(not_an_object(name)),
            Err(rejection) => return Err(rejection),
        },
        _ => return Err(not_an_object(name)),
    };
    Ok(ToolCall { name: name.to_owned(), arguments })
}

fn not_an_object(name: &str) -> Rejection {
    Rejection::broken(format!("the arguments of a call to `{name}` are not an object"))
}

fn parse(out: &mut Assembler, text: &str) -> Result<Value, Rejection> {
    let (value, was_python) = parse_leniently(text.trim())
        .map_err(|cause| Rejection::broken(format!("a tool call cannot be read: {cause}")))?;
    if was_python {
        out.note(Note::MendedCall);
    }
    Ok(value)
}
