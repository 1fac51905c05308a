//! The rule for a file that a user names as a command's output: it never takes the place of an
//! input, nor by default of anything but that command's own earlier output.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::files::checksums::sha256_of;
use crate::files::error::bad_input;

/// The extended attribute that holds the command which wrote a file, and the file's checksum.
const MARK: &str = "user.arc-train";

pub struct Output<'a> {
    pub path: &'a Path,
    pub command: &'a str,
    /// The files and folders that the command reads.
    pub inputs: &'a [PathBuf],
    /// Replace any file that is no input.
    pub force: bool,
}

impl Output<'_> {
    /// Runs `write`, which writes the file, unless that would lose something.
    pub fn write<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        check_not_input(self.path, self.inputs)?;
        let has_content = self.path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        if has_content && !self.force && !self.is_own() {
            let message = format!(
                "{} exists, and is not known to be an unchanged output of `{}`",
                self.path.display(),
                self.command
            );
            return Err(bad_input(message, "name a new file, or add --force to replace it"));
        }
        let result = write()?;
        // On a filesystem without extended attributes, the next call needs --force.
        let _ = setxattr(self.path, MARK, self.mark()?.as_bytes(), XattrFlags::empty());
        Ok(result)
    }

    fn is_own(&self) -> bool {
        let mut stored = [0; 256];
        let Ok(length) = getxattr(self.path, MARK, &mut stored[..]) else { return false };
        self.mark().is_ok_and(|mark| mark.as_bytes() == &stored[..length])
    }

    fn mark(&self) -> Result<String> {
        Ok(format!("{} {}", self.command, sha256_of(self.path)?))
    }
}

/// Refuses an output that is an input, holds one, or is a file in an input's folder.
pub fn check_not_input(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let Ok(real) = output.canonicalize() else { return Ok(()) };
    let clashes = |input: &&PathBuf| {
        input.canonicalize().is_ok_and(|input| {
            input.starts_with(&real) || (real.is_file() && real.starts_with(&input))
        })
    };
    let Some(input) = inputs.iter().find(clashes) else { return Ok(()) };
    let message = format!(
        "writing {} would replace {}, which is among the files to read",
        output.display(),
        input.display()
    );
    Err(bad_input(message, "write to another place"))
}
