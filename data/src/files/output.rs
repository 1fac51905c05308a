//! Protects existing files from the output of a command. An output never replaces one of the
//! command's inputs. Without `--force`, it replaces only unchanged output of the same command.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::files::checksums::sha256_of;
use crate::files::error::bad_input;

/// The extended attribute that holds a file's mark: the command that wrote the file, followed by
/// the file's checksum.
const MARK_ATTRIBUTE: &str = "user.arc-train";

/// A file that the user named as the output of a command.
pub struct Output<'a> {
    pub path: &'a Path,
    /// The name of the command that writes the file.
    pub command: &'a str,
    /// The files and folders that the command reads.
    pub inputs: &'a [PathBuf],
    /// Whether to replace any existing file that is not an input.
    pub force: bool,
}

impl Output<'_> {
    /// Checks that the file may be replaced, calls `write` to write the file, and marks the file as
    /// this command's output.
    pub fn write<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        check_not_input(self.path, self.inputs)?;

        let has_content = self.path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        if has_content && !self.force && !self.is_unchanged_output() {
            let message = format!(
                "{} exists, and is not known to be an unchanged output of `{}`",
                self.path.display(),
                self.command
            );
            return Err(bad_input(message, "name a new file, or add --force to replace it"));
        }

        let result = write()?;

        // This fails on a filesystem without extended attributes. The next call then needs --force.
        let _ = setxattr(self.path, MARK_ATTRIBUTE, self.mark()?.as_bytes(), XattrFlags::empty());
        Ok(result)
    }

    /// Whether this command wrote the existing file, and nobody has changed the file since.
    fn is_unchanged_output(&self) -> bool {
        let mut stored = [0; 256];
        let Ok(length) = getxattr(self.path, MARK_ATTRIBUTE, &mut stored[..]) else { return false };
        self.mark().is_ok_and(|mark| mark.as_bytes() == &stored[..length])
    }

    /// The mark for the file's current content.
    fn mark(&self) -> Result<String> {
        Ok(format!("{} {}", self.command, sha256_of(self.path)?))
    }
}

/// Refuses an output that is an input, is a folder that contains an input, or is an existing file
/// inside an input folder.
pub fn check_not_input(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    // An output that does not exist yet replaces nothing.
    let Ok(real_output) = output.canonicalize() else { return Ok(()) };

    for input in inputs {
        let Ok(real_input) = input.canonicalize() else { continue };
        let contains_input = real_input.starts_with(&real_output);
        let is_inside_input = real_output.is_file() && real_output.starts_with(&real_input);

        if contains_input || is_inside_input {
            let message = format!(
                "writing {} would replace {}, which is among the files to read",
                output.display(),
                input.display()
            );
            return Err(bad_input(message, "choose another path for the output"));
        }
    }
    Ok(())
}
