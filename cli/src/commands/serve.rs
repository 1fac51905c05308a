use anyhow::Result;
use clap::Args;

use super::options::NamedConfig;
use crate::terminal;

#[derive(Args)]
pub(super) struct Serve {
    #[command(flatten)]
    config: NamedConfig,
    /// The address to listen on. Whoever reaches it can load adapters, so keep it to the cluster
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The first server's port; the others count up from it
    #[arg(long, default_value_t = 8000, value_parser = clap::value_parser!(u16).range(1..65_000))]
    port: u16,
}

impl Serve {
    pub(super) fn run(&self) -> Result<()> {
        self.config
            .job()?
            .serve(&self.host, self.port, |urls| terminal::print(&(urls.join("\n") + "\n")))
    }
}
