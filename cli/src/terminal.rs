//! Writes data to stdout, and notes, warnings and errors to stderr.
//!
//! Text that may come from a file or a model must pass through `printable` before it is styled, so
//! that it cannot send escape sequences to the terminal.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use arc_data::files::printable;
use serde::Serialize;
use serde_json::json;

use crate::events;

/// The program that reads stdout has closed the pipe, as `head` does. The command then ends with
/// status 0.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
pub(crate) struct StdoutClosed;

/// Prints to stdout. The styles are dropped if stdout is not a terminal.
pub(crate) fn print(styled: &str) -> Result<()> {
    write_and_flush(anstream::stdout().lock(), styled)
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(value)? + "\n";
    write_and_flush(io::stdout().lock(), &line)
}

fn write_and_flush(mut stdout: impl Write, text: &str) -> Result<()> {
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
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
    let cause = cause.trim_end();
    if events::are_enabled() {
        let hint = hint.map(printable);
        events::send(&json!({"event": "error", "cause": printable(cause), "hint": hint}));
        return;
    }

    log("error: ", AnsiColor::Red.on_default().bold(), cause);
    if let Some(hint) = hint {
        log("hint: ", AnsiColor::Cyan.on_default().bold(), hint);
    }
}

fn log(label: &str, label_style: Style, text: &str) {
    // Later lines are indented, so that a name with a newline cannot pass for a message of ours.
    let text = printable(text).replace('\n', "\n  ");
    let line = format!("{label_style}{label}{label_style:#}{text}\n");
    // A log that cannot be written is no reason to stop a job.
    let _ = anstream::stderr().write_all(line.as_bytes());
}
