//! Tool calls, however their name and arguments were written down.

use serde_json::{Map, Value};

use super::assembler::Assembler;
use super::fields::{field, text_field};
use super::python_literal::{parse_leniently, unpacked};
use super::tools::parameter_type;
use super::xml_calls::{is_xml_call, read_xml_call};
use crate::traces::conversation::ToolCall;
use crate::traces::trace::{Note, Rejection};

/// Adds a call, or a list of calls, given as data or as text.
pub(super) fn add_calls(out: &mut Assembler, calls: &Value) -> Result<(), Rejection> {
    let Value::String(text) = calls else { return add_parsed(out, calls) };
    let calls = parse(out, text)?;
    add_parsed(out, &calls)
}

fn add_parsed(out: &mut Assembler, calls: &Value) -> Result<(), Rejection> {
    for call in calls.as_array().map_or(std::slice::from_ref(calls), Vec::as_slice) {
        let call = unpacked(call);
        let read = read_call(out, &call)?;
        out.call(text_field(&call, &["call_id", "id"]), read)?;
    }
    Ok(())
}

/// Reads the text between a pair of `<tool_call>` tags.
pub(super) fn read_call_text(out: &mut Assembler, text: &str) -> Result<ToolCall, Rejection> {
    // Some datasets were escaped twice, which left the two characters `\n` around the call.
    let text = text.trim().trim_start_matches("\\n").trim_end_matches("\\n");
    let call = match is_xml_call(text) {
        true => read_xml_call(text, &out.tools)
            .ok_or(Rejection::broken("a tool call's tags do not match")),
        false => parse(out, text).and_then(|call| read_call(out, &call)),
    };
    match call {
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
    // Inspect has the name itself under `function`.
    if let Some(name) = text_field(function, &["name", "function"]).filter(|name| !name.is_empty())
    {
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
    let name = without_header(out, name);
    let arguments = match given {
        Value::Null => Map::new(),
        Value::Object(arguments) => with_integers(out, name, arguments.clone()),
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

/// Servers that parse Harmony leave the rest of its header on a tool's name, with or without the
/// special tokens.
fn without_header<'a>(out: &mut Assembler, given: &'a str) -> &'a str {
    let is_known = |name: &&str| {
        *name == "python" || out.tools.iter().any(|tool| tool["function"]["name"] == *name)
    };
    if out.verbatim || is_known(&given) {
        return given;
    }
    let name = given.split("<|").next().filter(|name| !name.is_empty()).unwrap_or(given).trim();
    let bare = name.trim_start_matches("to=").trim_start_matches("functions.");
    let words = ["", "commentary", "analysis", "json", "code"];
    let mut shorter = words.iter().filter_map(|word| Some(bare.strip_suffix(word)?.trim_end()));
    let name = shorter.find(is_known).unwrap_or(name);
    if name != given {
        out.note(Note::MendedCall);
    }
    name
}

/// pandas turns the whole numbers of a column with gaps into floats.
fn with_integers(
    out: &Assembler,
    tool: &str,
    mut arguments: Map<String, Value>,
) -> Map<String, Value> {
    for (key, value) in arguments.iter_mut().filter(|(_, value)| value.is_f64()) {
        let whole = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15);
        if let Some(number) = whole
            && parameter_type(&out.tools, tool, key).is_some_and(|kind| kind == "integer")
        {
            *value = (number as i64).into();
        }
    }
    arguments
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
