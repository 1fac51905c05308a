//! Reads the rows of a Parquet file as JSON objects.
//!
//! The rows go through Arrow. Parquet's own row API would give nanosecond timestamps as bare
//! integers and decimals as strings, and it panics on column types that it does not know.

use std::collections::VecDeque;
use std::fs::File;

use anyhow::Result;
use arrow_json::WriterBuilder;
use arrow_json::writer::LineDelimited;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};

use crate::files::splitter::RawRecord;
use crate::files::text::MAX_RECORD_BYTES;

/// Batches are small, because one row can be a trace of several megabytes.
const ROWS_PER_BATCH: usize = 32;

/// What happens to the fields of a row, or of an object in a row, whose value is null.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NullFields {
    Keep,
    /// Undoes the padding that Arrow adds when objects with different keys share a column.
    Omit,
}

pub(crate) struct ParquetRows {
    batches: ParquetRecordBatchReader,
    null_fields: NullFields,
    /// The JSON text of the rows that were decoded but not yet returned.
    pending: VecDeque<Vec<u8>>,
    rows_returned: u64,
}

impl ParquetRows {
    pub(crate) fn open(file: File, null_fields: NullFields) -> Result<Self> {
        let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
        let batches = builder.with_batch_size(ROWS_PER_BATCH).build()?;
        Ok(Self { batches, null_fields, pending: VecDeque::new(), rows_returned: 0 })
    }

    /// The next row, or `None` at the end of the file.
    pub(crate) fn next(&mut self) -> Result<Option<RawRecord>> {
        self.refill()?;
        let Some(row) = self.pending.pop_front() else { return Ok(None) };
        self.rows_returned += 1;

        if row.len() > MAX_RECORD_BYTES {
            return Ok(Some(RawRecord::too_large(self.rows_returned)));
        }
        Ok(Some(RawRecord { line: self.rows_returned, bytes: Ok(row) }))
    }

    /// Decodes batches until a row is pending or the file ends.
    fn refill(&mut self) -> Result<()> {
        while self.pending.is_empty() {
            let Some(batch) = self.batches.next() else { break };

            let mut writer = WriterBuilder::new()
                .with_explicit_nulls(self.null_fields == NullFields::Keep)
                .build::<_, LineDelimited>(Vec::new());
            writer.write(&batch?)?;
            let json_lines = writer.into_inner();

            let rows = json_lines.split(|&byte| byte == b'\n').filter(|row| !row.is_empty());
            self.pending.extend(rows.map(<[u8]>::to_vec));
        }
        Ok(())
    }
}
