//! Calls in tags. Qwen3-Coder and Qwen3.5 write `<function=NAME><parameter=KEY>VALUE</parameter>`,
//! and GLM writes `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`.

use serde_json::{Map, Value};

use super::python_literal::parse_leniently;
use super::tools::parameter_type;
use crate::conversation::ToolCall;

pub(super) fn is_xml_call(text: &str) -> bool {
    let is_name = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | '.');
    text.starts_with("<function")
        || text.trim_start_matches(is_name).trim_start().starts_with("<arg_key>")
}

/// `None` if a tag is missing or other text stands between them.
pub(super) fn read_xml_call(text: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, mut rest, is_qwen) = match text.strip_prefix("<function=") {
        Some(call) => {
            let (name, rest) = call.strip_suffix("</function>")?.split_once('>')?;
            (name, rest, true)
        }
        None => {
            let (name, rest) = text.split_at(text.find("<arg_key>")?);
            (name.trim(), rest, false)
        }
    };
    let mut arguments = Map::new();
    while !rest.trim_start().is_empty() {
        let (key, mut text);
        if is_qwen {
            (key, rest) = between(rest, "<parameter=", ">")?;
            (text, rest) = rest.split_once("</parameter>")?;
            // One newline on each side is the format's.
            text = text.strip_prefix('\n').unwrap_or(text);
            text = text.strip_suffix('\n').unwrap_or(text);
        } else {
            (key, rest) = between(rest, "<arg_key>", "</arg_key>")?;
            (text, rest) = between(rest, "<arg_value>", "</arg_value>")?;
        }
        // Strings have no quotes, so only the schema tells `5` from `"5"`.
        let is_data = parameter_type(tools, name, key).is_some_and(|kind| kind != "string");
        let data = is_data.then(|| parse_leniently(text).ok()).flatten();
        arguments.insert(key.to_owned(), data.map_or(text.into(), |(value, _)| value));
    }
    Some(ToolCall { name: name.to_owned(), arguments })
}

fn between<'a>(text: &'a str, open: &str, close: &str) -> Option<(&'a str, &'a str)> {
    text.trim_start().strip_prefix(open)?.split_once(close)
}
