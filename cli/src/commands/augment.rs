use std::path::PathBuf;

use anyhow::Result;
use arc_data::puzzles::{Catalog, Variation, write_tasks};
use clap::Args;

use super::options::{Force, require_jsonl, within};
use crate::python::host;
use crate::terminal;

#[derive(Args)]
pub(super) struct Augment {
    /// A dataset such as arc-agi-2/training, a folder, or a file
    tasks: String,
    /// The file to write: .jsonl, with a task on each line
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    force: Force,
    /// The copies of each task, which take the eight symmetries in turn
    #[arg(long, default_value_t = 8, value_parser = within(1, 10_000))]
    copies: usize,
    /// Decides the colours and the order of the pairs
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Leave all colours as they are
    #[arg(long)]
    keep_colours: bool,
    /// Recolour black too, which many tasks take as their background
    #[arg(long, conflicts_with = "keep_colours")]
    recolour_black: bool,
    /// Leave the training pairs in their order
    #[arg(long)]
    keep_order: bool,
}

impl Augment {
    pub(super) fn run(&self) -> Result<()> {
        require_jsonl(&self.out)?;
        self.force
            .write("puzzles augment", &self.out, &Catalog::paths(&self.tasks), || self.write())
    }

    fn write(&self) -> Result<()> {
        let tasks = host::catalog()?.problems(&self.tasks)?;
        let first_recoloured =
            if self.keep_colours { 10 } else { usize::from(!self.recolour_black) };
        let variation = Variation { first_recoloured, reorder: !self.keep_order };
        let copies = tasks
            .iter()
            .flat_map(|task| (0..self.copies).map(move |n| variation.copy(task, n, self.seed)));
        write_tasks(&self.out, copies)?;
        terminal::note(&format!("{}: {} tasks", self.out.display(), tasks.len() * self.copies));
        Ok(())
    }
}
