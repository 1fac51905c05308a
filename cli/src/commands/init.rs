//! `arc-train init`

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::{bad_input, write_file};
use clap::Args;

use super::config_args::DEFAULT_MODEL;
use crate::{reference, terminal};

/// The name and the text of each shipped config.
const PRESETS: [(&str, &str); 7] = [
    ("games-cpu", include_str!("../../../configs/games-cpu.toml")),
    ("qwen14b", include_str!("../../../configs/qwen14b.toml")),
    ("qwen14b-1gpu", include_str!("../../../configs/qwen14b-1gpu.toml")),
    ("qwen14b-24gb", include_str!("../../../configs/qwen14b-24gb.toml")),
    ("qwen27b", include_str!("../../../configs/qwen27b.toml")),
    ("smollm2-cpu", include_str!("../../../configs/smollm2-cpu.toml")),
    ("smollm2-rl", include_str!("../../../configs/smollm2-rl.toml")),
];

#[derive(Args)]
pub(super) struct InitArgs {
    /// The config file to write. An existing file is never overwritten
    #[arg(default_value = "arc-train.toml")]
    file: PathBuf,
    /// The model to train: a hub id or a folder
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// Write this ready-made config, instead of one that lists every key with its default
    #[arg(long, value_parser = PRESETS.map(|(name, _)| name), conflicts_with = "model")]
    preset: Option<String>,
}

impl InitArgs {
    pub(super) fn run(&self) -> Result<()> {
        let file = self.file.display();
        if self.file.symlink_metadata().is_ok() {
            return Err(bad_input(format!("{file} exists"), "name another file, or remove it"));
        }

        let preset = PRESETS.iter().find(|(name, _)| self.preset.as_deref() == Some(name));
        match preset {
            Some((_, text)) => write_file(&self.file, text)?,
            None => write_file(&self.file, reference::template(&self.model)?)?,
        }

        terminal::note(&format!("wrote {file}; `arc-train plan {file}` checks it"));
        Ok(())
    }
}
