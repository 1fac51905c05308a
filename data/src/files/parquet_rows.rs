use std::collections::VecDeque;
use std::fs::File;

use arrow_json::WriterBuilder;
use arrow_json::writer::LineDelimited;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};

/// Few, since one row can be a trace of megabytes.
const ROWS_AT_ONCE: usize = 32;

/// The rows of a Parquet file as JSON objects. Leaving null fields out undoes the padding that
/// Arrow adds when objects with different keys share a column.
pub(crate) struct ParquetRows {
    batches: ParquetRecordBatchReader,
    keeps_nulls: bool,
    ready: VecDeque<Vec<u8>>,
}

impl ParquetRows {
    pub(crate) fn open(file: File, keeps_nulls: bool) -> anyhow::Result<Self> {
        let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
        let batches = builder.with_batch_size(ROWS_AT_ONCE).build()?;
        Ok(Self { batches, keeps_nulls, ready: VecDeque::new() })
    }

    pub(crate) fn next(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        while self.ready.is_empty() {
            let Some(batch) = self.batches.next() else { break };
            let writer = WriterBuilder::new().with_explicit_nulls(self.keeps_nulls);
            let mut writer = writer.build::<_, LineDelimited>(Vec::new());
            writer.write(&batch?)?;
            let lines = writer.into_inner();
            let rows = lines.split(|&byte| byte == b'\n').filter(|row| !row.is_empty());
            self.ready.extend(rows.map(<[u8]>::to_vec));
        }
        Ok(self.ready.pop_front())
    }
}
