use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;
use serde_json::value::RawValue;
use walkdir::{DirEntry, WalkDir};

use crate::files::error::{bad_input, unreadable};
use crate::files::json::{invalid_json, parse_json};
use crate::files::parquet_rows::ParquetRows;
use crate::files::splitter::{Bytes, Splitter};
use crate::files::text::{MAX_RECORD_BYTES, decode};

/// Where a record stands: shown as `file:line`, or as `file:row` for Parquet.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub path: Arc<Path>,
    /// The line on which the record starts, or its row, from 1.
    pub line: u64,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.path.display(), self.line)
    }
}

/// One record of a file, not yet parsed.
pub struct Record {
    pub place: Place,
    bytes: Bytes,
}

impl Record {
    /// A file that is not JSON, as one record whose value is its text.
    pub fn from_text(path: &Path, text: &str) -> Self {
        let bytes = Ok(Value::from(text).to_string().into_bytes());
        Self { place: Place { path: path.into(), line: 1 }, bytes }
    }

    /// The record's value as [`parse_json`] reads it, or the reason why it is broken.
    pub fn parse(&self) -> Result<Value, String> {
        parse_json(self.bytes.as_ref().map_err(String::clone)?)
    }

    /// The same for a record that we wrote, in which `NaN` means damage.
    pub fn parse_strict(&self) -> Result<Value, String> {
        serde_json::from_slice(self.bytes.as_ref().map_err(String::clone)?).map_err(invalid_json)
    }

    /// An object's members as records of their own, so that a large one can be parsed in parts.
    pub fn members(&self) -> Option<BTreeMap<String, Record>> {
        let members: BTreeMap<String, &RawValue> =
            serde_json::from_slice(self.bytes.as_ref().ok()?).ok()?;
        let part =
            |text: &RawValue| Self { place: self.place.clone(), bytes: Ok(text.get().into()) };
        Some(members.into_iter().map(|(key, text)| (key, part(text))).collect())
    }

    pub fn size(&self) -> usize {
        self.bytes.as_ref().map_or(0, Vec::len)
    }
}

enum Source {
    Json(Splitter),
    Parquet(ParquetRows),
}

/// Streams the records of a file: the lines of JSON Lines, the elements of a JSON list, a lone
/// JSON value, or the rows of Parquet. The content decides which, and text may be gzipped.
///
/// A file that fails part of the way through ends with a broken record that says so.
pub fn read_records(path: &Path) -> Result<impl Iterator<Item = Record> + Send + use<>> {
    Ok(stream(path, open(path, false)?))
}

/// The same, where Parquet's null fields stay, as they do in pyarrow. Also says if it is Parquet.
pub fn read_table(path: &Path) -> Result<(impl Iterator<Item = Record> + Send + use<>, bool)> {
    let source = open(path, true)?;
    let is_parquet = matches!(source, Source::Parquet(_));
    Ok((stream(path, source), is_parquet))
}

fn stream(path: &Path, source: Source) -> impl Iterator<Item = Record> + Send + use<> {
    let mut source = Some(source);
    let path: Arc<Path> = path.into();
    let mut line = 0;
    std::iter::from_fn(move || {
        let next = match source.as_mut()? {
            Source::Json(splitter) => splitter.next().map_err(anyhow::Error::from),
            Source::Parquet(rows) => rows.next().map(|row| Some((line + 1, within_limit(row?)))),
        };
        let bytes;
        (line, bytes) = next.transpose()?.unwrap_or_else(|error| {
            source = None;
            (line + 1, Err(format!("the rest of the file cannot be read: {error}")))
        });
        Some(Record { place: Place { path: path.clone(), line }, bytes })
    })
}

fn within_limit(row: Vec<u8>) -> Bytes {
    if row.len() > MAX_RECORD_BYTES {
        return Err(format!("the record is larger than {} MiB", MAX_RECORD_BYTES >> 20));
    }
    Ok(row)
}

fn open(path: &Path, keeps_nulls: bool) -> Result<Source> {
    for (extensions, kind) in [(&["csv", "tsv"][..], "CSV"), (&["arrow"], "Arrow")] {
        if has_extension(path, extensions) {
            return Err(not_read(path, kind));
        }
    }
    let failed = |error| unreadable(path, &error);
    let mut bytes = BufReader::new(File::open(path).map_err(failed)?);
    if bytes.fill_buf().map_err(failed)?.starts_with(b"PAR1") {
        return ParquetRows::open(bytes.into_inner(), keeps_nulls).map(Source::Parquet).map_err(
            |error| {
                let message = format!("cannot read {}: {error}", path.display());
                bad_input(message, "check that the file was written or downloaded to its end")
            },
        );
    }
    let named_as_lines = has_extension(path, &["jsonl", "ndjson"]);
    let splitter = decode(bytes).and_then(|text| Splitter::new(text, named_as_lines));
    splitter.map(Source::Json).map_err(failed)
}

fn not_read(path: &Path, kind: &str) -> anyhow::Error {
    let message = format!("{} is in the {kind} format, which is not read", path.display());
    bad_input(message, "save it as JSON Lines or Parquet, as `datasets` does with `to_parquet`")
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.').is_some_and(|(_, extension)| extensions.contains(&extension))
}

/// `path` itself if it is a file. Otherwise the JSON, JSON Lines and Parquet files below it, and
/// those with one of `more_extensions`, sorted. Hidden files and `__MACOSX` are left out.
pub fn data_files(path: &Path, more_extensions: &[&str]) -> Result<Vec<PathBuf>> {
    if !fs::metadata(path).map_err(|error| unreadable(path, &error))?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let extensions = [&["json", "jsonl", "ndjson", "parquet"], more_extensions].concat();
    let (mut files, mut folders) = (Vec::new(), HashSet::new());
    // Links may lead to one folder twice.
    let is_wanted = |entry: &DirEntry| {
        (entry.depth() == 0 || !is_hidden(entry.path()))
            && (entry.file_type().is_file() || folders.insert(entry.path().canonicalize().ok()))
    };
    for entry in WalkDir::new(path).follow_links(true).into_iter().filter_entry(is_wanted) {
        let found = match entry {
            Ok(entry) => entry.into_path(),
            Err(error) => match (error.path().unwrap_or(path), error.io_error()) {
                (folder, Some(cause)) if folder.is_dir() => return Err(unreadable(folder, cause)),
                // A loop, or a broken link, which is reported when it is opened.
                (link, _) => link.to_owned(),
            },
        };
        // What `datasets` saves has its rows in Arrow files, and only its metadata in JSON.
        if found.ends_with("state.json") && found.with_file_name("dataset_info.json").exists() {
            return Err(not_read(found.parent().unwrap_or(path), "Arrow"));
        }
        // Opening a pipe or a device could wait for ever.
        if (found.is_file() || !found.exists())
            && !is_hidden(&found)
            && has_extension(&found, &extensions)
        {
            files.push(found);
        }
    }
    if files.is_empty() {
        let hint = format!("it is searched for files that end in .{}", extensions.join(", ."));
        return Err(bad_input(format!("the folder {} holds no data", path.display()), hint));
    }
    files.sort();
    Ok(files)
}

fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX"
}
