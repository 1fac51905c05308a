//! `arc-train puzzles augment`

use std::path::PathBuf;

use anyhow::Result;
use arc_data::puzzles::{Catalog, PALETTE, Variation, write_tasks};
use clap::Args;

use super::output_file::{Overwrite, require_jsonl};
use super::parsers::within;
use crate::python::host;
use crate::terminal;

#[derive(Args)]
pub(super) struct AugmentArgs {
    /// The tasks to augment: a dataset such as arc-agi-2/training, a folder or a file
    tasks: String,
    /// The .jsonl file to write, with one task on each line
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    overwrite: Overwrite,
    /// How many copies to make of each task. The copies cycle through the eight rotations and
    /// reflections
    #[arg(long, default_value_t = 8, value_parser = within(1, 10_000))]
    copies: usize,
    /// The seed for permuting the colours and shuffling the training pairs
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Do not permute the colours
    #[arg(long)]
    keep_colours: bool,
    /// Permute black too. By default black is kept, because it is the background of many tasks
    #[arg(long, conflicts_with = "keep_colours")]
    recolour_black: bool,
    /// Do not shuffle the training pairs
    #[arg(long)]
    keep_order: bool,
}

impl AugmentArgs {
    pub(super) fn run(&self) -> Result<()> {
        require_jsonl(&self.out)?;
        let inputs = Catalog::paths(&self.tasks);
        self.overwrite.guard("puzzles augment", &self.out, &inputs, || self.write())
    }

    fn write(&self) -> Result<()> {
        let tasks = host::catalog()?.problems(&self.tasks)?;
        let variation =
            Variation { first_recoloured: self.first_recoloured(), reorder: !self.keep_order };

        let copies = tasks.iter().flat_map(|task| {
            (0..self.copies).map(move |number| variation.copy(task, number, self.seed))
        });
        write_tasks(&self.out, copies)?;

        terminal::note(&format!("{}: {} tasks", self.out.display(), tasks.len() * self.copies));
        Ok(())
    }

    /// The lowest colour that is permuted. Black is colour 0.
    fn first_recoloured(&self) -> usize {
        if self.keep_colours {
            return PALETTE.len();
        }
        if self.recolour_black { 0 } else { 1 }
    }
}
