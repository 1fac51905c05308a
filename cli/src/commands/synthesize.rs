use std::path::PathBuf;

use anyhow::Result;
use arc_envs::puzzles::generators::MOST_PUZZLES;
use clap::Args;

use super::options::{NamedConfig, within};

#[derive(Args)]
pub(super) struct Synthesize {
    #[command(flatten)]
    config: NamedConfig,
    /// The folder for the programs and their provenance; name it again to resume
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// How many ideas to try
    #[arg(long, default_value_t = 100, value_parser = within(1, MOST_PUZZLES))]
    count: usize,
    /// A concept on each line [default: a built-in list]
    #[arg(long, value_name = "FILE")]
    concepts: Option<PathBuf>,
}

impl Synthesize {
    pub(super) fn run(&self) -> Result<()> {
        arc_jobs::synthesize(&self.config.job()?, self.count, self.concepts.as_deref(), &self.out)
            .map(drop)
    }
}
