//! Data goes to stdout and everything else to stderr. Text that may come from a file or a model
//! passes through `printable` before it is styled.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use arc_data::files::printable;
use serde::Serialize;
use serde_json::json;

use crate::events;

/// Whoever read stdout has stopped, as `head` does. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
pub(crate) struct ReaderLeft;

/// Prints text whose styles are dropped where stdout is no terminal.
pub(crate) fn print(styled: &str) -> Result<()> {
    write(anstream::stdout().lock(), styled)
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<()> {
    write(io::stdout().lock(), &(serde_json::to_string(value)? + "\n"))
}

fn write(mut out: impl Write, text: &str) -> Result<()> {
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        written => written.context("cannot write to stdout"),
    }
}

pub(crate) fn note(text: &str) {
    log("", Style::new(), text);
}

pub(crate) fn warn(text: &str) {
    log("warning: ", AnsiColor::Yellow.on_default().bold(), text);
}

pub(crate) fn error(cause: &str, hint: Option<&str>) {
    if events::are_wanted() {
        let (cause, hint) = (printable(cause.trim_end()), hint.map(printable));
        return events::send(&json!({"event": "error", "cause": cause, "hint": hint}));
    }
    log("error: ", AnsiColor::Red.on_default().bold(), cause.trim_end());
    if let Some(hint) = hint {
        log("hint: ", AnsiColor::Cyan.on_default().bold(), hint);
    }
}

/// A log that cannot be written is no reason to stop a job. Further lines are indented, so that a
/// name with a newline cannot pass for a message of ours.
fn log(label: &str, style: Style, text: &str) {
    let line = format!("{style}{label}{style:#}{}\n", printable(text).replace('\n', "\n  "));
    let _ = anstream::stderr().write_all(line.as_bytes());
}
