//! Tests of how Parquet's column types become JSON.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use arc_data::files::read_records;
use arrow_array::{ArrayRef, RecordBatch, TimestampMillisecondArray};
use parquet::arrow::ArrowWriter;

#[test]
fn a_timestamp_in_a_named_time_zone_is_read_as_text() {
    let cases = [("UTC", "1970-01-01T00:00:00Z"), ("Asia/Tokyo", "1970-01-01T09:00:00+09:00")];

    for (zone, expected) in cases {
        let epoch = TimestampMillisecondArray::from(vec![0]).with_timezone(zone);
        let batch = RecordBatch::try_from_iter([("created", Arc::new(epoch) as ArrayRef)]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = ArrowWriter::try_new(file.as_file(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        writer.close().unwrap();

        let row = read_records(file.path()).unwrap().next().unwrap().parse().unwrap();
        assert_eq!(row["created"], expected);
    }
}
