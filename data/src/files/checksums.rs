//! A folder's `checksums.json`: the SHA-256 of each file that lies directly in it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::files::write::write_json;

pub const CHECKSUMS: &str = "checksums.json";

/// In hexadecimal digits, as `sha256sum` prints it.
pub fn sha256_of(path: &Path) -> Result<String> {
    let digest = || -> io::Result<_> {
        let (mut file, mut hasher) =
            (BufReader::with_capacity(1 << 20, File::open(path)?), Sha256::new());
        while let piece @ [_, ..] = file.fill_buf()? {
            hasher.update(piece);
            let length = piece.len();
            file.consume(length);
        }
        Ok(hasher.finalize())
    };
    let digest = digest().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(digest.iter().map(|byte| format!("{byte:02x}")).collect())
}

pub fn write_checksums(folder: &Path) -> Result<()> {
    let mut sums = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.path().is_file() {
            sums.insert(
                entry.file_name().to_string_lossy().into_owned(),
                sha256_of(&entry.path())?,
            );
        }
    }
    write_json(&folder.join(CHECKSUMS), &sums)
}

/// The files that do not match their checksums, or cannot be read. A folder without checksums has
/// none.
pub fn changed_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let path = folder.join(CHECKSUMS);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
    let sums: BTreeMap<String, String> =
        read().with_context(|| format!("cannot read {}", path.display()))?;
    let files = sums.into_iter().map(|(name, sum)| (folder.join(name), sum));
    let changed = files.filter(|(file, sum)| sha256_of(file).ok().as_ref() != Some(sum));
    Ok(changed.map(|(file, _)| file).collect())
}
