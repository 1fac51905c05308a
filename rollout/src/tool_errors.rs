//! The kinds of error that a tool's result can report.

use arc_data::traces::ToolResult;

pub(crate) const UNREADABLE_CALL: &str = "the call cannot be read";
pub(crate) const UNKNOWN_TOOL: &str = "there is no tool";
pub(crate) const NO_CODE: &str = "`python` needs the argument `code`, a string";
pub(crate) const NO_CALLS_LEFT: &str = "no calls are left";

/// The names that [`tool_error_kind`] gives.
pub const TOOL_ERROR_KINDS: [&str; 6] =
    ["malformed", "no_calls_left", "timeout", "syntax", "crash", "exception"];

/// `None` for a result that is no error. The kind is read from the text, as a stored episode has
/// nothing else.
pub fn tool_error_kind(ToolResult { content, is_error }: &ToolResult) -> Option<&'static str> {
    let cause = content.strip_prefix("Error: ").unwrap_or_default();
    let begins = |starts: &[&str]| starts.iter().any(|start| cause.starts_with(start));
    let has_line = |starts: &[&str]| {
        content.lines().any(|line| starts.iter().any(|start| line.starts_with(start)))
    };
    let signs = [
        begins(&[UNREADABLE_CALL, UNKNOWN_TOOL, NO_CODE]),
        begins(&[NO_CALLS_LEFT]),
        content.contains(": the code ran for more than "),
        has_line(&["SyntaxError", "IndentationError", "TabError"]),
        has_line(&["MemoryError", "The interpreter ", "The code wrote ", "The code broke "]),
        true,
    ];
    TOOL_ERROR_KINDS
        .into_iter()
        .zip(signs)
        .find_map(|(kind, sign)| (*is_error && sign).then_some(kind))
}
