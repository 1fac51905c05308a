//! Tests of what is left behind when a write or a download fails partway.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::io::Write;

use anyhow::bail;
use arc_data::files::{AtomicFile, JsonLog, read_records, write_file, write_folder};
use flate2::write::GzEncoder;
use serde_json::json;

#[test]
fn an_unfinished_file_or_folder_leaves_the_old_one_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let adapter = folder.path().join("adapter");
    let weights = adapter.join("weights");
    write_folder(&adapter, |draft| write_file(&draft.join("weights"), "old")).unwrap();

    // The file is dropped without being committed.
    AtomicFile::create(&weights).unwrap().write_all(b"new").unwrap();
    let result = write_folder(&adapter, |draft| {
        write_file(&draft.join("weights"), "new")?;
        bail!("the disk is full")
    });

    assert!(result.is_err());
    assert_eq!(fs::read_to_string(&weights).unwrap(), "old");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    assert_eq!(fs::read_dir(&adapter).unwrap().count(), 1);
}

#[test]
fn a_log_loses_only_a_truncated_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let cases = [
        // The last line is truncated.
        ("{}\n{\"a\": [", "{}\n1\n"),
        // The last line lacks only its newline.
        ("{}\n{}", "{}\n{}\n1\n"),
        ("", "1\n"),
    ];

    for (before, after) in cases {
        fs::write(&file, before).unwrap();
        JsonLog::open(file.path()).unwrap().append(&1).unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), after);
    }
}

#[test]
fn no_flipped_bit_in_a_line_with_a_checksum_gives_another_value() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log.jsonl");
    let mut log = JsonLog::open(&path).unwrap();
    log.append_with_checksum(&json!({"reward": 1})).unwrap();

    // printf '\013\0\0\0\0\0\0\0{"reward":1' | sha256sum
    let line = "{\"reward\":1,\"line_checksum\":\"d90c4ebbc1b6b70f\"}\n";
    assert_eq!(fs::read_to_string(&path).unwrap(), line);

    for offset in 1..line.len() {
        for bit in 0..8 {
            let mut damaged = line.as_bytes().to_vec();
            damaged[offset] ^= 1 << bit;
            fs::write(&path, [line.as_bytes(), &damaged].concat()).unwrap();

            // Opening the log repairs it.
            JsonLog::open(&path).unwrap();

            let records = read_records(&path).unwrap();
            let values: Vec<_> = records.filter_map(|record| record.parse_strict().ok()).collect();
            assert!(!values.is_empty());
            assert!(values.iter().all(|value| value["reward"] == 1), "{values:?}");
        }
    }
}

#[test]
fn a_folder_that_is_being_replaced_is_never_missing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("adapter");
    write_folder(&path, |_| Ok(())).unwrap();

    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for _ in 0..300 {
                write_folder(&path, |_| Ok(())).unwrap();
            }
        });
        while !writer.is_finished() {
            assert!(path.is_dir());
        }
        writer.join().unwrap();
    });
}

#[test]
fn a_truncated_file_ends_with_a_broken_record() {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all("{\"a\": 1}\n".repeat(50_000).as_bytes()).unwrap();
    let gzipped = encoder.finish().unwrap();

    let half_of_gzip = &gzipped[..gzipped.len() / 2];
    let cut_inside_record = b"[\n{\"a\": 1},\n{\"a\"";
    let cut_between_records = b"[\n{\"a\": 1},\n";

    let file = tempfile::NamedTempFile::new().unwrap();
    for truncated in [half_of_gzip, cut_inside_record, cut_between_records] {
        fs::write(&file, truncated).unwrap();
        let records = read_records(file.path()).unwrap();
        let mut values: Vec<_> = records.map(|record| record.parse()).collect();

        assert!(values.pop().unwrap().is_err());
        assert!(!values.is_empty());
        assert!(values.iter().all(Result::is_ok));
    }
}
