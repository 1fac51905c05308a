use anyhow::Result;
use clap::Args;

use super::options::{NamedConfig, for_stage, job_on};
use crate::python::host;
use crate::terminal;

#[derive(Args)]
pub(super) struct Serve {
    #[command(flatten)]
    config: NamedConfig,
    /// The address to listen on. Its traffic is not encrypted, so keep it to the cluster
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The first server's port; the others count up from it
    #[arg(long, default_value_t = 8000, value_parser = clap::value_parser!(u16).range(1..65_000))]
    port: u16,
}

impl Serve {
    pub(super) fn run(&self) -> Result<()> {
        let job = job_on(for_stage(self.config.load()?, "rl", false)?, host::cpu()?)?;
        arc_jobs::serve(&job, &self.host, self.port, |urls| {
            terminal::print(&(urls.join("\n") + "\n"))
        })
    }
}
