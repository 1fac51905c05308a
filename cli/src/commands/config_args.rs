//! The ways in which a command takes its config, and the `--set` overrides that go with them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_runfolder::{Adoption, latest_config};
use arc_settings::{Config, ConfigSource};
use clap::Args;

use crate::python::cluster;
use crate::terminal;

pub(super) const DEFAULT_MODEL: &str = "Qwen/Qwen3-14B";

/// The values under these keys are free text, and may hold a credential.
const SECRET_PRONE_KEYS: [&str; 5] = ["extra", "flags", "command", "url", "urls"];

#[derive(Args)]
pub(super) struct Overrides {
    /// Override a key of the config, as in --set sft.epochs=3 (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Overrides {
    /// Applies the overrides to the config at `path`, or without a path to the one that `init` writes.
    pub(super) fn load_file_or_defaults(&self, path: Option<&Path>) -> Result<Config> {
        if let Some(path) = path {
            return arc_settings::load(path, &self.set);
        }
        let mut overrides = vec![format!("model.name={DEFAULT_MODEL}")];
        overrides.extend_from_slice(&self.set);
        arc_settings::defaults_with(&overrides)
    }
}

#[derive(Args)]
pub(super) struct RequiredConfig {
    /// The run's TOML config
    config: PathBuf,
    #[command(flatten)]
    overrides: Overrides,
}

impl RequiredConfig {
    pub(super) fn load(&self) -> Result<Config> {
        arc_settings::load(&self.config, &self.overrides.set)
    }
}

#[derive(Args)]
pub(super) struct ConfigOrLatest {
    /// The run's TOML config [default: the config of the run last trained from this directory]
    pub(super) config: Option<PathBuf>,
    #[command(flatten)]
    pub(super) overrides: Overrides,
}

impl ConfigOrLatest {
    pub(super) fn load(&self) -> Result<Config> {
        let new_overrides = &self.overrides.set;
        if let Some(path) = &self.config {
            return arc_settings::load(path, new_overrides);
        }

        let ConfigSource { path, set: mut overrides, .. } = latest_config()?;
        let recorded_flags: String =
            overrides.iter().map(|setting| format!(" --set {}", redacted(setting))).collect();
        note_once(&format!("using {}{recorded_flags}", path.display()));

        // The new overrides come last, so that they win over the recorded ones.
        overrides.retain(|setting| !new_overrides.contains(setting));
        overrides.extend_from_slice(new_overrides);
        arc_settings::load(&path, &overrides)
    }
}

#[derive(Args)]
pub(super) struct OptionalConfig {
    /// Take the model, harness and sandbox settings from this TOML config
    #[arg(long)]
    config: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

impl OptionalConfig {
    pub(super) fn load(&self) -> Result<Option<Config>> {
        match &self.config {
            Some(path) => arc_settings::load(path, &self.overrides.set).map(Some),
            None if self.overrides.set.is_empty() => Ok(None),
            None => Err(bad_input("--set has no config to change", "add --config")),
        }
    }
}

/// Fills the keys that `config` leaves out with the settings that the checkpoints were trained with.
pub(super) fn adopt_from_checkpoints(
    config: Config,
    checkpoints: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Config> {
    let checkpoints: Vec<_> = checkpoints.into_iter().collect();
    let names: Vec<&str> = checkpoints.iter().map(AsRef::as_ref).collect();
    Adoption::new(config).for_checkpoints(&names).map(announce)
}

/// Fills the keys that `config` leaves out with the settings of the adapter that `stage` continues.
/// If the stage `restarts`, that is the adapter of its `start_from`, and not its own.
pub(super) fn adopt_for_stage(config: Config, stage: &str, restarts: bool) -> Result<Config> {
    Adoption::new(config).for_stage(stage, restarts).map(announce)
}

/// Tells the user which settings were adopted.
fn announce(adoption: Adoption) -> Config {
    for note in &adoption.notes {
        note_once(note);
    }
    adoption.config
}

/// Every process of a job loads the config, but only one prints notes about it: our launcher if
/// there is one, and otherwise rank 0.
fn note_once(text: &str) {
    if !cluster::is_follower() && !cluster::has_launcher() {
        terminal::note(text);
    }
}

/// A `key=value` for a log. The value is hidden if it may hold a credential.
fn redacted(setting: &str) -> String {
    let key = setting.split('=').next().unwrap_or_default();
    let is_secret_prone = key.split('.').any(|part| SECRET_PRONE_KEYS.contains(&part));
    let is_inline_table = setting.contains('{');
    if is_secret_prone || is_inline_table { format!("{key}=...") } else { setting.to_owned() }
}
