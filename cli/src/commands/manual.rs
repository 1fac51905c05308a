//! The commands that describe the program itself.

use anyhow::Result;
use clap::{Args, Command, ValueEnum};
use clap_complete::Shell;

use crate::{reference, terminal};

#[derive(Args)]
pub(super) struct Completions {
    /// The shell that will read the script
    shell: Shell,
}

impl Completions {
    pub(super) fn run(&self, mut command: Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "arc-train", &mut script);
        // clap_complete 4.6 spells a program's hyphen in two ways for bash, and then matches nothing.
        terminal::print(&String::from_utf8(script)?.replace("arc__subcmd__train", "arc__train"))
    }
}

#[derive(Args)]
pub(super) struct Reference {
    /// What it is about
    topic: Topic,
}

#[derive(Clone, Copy, ValueEnum)]
enum Topic {
    Config,
    Commands,
}

impl Reference {
    pub(super) fn run(&self, command: Command) -> Result<()> {
        terminal::print(&match self.topic {
            Topic::Config => reference::config()?,
            Topic::Commands => reference::commands(command)?,
        })
    }
}
