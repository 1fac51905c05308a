//! What a failure in the middle of writing, or of a download, leaves behind.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::io::Write;

use anyhow::bail;
use arc_files::{AtomicFile, JsonLog, read_records, write_file, write_folder};
use flate2::write::GzEncoder;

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
