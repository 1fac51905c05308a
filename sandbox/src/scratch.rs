//! Measures how much a session has written to its scratch folder.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

/// Every file or folder counts as at least one block, which bounds the number of empty files.
const BLOCK_BYTES: u64 = 4096;

/// Whether `scratch` holds more than `limit` bytes. A folder that cannot be listed could hold any
/// amount, so it counts as over the limit.
pub(crate) fn exceeds_limit(scratch: &Path, limit: u64) -> bool {
    let mut total_bytes = 0;
    let mut unvisited = vec![scratch.to_owned()];
    while let Some(folder) = unvisited.pop() {
        let entries = match fs::read_dir(&folder) {
            Ok(entries) => entries,
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(_) => return true,
        };
        for entry in entries.flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            total_bytes += metadata.len().max(BLOCK_BYTES);
            if total_bytes > limit {
                return true;
            }
            if metadata.is_dir() {
                unvisited.push(entry.path());
            }
        }
    }
    false
}
