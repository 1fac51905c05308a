//! `arc-train puzzles synthesize`

use std::path::PathBuf;

use anyhow::Result;
use arc_envs::puzzles::generators::MOST_PUZZLES;
use clap::Args;

use super::config_args::RequiredConfig;
use super::job_setup::cpu_job;
use super::parsers::within;

#[derive(Args)]
pub(super) struct SynthesizeArgs {
    #[command(flatten)]
    config: RequiredConfig,
    /// The folder to write the programs and their provenance to. Name the same folder again to resume
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// How many puzzle ideas to try
    #[arg(long, default_value_t = 100, value_parser = within(1, MOST_PUZZLES))]
    count: usize,
    /// A text file of concepts to base the ideas on, with one on each line [default: a built-in list]
    #[arg(long, value_name = "FILE")]
    concepts: Option<PathBuf>,
}

impl SynthesizeArgs {
    pub(super) fn run(&self) -> Result<()> {
        let job = cpu_job(self.config.load()?)?;
        arc_jobs::synthesize(&job, self.count, self.concepts.as_deref(), &self.out)?;
        Ok(())
    }
}
