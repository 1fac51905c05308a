//! Arguments that several commands share, and the jobs that they name.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_bindings::cluster::{self, Work};
use arc_bindings::host;
use arc_files::bad_input;
use arc_jobs::Job;
use arc_ranks::Followers;
use arc_runfolder::{TEACHER, latest_config};
use arc_settings::{Config, Purpose, Strategy};
use arc_setup::Device;
use clap::Args;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use crate::progress;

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
        let path = self.config.clone().map_or_else(latest_config, Ok)?;
        arc_settings::load(&path, &self.settings.set)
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

/// For a command that has that checkpoint play in this process alone.
pub(super) fn playing_job(config: Config, checkpoint: Option<&str>) -> Result<Job> {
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
