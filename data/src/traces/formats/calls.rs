//! Reads tool calls, however their names and arguments were written down, and repairs the mistakes
//! that are common in real data.

use serde_json::{Map, Value};

use super::assembler::Assembler;
use super::fields::{field, one_or_many, text_field};
use super::python_literal::{Syntax, parse_leniently, unpacked};
use super::tools::{declares_tool, parameter_type};
use super::xml_calls::{is_xml_call, read_xml_call};
use crate::traces::conversation::ToolCall;
use crate::traces::trace::{Note, Rejection};

/// Adds a call or a list of calls, given as data or as text.
pub(super) fn add_calls(assembler: &mut Assembler, calls: &Value) -> Result<(), Rejection> {
    let Value::String(text) = calls else { return add_parsed_calls(assembler, calls) };
    let calls = parse_call_text(assembler, text)?;
    add_parsed_calls(assembler, &calls)
}

fn add_parsed_calls(assembler: &mut Assembler, calls: &Value) -> Result<(), Rejection> {
    for source in one_or_many(calls) {
        let source = unpacked(source);
        let call = read_call(assembler, &source)?;
        assembler.add_call(text_field(&source, &["call_id", "id"]), call)?;
    }
    Ok(())
}

/// Reads the text between a pair of `<tool_call>` tags.
pub(super) fn read_tagged_call(
    assembler: &mut Assembler,
    text: &str,
) -> Result<ToolCall, Rejection> {
    // Some datasets were escaped twice, which left the two characters `\n` around the call.
    let text = text.trim().trim_start_matches("\\n").trim_end_matches("\\n");
    let call = if is_xml_call(text) {
        read_xml_call(text, &assembler.tools)
            .ok_or_else(|| Rejection::broken("a tool call's tags do not match"))
    } else {
        parse_call_text(assembler, text).and_then(|call| read_call(assembler, &call))
    };

    // A running model must be told of its malformed call, so the call is kept, without arguments.
    if call.is_err() && assembler.is_live {
        assembler.note(Note::MendedCall);
        return Ok(ToolCall { name: "python".to_owned(), arguments: Map::new() });
    }
    call
}

fn read_call(assembler: &mut Assembler, call: &Value) -> Result<ToolCall, Rejection> {
    let function = call.get("function").filter(|inner| inner.is_object()).unwrap_or(call);
    let arguments = field(function, &["arguments", "input", "parameters", "args"]);
    // Inspect has the name itself under `function`.
    let name = text_field(function, &["name", "function"]).unwrap_or_default();
    if !name.is_empty() {
        return build_call(assembler, name, arguments.unwrap_or(&Value::Null));
    }

    // A misplaced brace leaves the name as the last of the arguments.
    let mut arguments = arguments.and_then(Value::as_object).cloned().unwrap_or_default();
    match arguments.shift_remove("name") {
        Some(Value::String(name)) if declares_tool(&assembler.tools, &name) => {
            assembler.note(Note::MendedCall);
            Ok(ToolCall { name, arguments })
        }
        _ => Err(Rejection::broken("a tool call has no name")),
    }
}

/// Makes a call from a tool's name and its arguments, which may be an object, text or null.
pub(super) fn build_call(
    assembler: &mut Assembler,
    name: &str,
    raw_arguments: &Value,
) -> Result<ToolCall, Rejection> {
    let name = strip_harmony_header(assembler, name);
    let arguments = match raw_arguments {
        Value::Null => Map::new(),
        Value::Object(arguments) => restore_integers(&assembler.tools, name, arguments.clone()),
        Value::String(text) if text.trim().is_empty() => Map::new(),
        Value::String(text) => match parse_call_text(assembler, text) {
            Ok(Value::Object(arguments)) => arguments,
            // The arguments were encoded as JSON twice.
            Ok(Value::String(inner)) if inner.trim_start().starts_with('{') => {
                assembler.note(Note::MendedCall);
                return build_call(assembler, name, &inner.into());
            }
            // GPT-OSS's built-in tool takes plain code. Text that starts like a JSON object is not
            // code, but a call that was cut off.
            _ if name == "python" && !text.trim_start().starts_with("{\"") => {
                Map::from_iter([("code".to_owned(), raw_arguments.clone())])
            }
            _ if assembler.is_live => {
                assembler.note(Note::MendedCall);
                Map::new()
            }
            Ok(_) => return Err(not_an_object(name)),
            Err(rejection) => return Err(rejection),
        },
        _ => return Err(not_an_object(name)),
    };
    Ok(ToolCall { name: name.to_owned(), arguments })
}

/// Servers that parse Harmony can leave the rest of the message's header on a tool's name, with or
/// without the special tokens: `python<|channel|>analysis`, or `to=functions.pythonjson`.
fn strip_harmony_header<'a>(assembler: &mut Assembler, raw_name: &'a str) -> &'a str {
    let is_known = |name: &str| name == "python" || declares_tool(&assembler.tools, name);
    if assembler.is_own_format || is_known(raw_name) {
        return raw_name;
    }

    let before_tokens = raw_name.split("<|").next().filter(|name| !name.is_empty());
    let before_tokens = before_tokens.unwrap_or(raw_name).trim();

    // Plain words are removed only if the name of a known tool remains.
    let unprefixed = before_tokens.trim_start_matches("to=").trim_start_matches("functions.");
    let known_name = ["", "commentary", "analysis", "json", "code"]
        .iter()
        .filter_map(|suffix| unprefixed.strip_suffix(suffix))
        .map(str::trim_end)
        .find(|name| is_known(name));

    let name = known_name.unwrap_or(before_tokens);
    if name != raw_name {
        assembler.note(Note::MendedCall);
    }
    name
}

/// pandas turns the whole numbers of a column with gaps into floats. This turns them back, where
/// the tool's schema asks for an integer.
fn restore_integers(
    tools: &[Value],
    tool_name: &str,
    mut arguments: Map<String, Value>,
) -> Map<String, Value> {
    for (key, value) in &mut arguments {
        if value.is_f64()
            && let Some(number) = value.as_f64()
            && number.fract() == 0.0
            && number.abs() < 1e15
            && parameter_type(tools, tool_name, key).is_some_and(|kind| kind == "integer")
        {
            *value = (number as i64).into();
        }
    }
    arguments
}

fn not_an_object(name: &str) -> Rejection {
    Rejection::broken(format!("the arguments of a call to `{name}` are not an object"))
}

/// Parses a call or its arguments. A Python literal is accepted, and noted as a repair.
fn parse_call_text(assembler: &mut Assembler, text: &str) -> Result<Value, Rejection> {
    let (value, syntax) = parse_leniently(text.trim())
        .map_err(|cause| Rejection::broken(format!("a tool call cannot be read: {cause}")))?;
    if syntax == Syntax::Python {
        assembler.note(Note::MendedCall);
    }
    Ok(value)
}
