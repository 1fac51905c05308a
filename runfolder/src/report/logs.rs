//! Reads the logs of a run that may be live.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Record, read_records};
use serde_json::{Map, Value, json};

#[derive(Default)]
pub(super) struct Omissions {
    pub(super) notes: Vec<String>,
    pub(super) broken: Vec<String>,
}

impl Omissions {
    pub(super) fn into_notes(mut self) -> Vec<String> {
        let count = self.broken.len();
        let account = |first| format!("{count} broken lines are left out; the first is {first}");
        self.notes.extend(self.broken.first().map(account));
        self.notes
    }
}

/// The lines of a log, but for a last one that is still being written.
pub(super) fn finished_lines(path: &Path) -> Result<impl Iterator<Item = Record> + use<>> {
    let mut records = read_records(path)?.peekable();
    Ok(std::iter::from_fn(move || {
        records.next().filter(|record| records.peek().is_some() || record.parse().is_ok())
    }))
}

pub(super) fn object_in(record: &Record) -> Result<Map<String, Value>, String> {
    match record.parse() {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(format!("{}: it is no JSON object", record.place)),
        Err(cause) => Err(format!("{}: {cause}", record.place)),
    }
}

/// The objects of a log, if it exists.
pub(super) fn objects(path: &Path, omissions: &mut Omissions) -> Result<Vec<Map<String, Value>>> {
    let records = path.exists().then(|| finished_lines(path)).transpose()?.into_iter().flatten();
    let read = |record| object_in(&record).map_err(|why| omissions.broken.push(why)).ok();
    Ok(records.filter_map(read).collect())
}

/// A list for each key of the metrics, with null at the steps that lack it.
pub(super) fn columns(path: &Path, omissions: &mut Omissions) -> Result<Value> {
    let (mut columns, mut steps) = (BTreeMap::<String, Vec<Value>>::new(), 0);
    for line in objects(path, omissions)? {
        for (key, value) in line.into_iter().filter(|(_, value)| value.is_number()) {
            let column = columns.entry(key).or_default();
            column.resize(steps, Value::Null);
            column.push(value);
        }
        steps += 1;
    }
    Ok(json!(columns))
}

/// The entries of a folder, sorted. One that does not exist has none.
pub(super) fn entries(folder: &Path) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let visible = all.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<PathBuf> = visible.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
