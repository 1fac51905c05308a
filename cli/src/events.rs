//! Progress and errors as data, for `arc_train.Run`, which starts the command with
//! `ARC_TRAIN_EVENTS` set. An event is a line of JSON on stderr after the record separator, which
//! no other text of ours holds. Stderr reaches the caller through torchrun too.

use arc_runfolder::Event;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::PathBuf;

use arc_data::files::printable;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Value, json};

pub(crate) fn are_wanted() -> bool {
    std::env::var_os("ARC_TRAIN_EVENTS").is_some()
}

/// A job must not train on unseen when its caller is killed, as a notebook's kernel often is.
pub(crate) fn end_with_the_caller() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::TERM))?)
}

/// A caller that has gone is no reason not to save.
pub(crate) fn send(event: &Value) {
    let _ = io::stderr().write_all(format!("\x1e{event}\n").as_bytes());
}

/// Sends a job's progress, and with each step of training its metrics.
pub(crate) struct ProgressSender {
    run: PathBuf,
    /// At the end of what has been sent. A stage logs a step just before it advances.
    metrics: Option<BufReader<File>>,
}

impl ProgressSender {
    pub(crate) fn new(run: PathBuf) -> Self {
        Self { run, metrics: None }
    }

    /// Returns whether it was progress. Notes and warnings stay text.
    pub(crate) fn send(&mut self, event: &Event) -> bool {
        send(&match event {
            Event::Begin { title, done, total } => {
                self.metrics = self.end_of_metrics(title);
                json!({"event": "begin", "title": printable(title), "done": done, "total": total})
            }
            Event::Advance { done, status } => {
                let metrics = self.next_metrics();
                json!({"event": "advance", "done": done, "status": status, "metrics": metrics})
            }
            Event::End => json!({"event": "end"}),
            Event::Note(_) | Event::Warning(_) => return false,
        });
        true
    }

    fn end_of_metrics(&self, title: &str) -> Option<BufReader<File>> {
        let stage = ["sft", "rl"].into_iter().find(|stage| *stage == title)?;
        let mut file = File::open(self.run.join(stage).join("metrics.jsonl")).ok()?;
        file.seek(SeekFrom::End(0)).ok()?;
        Some(BufReader::new(file))
    }

    fn next_metrics(&mut self) -> Option<Value> {
        self.metrics.as_mut()?.lines().next()?.ok()?.parse().ok()
    }
}
