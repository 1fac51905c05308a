//! `arc-train serve`

use anyhow::Result;
use clap::Args;

use super::config_args::{RequiredConfig, adopt_for_stage};
use super::job_setup::serving_job;
use crate::terminal;

#[derive(Args)]
pub(super) struct ServeArgs {
    #[command(flatten)]
    config: RequiredConfig,
    /// The address to listen on. The traffic is not encrypted, so use an address that only your
    /// cluster can reach
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The first server's port. Each further server takes the next port
    #[arg(long, default_value_t = 8000, value_parser = clap::value_parser!(u16).range(1..65_000))]
    port: u16,
    /// Print the config's `servers.api` as JSON, and start nothing. It is "none" without servers
    #[arg(long)]
    print_api: bool,
}

impl ServeArgs {
    pub(super) fn run(&self) -> Result<()> {
        let config = self.config.load()?;
        if self.print_api {
            return terminal::print_json(&config.servers.api);
        }

        let config = adopt_for_stage(config, "rl", false)?;
        let job = serving_job(config)?;
        arc_jobs::serve(&job, &self.host, self.port, |urls| {
            terminal::print(&(urls.join("\n") + "\n"))
        })
    }
}
