//! Progress and errors as data, for `arc_train.Run`, which starts the command with
//! `ARC_TRAIN_EVENTS` set.
//!
//! An event is one line on stderr: the ASCII record separator, and then a JSON object. No other
//! output of ours contains that character. Events use stderr because it reaches the caller even
//! through torchrun.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::PathBuf;

use arc_data::files::printable;
use arc_runfolder::Event;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Value, json};

const RECORD_SEPARATOR: char = '\x1e';

pub(crate) fn are_enabled() -> bool {
    std::env::var_os("ARC_TRAIN_EVENTS").is_some()
}

/// Has this process get SIGTERM when its parent dies. Otherwise a job would keep training unseen
/// after its caller is killed, as a notebook's kernel often is.
pub(crate) fn end_with_the_caller() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::TERM))?)
}

/// A failed write is ignored, so that a job whose caller has gone can still save its checkpoint.
pub(crate) fn send(event: &Value) {
    let line = format!("{RECORD_SEPARATOR}{event}\n");
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Sends a job's progress as events. The event of a training step includes the step's metrics.
pub(crate) struct ProgressSender {
    run_dir: PathBuf,
    /// The current stage's `metrics.jsonl`, positioned after the last line that was sent. A stage
    /// logs a step just before it reports its progress, so the next line belongs to that step.
    metrics: Option<BufReader<File>>,
}

impl ProgressSender {
    pub(crate) fn new(run_dir: PathBuf) -> Self {
        Self { run_dir, metrics: None }
    }

    /// Returns whether the event was sent. Notes and warnings are not, because they stay plain text.
    pub(crate) fn send(&mut self, event: &Event) -> bool {
        let message = match event {
            Event::Begin { title, done, total } => {
                self.metrics = self.open_metrics_at_end(title);
                json!({"event": "begin", "title": printable(title), "done": done, "total": total})
            }
            Event::Advance { done, status } => {
                let metrics = self.next_metrics();
                json!({"event": "advance", "done": done, "status": status, "metrics": metrics})
            }
            Event::End => json!({"event": "end"}),
            Event::Note(_) | Event::Warning(_) => return false,
        };
        send(&message);
        true
    }

    /// Returns `None` unless the progress bar's `title` names a training stage.
    fn open_metrics_at_end(&self, title: &str) -> Option<BufReader<File>> {
        if !matches!(title, "sft" | "rl") {
            return None;
        }
        let mut file = File::open(self.run_dir.join(title).join("metrics.jsonl")).ok()?;
        file.seek(SeekFrom::End(0)).ok()?;
        Some(BufReader::new(file))
    }

    fn next_metrics(&mut self) -> Option<Value> {
        let reader = self.metrics.as_mut()?;
        let line = reader.lines().next()?.ok()?;
        line.parse().ok()
    }
}
