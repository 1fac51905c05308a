use std::path::PathBuf;

use anyhow::Result;
use arc_datasets::{Family, MAX_INPUT_SIDE, MIN_INPUT_SIDE, generate};
use arc_files::bad_input;
use arc_puzzles::write_tasks;
use clap::Args;
use clap::builder::RangedU64ValueParser;

use crate::terminal;

/// All puzzles are held in memory before they are written.
const MOST_PUZZLES: usize = 1_000_000;

#[derive(Args)]
pub(super) struct Generate {
    /// The file to write: .jsonl, with a task on each line
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// How many puzzles to make
    #[arg(long, default_value_t = 100, value_parser = within(1, MOST_PUZZLES))]
    count: usize,
    /// Another seed gives other puzzles, with other ids
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[arg(long, value_name = "NAME", value_delimiter = ',', help = family_help())]
    family: Vec<String>,
    /// The longest side of an input
    #[arg(long, default_value_t = 5, value_parser = within(MIN_INPUT_SIDE, MAX_INPUT_SIDE))]
    max_side: usize,
}

impl Generate {
    pub(super) fn run(&self) -> Result<()> {
        if self.out.extension().is_none_or(|ending| ending != "jsonl") {
            let message =
                format!("{} would not look like the JSON Lines that it is", self.out.display());
            return Err(bad_input(message, "end its name in .jsonl"));
        }
        let named =
            self.family.iter().map(|name| Family::named(name)).collect::<Result<Vec<_>>>()?;
        let families = if named.is_empty() { &Family::ALL[..] } else { &named };
        write_tasks(&self.out, &generate(families, self.count, self.max_side, self.seed))?;
        terminal::note(&format!("{}: {} puzzles", self.out.display(), self.count));
        Ok(())
    }
}

fn family_help() -> String {
    let names = Family::ALL.map(|family| family.name).join(", ");
    format!("The families to take in turn (repeatable) [default: all of {names}]")
}

fn within(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}
