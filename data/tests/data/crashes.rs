//! What a failure in the middle of writing, or of a download, leaves behind.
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
    let (inner, file) = (folder.path().join("adapter"), folder.path().join("adapter/weights"));
    write_folder(&inner, |draft| write_file(&draft.join("weights"), "old")).unwrap();
    AtomicFile::create(&file).unwrap().write_all(b"new").unwrap();
    let failed = write_folder(&inner, |draft| {
        write_file(&draft.join("weights"), "new")?;
        bail!("the disk is full")
    });
    assert!(failed.is_err());
    assert_eq!(fs::read_to_string(&file).unwrap(), "old");
    assert_eq!([folder.path(), &inner].map(|path| fs::read_dir(path).unwrap().count()), [1, 1]);
}

#[test]
fn a_log_loses_only_a_line_that_was_cut() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (before, after) in [("{}\n{\"a\": [", "{}\n1\n"), ("{}\n{}", "{}\n{}\n1\n"), ("", "1\n")] {
        fs::write(&file, before).unwrap();
        JsonLog::open(file.path()).unwrap().append(&1).unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), after);
    }
}

#[test]
fn no_changed_byte_of_a_line_with_a_checksum_gives_another_value() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log.jsonl");
    let mut log = JsonLog::open(&path).unwrap();
    log.append_with_checksum(&json!({"reward": 1})).unwrap();
    // printf '\013\0\0\0\0\0\0\0{"reward":1' | sha256sum
    let line = "{\"reward\":1,\"line_checksum\":\"d90c4ebbc1b6b70f\"}\n";
    assert_eq!(fs::read_to_string(&path).unwrap(), line);
    for (place, bit) in (1..line.len()).flat_map(|place| (0..8).map(move |bit| (place, bit))) {
        let mut changed = line.as_bytes().to_vec();
        changed[place] ^= 1 << bit;
        fs::write(&path, [line.as_bytes(), &changed].concat()).unwrap();
        JsonLog::open(&path).unwrap();
        let lines: Vec<_> = read_records(&path).unwrap().flat_map(|r| r.parse_strict()).collect();
        assert!(!lines.is_empty() && lines.iter().all(|line| line["reward"] == 1), "{lines:?}");
    }
}

#[test]
fn a_folder_that_is_being_replaced_is_never_missing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("adapter");
    write_folder(&path, |_| Ok(())).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..300).try_for_each(|_| write_folder(&path, |_| Ok(()))));
        while !writer.is_finished() {
            assert!(path.is_dir());
        }
        writer.join().unwrap().unwrap();
    });
}

#[test]
fn a_file_that_was_cut_ends_with_a_broken_record() {
    let mut packed = GzEncoder::new(Vec::new(), flate2::Compression::none());
    packed.write_all("{\"a\": 1}\n".repeat(50_000).as_bytes()).unwrap();
    let packed = packed.finish().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    for cut in [&packed[..packed.len() / 2], b"[\n{\"a\": 1},\n{\"a\"", b"[\n{\"a\": 1},\n"] {
        fs::write(&file, cut).unwrap();
        let mut records: Vec<_> = read_records(file.path()).unwrap().map(|r| r.parse()).collect();
        assert!(records.pop().unwrap().is_err());
        assert!(!records.is_empty() && records.iter().all(Result::is_ok));
    }
}
