//! Streams files into traces.
//!
//! Records are read in batches, so memory use depends on the batch and not on the file. The
//! `pipeline` parses and converts a batch on all cores. Only the steps that join records run in
//! order.

mod call_chains;
mod neighbours;
mod options;
mod pipeline;

use std::path::{Path, PathBuf};
use std::sync::mpsc::sync_channel;

use anyhow::Result;
use serde_json::Value;

use self::options::reject_unknown_fields;
use self::pipeline::{Pipeline, is_own_format};
use crate::files::{Record, data_files, read_records, read_text, starts_with_text};
use crate::traces::conversation::Conversation;
use crate::traces::formats::{is_harmony, read_record};
use crate::traces::trace::{Entry, Rejection};

pub use self::options::{Converter, ReadOptions};

/// A batch ends when it reaches this size, or [`BATCH_RECORDS`] records.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_RECORDS: usize = 512;

struct InputFile {
    path: PathBuf,
    /// Whether the user named the file itself, and not just a folder that holds it.
    was_named: bool,
}

/// Reads files and folders in any known format, and hands the entries to `consume` in batches.
/// All paths are checked before anything is read.
pub fn read_traces(
    paths: &[PathBuf],
    options: &ReadOptions,
    mut consume: impl FnMut(Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let mut files = Vec::new();
    for named_path in paths {
        for path in data_files(named_path, &["txt", "traj"])? {
            files.push(InputFile { was_named: paths.contains(&path), path });
        }
    }

    // Another thread reads the next batch while this thread consumes the current batch.
    let (sender, batches) = sync_channel(0);
    std::thread::scope(|scope| {
        let send = move |mut entries: Vec<Entry>| {
            // The end of a log releases many conversations at once, so they are split into batches.
            while !entries.is_empty() {
                let rest = entries.split_off(entries.len().min(BATCH_RECORDS));
                sender.send(entries)?;
                entries = rest;
            }
            Ok(())
        };
        let reader = scope.spawn(|| read_batches(&files, options, send));

        for batch in batches {
            consume(batch)?;
        }
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Reads one record that holds a whole conversation, in any known format.
pub fn read_trace(record: &Value) -> Result<Conversation, Rejection> {
    read_record(record, None).trace.map(|trace| trace.conversation)
}

/// Like [`read_trace`], but also rejects a record with an unknown field that might be a loss mask, as
/// [`read_traces`] does.
pub fn read_training_trace(record: &Value) -> Result<Conversation, Rejection> {
    let mut trace = read_record(record, None).trace?;
    if !is_own_format(record) {
        trace = reject_unknown_fields(trace, &[])?;
    }
    Ok(trace.conversation)
}

/// Small files share a batch, so that a folder of small files uses all cores too.
fn read_batches(
    files: &[InputFile],
    options: &ReadOptions,
    send: impl Fn(Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let mut pipeline = Pipeline::new(options);
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    for file in files {
        for record in records_of(&file.path, file.was_named)? {
            batch_bytes += record.size();
            batch.push(record);
            if batch_bytes >= BATCH_BYTES || batch.len() >= BATCH_RECORDS {
                send(pipeline.process(std::mem::take(&mut batch)))?;
                batch_bytes = 0;
            }
        }
    }
    send(pipeline.finish(batch))
}

fn records_of(file: &Path, was_named: bool) -> Result<Box<dyn Iterator<Item = Record>>> {
    // A file of raw Harmony text is a single record.
    if starts_with_text(file, is_harmony) {
        let record = Record::from_text(file, &read_text(file)?);
        return Ok(Box::new(std::iter::once(record)));
    }

    // Any other text file that was found in a folder is taken for a README or a licence.
    let is_text = file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("txt"));
    if is_text && !was_named {
        return Ok(Box::new(std::iter::empty()));
    }
    Ok(Box::new(read_records(file)?))
}
