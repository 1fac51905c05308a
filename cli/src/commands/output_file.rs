//! The checks on the file that `--out` names.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Output, bad_input};
use clap::Args;

#[derive(Args)]
pub(super) struct Overwrite {
    /// Overwrite the output file even if this command did not write it
    #[arg(long)]
    force: bool,
}

impl Overwrite {
    /// Runs `write`, which writes `path`. Fails first if `path` is one of the `inputs`, or, without
    /// `--force`, if it is an existing file that `command` did not write.
    pub(super) fn guard<T>(
        &self,
        command: &str,
        path: &Path,
        inputs: &[PathBuf],
        write: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        Output { path, command, inputs, force: self.force }.write(write)
    }
}

pub(super) fn require_jsonl(path: &Path) -> Result<()> {
    require_extension(path, "jsonl", "JSON Lines")
}

pub(super) fn require_extension(path: &Path, extension: &str, format_name: &str) -> Result<()> {
    if path.extension().is_some_and(|actual| actual.eq_ignore_ascii_case(extension)) {
        return Ok(());
    }
    let message = format!("the output is {format_name}, but is named {}", path.display());
    Err(bad_input(message, format!("end its name in .{extension}")))
}
