//! Finds the data files below a folder that a user names.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use walkdir::{DirEntry, WalkDir};

use crate::files::error::{bad_input, unreadable, unsupported_format};

const DATA_EXTENSIONS: &[&str] = &["json", "jsonl", "ndjson", "parquet"];

/// Lists the files to read for `path`. If `path` is a file, the list is that file alone. If `path`
/// is a folder, the list has the JSON, JSON Lines and Parquet files below the folder and the files
/// with one of `more_extensions`, sorted. Hidden files and `__MACOSX` are left out.
pub fn data_files(path: &Path, more_extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let metadata = fs::metadata(path).map_err(|error| unreadable(path, &error))?;
    if !metadata.is_dir() {
        return Ok(vec![path.to_owned()]);
    }

    // Symbolic links may lead to the same folder twice, but each folder is entered only once.
    let mut visited_folders = HashSet::new();
    let should_visit = |entry: &DirEntry| {
        if entry.depth() > 0 && is_hidden(entry.path()) {
            return false;
        }
        entry.file_type().is_file() || visited_folders.insert(entry.path().canonicalize().ok())
    };

    let extensions = [DATA_EXTENSIONS, more_extensions].concat();
    let mut files = Vec::new();
    for entry in WalkDir::new(path).follow_links(true).into_iter().filter_entry(should_visit) {
        let found = path_of_entry(entry, path)?;
        if is_saved_dataset_state(&found) {
            return Err(unsupported_format(found.parent().unwrap_or(path), "Arrow"));
        }

        // Pipes and devices are left out, because opening them could block forever.
        let is_file_or_broken_link = found.is_file() || !found.exists();
        if is_file_or_broken_link && !is_hidden(&found) && has_extension(&found, &extensions) {
            files.push(found);
        }
    }

    if files.is_empty() {
        let message = format!("the folder {} holds no data", path.display());
        let hint = format!("data files must end in one of .{}", extensions.join(", ."));
        return Err(bad_input(message, hint));
    }
    files.sort();
    Ok(files)
}

/// The path that one step of the walk below `root` reached. An unreadable folder is an error. A
/// link that is broken or forms a loop is not: a broken link is reported when it is opened.
fn path_of_entry(entry: walkdir::Result<DirEntry>, root: &Path) -> Result<PathBuf> {
    let error = match entry {
        Ok(entry) => return Ok(entry.into_path()),
        Err(error) => error,
    };

    let path = error.path().unwrap_or(root);
    match error.io_error() {
        Some(cause) if path.is_dir() => Err(unreadable(path, cause)),
        _ => Ok(path.to_owned()),
    }
}

/// Whether `path` is the `state.json` of a folder written by `save_to_disk` of the `datasets`
/// library. Such a folder has its rows in Arrow files, and only its metadata in JSON.
fn is_saved_dataset_state(path: &Path) -> bool {
    path.ends_with("state.json") && path.with_file_name("dataset_info.json").exists()
}

fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX"
}

/// Whether the file's name ends in one of `extensions`, ignoring case and a final `.gz`.
pub(crate) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.').is_some_and(|(_, extension)| extensions.contains(&extension))
}
