//! Arguments that several commands share, and the jobs that they name.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Output, bad_input};
use arc_jobs::Device;
use arc_jobs::Job;
use arc_runfolder::{Adoption, TEACHER, latest_config};
use arc_settings::{Config, ConfigSource, Purpose, Strategy};
use arc_trainer::ranks::Followers;
use clap::Args;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use crate::python::cluster::{self, Work};
use crate::python::host;
use crate::{progress, terminal};

pub(super) const TARGET_MODEL: &str = "Qwen/Qwen3-14B";

#[derive(Args)]
pub(super) struct NamedConfig {
    /// The run's TOML file
    config: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
pub(super) struct AnyConfig {
    /// The run's TOML file [default: that of the run last trained from this directory]
    pub(super) config: Option<PathBuf>,
    #[command(flatten)]
    pub(super) settings: Settings,
}

#[derive(Args)]
pub(super) struct OptionalConfig {
    /// A run's TOML file, whose model, harness and sandbox apply
    #[arg(long)]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
pub(super) struct Force {
    /// Replace an existing file that is no earlier output of this command
    #[arg(long)]
    force: bool,
}

impl Force {
    /// Runs `write`, which writes `path`, unless that would replace an input or another file.
    pub(super) fn write<T>(
        &self,
        command: &str,
        path: &Path,
        inputs: &[PathBuf],
        write: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        Output { path, command, inputs, force: self.force }.write(write)
    }
}

#[derive(Args)]
pub(super) struct Settings {
    /// Override a key of the config, as in --set sft.epochs=3 (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Settings {
    /// Without a file, they override what `init` writes.
    pub(super) fn load(&self, config: Option<&Path>) -> Result<Config> {
        let model = [format!("model.name={TARGET_MODEL}")];
        config.map_or_else(
            || arc_settings::defaults_with(&[&model[..], &self.set].concat()),
            |path| arc_settings::load(path, &self.set),
        )
    }
}

impl NamedConfig {
    /// For a command that runs no model itself, and so takes no GPU.
    pub(super) fn job(&self) -> Result<Job> {
        job_on(self.load()?, host::cpu()?)
    }

    pub(super) fn load(&self) -> Result<Config> {
        arc_settings::load(&self.config, &self.settings.set)
    }
}

impl AnyConfig {
    pub(super) fn load(&self) -> Result<Config> {
        if let Some(path) = &self.config {
            return arc_settings::load(path, &self.settings.set);
        }
        let ConfigSource { path, mut set, .. } = latest_config()?;
        let earlier: String =
            set.iter().map(|setting| format!(" --set {}", shown(setting))).collect();
        note_once(&format!("using {}{earlier}", path.display()));
        set.retain(|setting| !self.settings.set.contains(setting));
        set.extend_from_slice(&self.settings.set);
        arc_settings::load(&path, &set)
    }
}

impl OptionalConfig {
    pub(super) fn load(&self) -> Result<Option<Config>> {
        if self.config.is_none() && !self.settings.set.is_empty() {
            return Err(bad_input("--set has no config to change", "add --config"));
        }
        self.config.as_ref().map(|path| arc_settings::load(path, &self.settings.set)).transpose()
    }
}

/// The config with the settings of those checkpoints, where it is silent.
pub(super) fn for_checkpoints(
    config: Config,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Config> {
    let names: Vec<_> = names.into_iter().collect();
    let names: Vec<&str> = names.iter().map(AsRef::as_ref).collect();
    Adoption::new(config).for_checkpoints(&names).map(announced)
}

/// The same with the settings of the adapter that a training stage continues.
pub(super) fn for_stage(config: Config, stage: &str, restarts: bool) -> Result<Config> {
    Adoption::new(config).for_stage(stage, restarts).map(announced)
}

fn announced(Adoption { config, notes }: Adoption) -> Config {
    notes.iter().for_each(|note| note_once(note));
    config
}

/// Every rank reads the config, and one of them speaks of it.
fn note_once(text: &str) {
    if !cluster::is_follower() && !cluster::is_own_rank() {
        terminal::note(text);
    }
}

/// A `key=value`, without a value that may hold a credential.
fn shown(setting: &str) -> String {
    let key = setting.split('=').next().unwrap_or_default();
    let is_free =
        key.split('.').any(|part| ["extra", "flags", "command", "url", "urls"].contains(&part));
    if is_free || setting.contains('{') { format!("{key}=...") } else { setting.to_owned() }
}

/// For a command that has that checkpoint play in this process alone.
pub(super) fn playing_job(config: Config, checkpoint: Option<&str>) -> Result<Job> {
    let config = for_checkpoints(config, checkpoint)?;
    let is_remote = checkpoint == Some(TEACHER) || config.samples_on_servers(Purpose::Eval);
    let device = if is_remote { host::cpu()? } else { host::claim_spare_device(&config)? };
    job_on(config, device)
}

pub(super) fn job_on(config: Config, device: Device) -> Result<Job> {
    let progress = progress::on_stderr(&config.run.dir);
    host::job_on(config, device, Followers::default(), progress)
}

pub(super) fn on_ranks(
    config: Config,
    work: Work,
    lead: impl FnOnce(&Job) -> Result<()>,
) -> Result<()> {
    let progress = progress::on_stderr(&config.run.dir);
    cluster::run(config, work, progress, lead)
}

pub(super) fn within(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}

pub(super) fn strategies() -> impl TypedValueParser<Value = Strategy> {
    PossibleValuesParser::new(Strategy::ALL.map(Strategy::name))
        .try_map(|name| serde_json::from_value::<Strategy>(name.into()))
}

pub(super) fn require_jsonl(out: &Path) -> Result<()> {
    require_ending(out, "jsonl", "JSON Lines")
}

pub(super) fn require_ending(out: &Path, ending: &str, kind: &str) -> Result<()> {
    if out.extension().is_none_or(|own| !own.eq_ignore_ascii_case(ending)) {
        let message = format!("{} would not look like the {kind} that it is", out.display());
        return Err(bad_input(message, format!("end its name in .{ending}")));
    }
    Ok(())
}
