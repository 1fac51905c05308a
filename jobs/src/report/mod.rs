//! A run as one HTML file. It only reads the run folder and takes no lock, so the run may be live.

mod comparison;
mod episodes;
mod page;
mod reader;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::{Record, bad_input, read_records};
use arc_masking::ChatFormat;
use serde_json::{Map, Value, json};

use self::page::Page;
use crate::checkpoints::STAGES;
use crate::progress::Progress;
use crate::run::read_versioned;

/// What `report` is asked for.
pub struct Report<'a> {
    /// The run folder.
    pub run: &'a Path,
    /// The most episodes in the page. Of more, it takes an even sample.
    pub max_episodes: usize,
    /// Spells the tokens.
    pub format: Option<ChatFormat>,
    /// Else finds that of the model which the run names. If it fails, the page shows no tokens.
    pub format_of: &'a dyn Fn(&str) -> Result<ChatFormat>,
    /// Hears of what is left out.
    pub progress: &'a Progress,
}

impl Report<'_> {
    /// Writes the page to `out`.
    pub fn write(mut self, out: &Path) -> Result<()> {
        let manifest = self.run.join("manifest.json");
        let manifest: Value =
            if manifest.exists() { read_versioned(&manifest)? } else { Value::Null };
        let results = comparison::results(self.run)?;
        let mut omissions = Omissions::default();
        let sources = episodes::sources(self.run, &results);
        let mut curves = Map::new();
        for stage in STAGES {
            let path = self.run.join(stage).join("metrics.jsonl");
            if path.exists() {
                curves.insert(stage.to_owned(), columns(&path, &mut omissions)?);
            }
        }
        if curves.is_empty() && sources.is_empty() && results.is_empty() {
            let message = format!("{} holds no metrics and no episodes", self.run.display());
            return Err(bad_input(message, "name the folder that a config has as `run.dir`"));
        }

        let evaluated = results.iter().find_map(|(_, result)| result["model"].as_str());
        let model = manifest["model"]["name"].as_str().or(evaluated);
        let format = self.format.take().map(Ok).or_else(|| model.map(self.format_of));
        let format = format.transpose().unwrap_or_else(|error| {
            omissions.notes.push(format!("tokens are not shown: {error:#}"));
            None
        });
        let mut page = Page::begin(out)?;
        let index = self.pack_episodes(&sources, format.as_ref(), &mut page, &mut omissions)?;
        let notes = omissions.into_notes();
        notes.iter().for_each(|note| self.progress.warn(note));
        let folder = self.run.canonicalize().unwrap_or_default();
        page.finish(&json!({
            "name": folder.file_name().unwrap_or_default().to_string_lossy(),
            "model": model,
            "notes": notes,
            "curves": curves,
            "sets": comparison::by_set(&results),
            "episodes": index,
        }))
    }
}

/// What the page lacks, and says so.
#[derive(Default)]
struct Omissions {
    notes: Vec<String>,
    broken: Vec<String>,
}

impl Omissions {
    fn into_notes(mut self) -> Vec<String> {
        let count = self.broken.len();
        let account = |first| format!("{count} broken lines are left out; the first is {first}");
        self.notes.extend(self.broken.first().map(account));
        self.notes
    }
}

/// The lines of a log, but for a last one that is still being written.
fn finished_lines(path: &Path) -> Result<impl Iterator<Item = Record> + use<>> {
    let mut records = read_records(path)?.peekable();
    Ok(std::iter::from_fn(move || {
        records.next().filter(|record| records.peek().is_some() || record.parse().is_ok())
    }))
}

fn object_in(record: &Record) -> Result<Map<String, Value>, String> {
    match record.parse() {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(format!("{}: it is no JSON object", record.place)),
        Err(cause) => Err(format!("{}: {cause}", record.place)),
    }
}

/// A list for each key of the metrics, with null at the steps that lack it.
fn columns(path: &Path, omissions: &mut Omissions) -> Result<Value> {
    let (mut columns, mut steps) = (BTreeMap::<String, Vec<Value>>::new(), 0);
    for record in finished_lines(path)? {
        let Ok(line) = object_in(&record).map_err(|why| omissions.broken.push(why)) else {
            continue;
        };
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
fn entries(folder: &Path) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let visible = all.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<PathBuf> = visible.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
