//! Streams the records of a JSON, JSON Lines or Parquet file. A broken record is returned with the
//! reason why it is broken, so that the caller can choose between skipping it and stopping.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::files::discovery::has_extension;
use crate::files::error::{bad_input, unreadable, unsupported_format};
use crate::files::json::{invalid_json, parse_json};
use crate::files::parquet_rows::{NullFields, ParquetRows};
use crate::files::splitter::{RawRecord, Splitter};
use crate::files::text::decode;

/// The first bytes of every Parquet file.
const PARQUET_MAGIC: &[u8] = b"PAR1";

/// The location of a record. It is displayed as `file:line`, or as `file:row` for Parquet.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub path: Arc<Path>,
    /// The line on which the record starts, or the record's row. Both count from 1.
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
    /// The record's JSON text, or the reason why the record could not be read.
    bytes: Result<Vec<u8>, String>,
}

impl Record {
    /// Wraps a file that is not JSON as one record, whose value is the file's text as a string.
    pub fn from_text(path: &Path, text: &str) -> Self {
        let place = Place { path: path.into(), line: 1 };
        let json = Value::from(text).to_string();
        Self { place, bytes: Ok(json.into_bytes()) }
    }

    /// Parses a user's record with [`parse_json`]. The error says why the record is broken.
    pub fn parse(&self) -> Result<Value, String> {
        parse_json(self.json_text()?)
    }

    /// Parses a record that arc-train wrote. In such a record `NaN` means damage, and is an error.
    pub fn parse_strict(&self) -> Result<Value, String> {
        serde_json::from_slice(self.json_text()?).map_err(invalid_json)
    }

    /// Splits an object into one record for each member, so that a large object can be parsed in
    /// parts. Returns `None` if the record is not a valid JSON object.
    pub fn members(&self) -> Option<BTreeMap<String, Record>> {
        let text = self.json_text().ok()?;
        let members: BTreeMap<String, &RawValue> = serde_json::from_slice(text).ok()?;

        let mut records = BTreeMap::new();
        for (key, value) in members {
            records.insert(key, Self { place: self.place.clone(), bytes: Ok(value.get().into()) });
        }
        Some(records)
    }

    /// The length of the record's JSON text in bytes, or 0 if the record could not be read.
    pub fn size(&self) -> usize {
        self.bytes.as_ref().map_or(0, Vec::len)
    }

    fn json_text(&self) -> Result<&[u8], String> {
        self.bytes.as_deref().map_err(String::clone)
    }
}

/// Streams the records of a file: the lines of JSON Lines, the elements of a JSON list, a single
/// JSON value, or the rows of Parquet. The file's content decides the format, and text may be
/// gzipped. Null fields of Parquet rows are left out.
///
/// If reading fails partway through the file, the last record is broken and gives the cause.
pub fn read_records(path: &Path) -> Result<impl Iterator<Item = Record> + Send + use<>> {
    let source = Source::open(path, NullFields::Omit)?;
    Ok(Records::new(path, source))
}

/// Like [`read_records`], but Parquet rows keep their null fields, as they do in pyarrow. The
/// second result is true if the file is Parquet.
pub fn read_table(path: &Path) -> Result<(impl Iterator<Item = Record> + Send + use<>, bool)> {
    let source = Source::open(path, NullFields::Keep)?;
    let is_parquet = matches!(source, Source::Parquet(_));
    Ok((Records::new(path, source), is_parquet))
}

/// An open file, with the reader for its format.
enum Source {
    Json(Splitter),
    Parquet(ParquetRows),
}

impl Source {
    fn open(path: &Path, null_fields: NullFields) -> Result<Self> {
        if has_extension(path, &["csv", "tsv"]) {
            return Err(unsupported_format(path, "CSV"));
        }
        if has_extension(path, &["arrow"]) {
            return Err(unsupported_format(path, "Arrow"));
        }

        let cannot_read = |error| unreadable(path, &error);
        let mut file = BufReader::new(File::open(path).map_err(cannot_read)?);
        let is_parquet = file.fill_buf().map_err(cannot_read)?.starts_with(PARQUET_MAGIC);

        if is_parquet {
            let rows = ParquetRows::open(file.into_inner(), null_fields).map_err(|error| {
                let message = format!("cannot read {}: {error}", path.display());
                bad_input(message, "check that the file was written or downloaded to its end")
            })?;
            return Ok(Self::Parquet(rows));
        }

        let named_as_lines = has_extension(path, &["jsonl", "ndjson"]);
        let text = decode(file).map_err(cannot_read)?;
        let splitter = Splitter::new(text, named_as_lines).map_err(cannot_read)?;
        Ok(Self::Json(splitter))
    }

    fn next(&mut self) -> Result<Option<RawRecord>> {
        match self {
            Self::Json(splitter) => Ok(splitter.next()?),
            Self::Parquet(rows) => rows.next(),
        }
    }
}

/// The iterator over a file's records.
struct Records {
    path: Arc<Path>,
    /// `None` after a read error, which ends the iteration.
    source: Option<Source>,
    /// The line of the previous record. A read error is reported on the line after it.
    previous_line: u64,
}

impl Records {
    fn new(path: &Path, source: Source) -> Self {
        Self { path: path.into(), source: Some(source), previous_line: 0 }
    }
}

impl Iterator for Records {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        let raw = match self.source.as_mut()?.next() {
            Ok(raw) => raw?,
            Err(error) => {
                self.source = None;
                let cause = format!("the rest of the file cannot be read: {error}");
                RawRecord { line: self.previous_line + 1, bytes: Err(cause) }
            }
        };
        self.previous_line = raw.line;

        let place = Place { path: self.path.clone(), line: raw.line };
        Some(Record { place, bytes: raw.bytes })
    }
}
