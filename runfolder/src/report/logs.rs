//! Reads the logs of a run that may still be writing them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Record, read_records};
use serde_json::{Map, Value, json};

/// What the page leaves out. Both the page and the terminal tell the user.
#[derive(Default)]
pub(super) struct Omissions {
    pub(super) notes: Vec<String>,
    /// For each line that cannot be read: where it is, and why.
    pub(super) broken_lines: Vec<String>,
}

impl Omissions {
    pub(super) fn into_notes(mut self) -> Vec<String> {
        if let Some(first) = self.broken_lines.first() {
            let count = self.broken_lines.len();
            self.notes.push(format!("{count} broken lines are left out; the first is {first}"));
        }
        self.notes
    }
}

/// The lines of a log, except for a last one that is still being written.
pub(super) fn finished_lines(path: &Path) -> Result<impl Iterator<Item = Record> + use<>> {
    let mut records = read_records(path)?.peekable();
    Ok(std::iter::from_fn(move || {
        let record = records.next()?;
        let is_half_written = records.peek().is_none() && record.parse().is_err();
        if is_half_written { None } else { Some(record) }
    }))
}

pub(super) fn parse_object(record: &Record) -> Result<Map<String, Value>, String> {
    match record.parse() {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(format!("{}: it is no JSON object", record.place)),
        Err(cause) => Err(format!("{}: {cause}", record.place)),
    }
}

/// The JSON objects of a log. A missing log has none.
pub(super) fn read_objects(
    path: &Path,
    omissions: &mut Omissions,
) -> Result<Vec<Map<String, Value>>> {
    if !path.exists() {
        return Ok(Vec::new());
    }

    let mut objects = Vec::new();
    for record in finished_lines(path)? {
        match parse_object(&record) {
            Ok(object) => objects.push(object),
            Err(fault) => omissions.broken_lines.push(fault),
        }
    }
    Ok(objects)
}

/// Turns lines of metrics into a list for each numeric key. A step that lacks the key gets null,
/// but a list ends at the last step that has it.
pub(super) fn metric_columns(path: &Path, omissions: &mut Omissions) -> Result<Value> {
    let mut columns = BTreeMap::<String, Vec<Value>>::new();
    for (row, line) in read_objects(path, omissions)?.into_iter().enumerate() {
        for (key, value) in line.into_iter().filter(|(_, value)| value.is_number()) {
            let column = columns.entry(key).or_default();
            column.resize(row, Value::Null);
            column.push(value);
        }
    }
    Ok(json!(columns))
}

/// The entries of a folder that are not hidden, sorted. A missing folder has none.
pub(super) fn visible_entries(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    let mut paths: Vec<PathBuf> = entries
        .flatten()
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}
