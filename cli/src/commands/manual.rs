//! `arc-train completions` and `arc-train reference`, which describe the program itself.

use anyhow::Result;
use clap::{Args, Command, ValueEnum};
use clap_complete::Shell;

use crate::{reference, terminal};

#[derive(Args)]
pub(super) struct CompletionsArgs {
    /// The shell to write the script for
    shell: Shell,
}

impl CompletionsArgs {
    pub(super) fn run(&self, mut command: Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "arc-train", &mut script);

        // For bash, clap_complete 4.6 escapes the hyphen in "arc-train" in two different ways. Unless
        // they are made the same, the script completes nothing.
        let script = String::from_utf8(script)?.replace("arc__subcmd__train", "arc__train");
        terminal::print(&script)
    }
}

#[derive(Args)]
pub(super) struct ReferenceArgs {
    /// Which reference to print
    topic: Topic,
}

#[derive(Clone, Copy, ValueEnum)]
enum Topic {
    Config,
    Commands,
}

impl ReferenceArgs {
    pub(super) fn run(&self, command: Command) -> Result<()> {
        let page = match self.topic {
            Topic::Config => reference::config()?,
            Topic::Commands => reference::commands(command)?,
        };
        terminal::print(&page)
    }
}
