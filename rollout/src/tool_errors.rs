//! The kinds of error that a tool's result can report.

use arc_data::traces::ToolResult;

// The model reads these texts at the start of an error.
pub(crate) const UNREADABLE_CALL: &str = "the call cannot be read";
pub(crate) const UNKNOWN_TOOL: &str = "there is no tool";
pub(crate) const NO_CODE: &str = "`python` needs the argument `code`, a string";
pub(crate) const NO_CALLS_LEFT: &str = "no calls are left";

const SYNTAX_ERROR_PREFIXES: [&str; 3] = ["SyntaxError", "IndentationError", "TabError"];
/// How Python and the sandbox report that the interpreter has died or was stopped.
const CRASH_PREFIXES: [&str; 4] =
    ["MemoryError", "The interpreter ", "The code wrote ", "The code broke "];

/// Every name that [`tool_error_kind`] can return.
pub const TOOL_ERROR_KINDS: [&str; 6] =
    ["malformed", "no_calls_left", "timeout", "syntax", "crash", "exception"];

/// Classifies a tool's error, or returns `None` if the result is not an error. The kind is read from
/// the text, because a stored episode has nothing else.
pub fn tool_error_kind(result: &ToolResult) -> Option<&'static str> {
    if !result.is_error {
        return None;
    }

    let cause = result.content.strip_prefix("Error: ").unwrap_or_default();
    let has_line_starting_with =
        |prefixes: &[&str]| result.content.lines().any(|line| starts_with_any(line, prefixes));

    let kind = if starts_with_any(cause, &[UNREADABLE_CALL, UNKNOWN_TOOL, NO_CODE]) {
        "malformed"
    } else if cause.starts_with(NO_CALLS_LEFT) {
        "no_calls_left"
    } else if result.content.contains(": the code ran for more than ") {
        "timeout"
    } else if has_line_starting_with(&SYNTAX_ERROR_PREFIXES) {
        "syntax"
    } else if has_line_starting_with(&CRASH_PREFIXES) {
        "crash"
    } else {
        "exception"
    };
    Some(kind)
}

fn starts_with_any(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}
