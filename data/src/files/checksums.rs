//! A folder's `checksums.json`: the SHA-256 of each file directly inside the folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::files::write::write_json;

/// The name of the file that holds a folder's checksums.
pub const CHECKSUMS: &str = "checksums.json";

/// The SHA-256 of a file in hexadecimal digits, as `sha256sum` prints it.
pub fn sha256_of(path: &Path) -> Result<String> {
    let hasher = hash_file(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

fn hash_file(path: &Path) -> io::Result<Sha256> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut hasher = Sha256::new();
    loop {
        let chunk = file.fill_buf()?;
        if chunk.is_empty() {
            return Ok(hasher);
        }
        hasher.update(chunk);
        let length = chunk.len();
        file.consume(length);
    }
}

/// Writes [`CHECKSUMS`] into `folder`. Files in subfolders are not covered.
pub fn write_checksums(folder: &Path) -> Result<()> {
    let mut checksums = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.path().is_file() {
            let name = entry.file_name().to_string_lossy().into_owned();
            checksums.insert(name, sha256_of(&entry.path())?);
        }
    }
    write_json(&folder.join(CHECKSUMS), &checksums)
}

/// The files of `folder` that do not match their checksums, or cannot be read. The list is empty if
/// the folder has no [`CHECKSUMS`] file.
pub fn changed_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let path = folder.join(CHECKSUMS);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let checksums =
        read_checksums(&path).with_context(|| format!("cannot read {}", path.display()))?;

    let mut changed = Vec::new();
    for (name, expected) in checksums {
        let file = folder.join(name);
        let is_intact = sha256_of(&file).is_ok_and(|actual| actual == expected);
        if !is_intact {
            changed.push(file);
        }
    }
    Ok(changed)
}

/// Maps each file's name to its checksum.
fn read_checksums(path: &Path) -> Result<BTreeMap<String, String>> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}
