//! `arc-train puzzles show`

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::write_file;
use arc_data::puzzles::{Grid, Problem, picture};
use clap::Args;

use super::one_task::OneTask;
use super::output_file::{Overwrite, require_extension};
use crate::grids::{NamedGrid, side_by_side};
use crate::terminal;

#[derive(Args)]
pub(super) struct ShowArgs {
    #[command(flatten)]
    task: OneTask,
    /// Write a picture to this .png file, instead of drawing in the terminal
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    /// Leave out the test outputs
    #[arg(long)]
    hide_answers: bool,
}

impl ShowArgs {
    pub(super) fn run(&self) -> Result<()> {
        let mut task = self.task.load()?;
        if self.hide_answers {
            task.answers = None;
        }
        let rows = rows_of_pairs(&task);

        let Some(out) = &self.out else {
            let drawing: String = rows.iter().map(|row| side_by_side(row)).collect();
            return terminal::print(&drawing);
        };

        require_extension(out, "png", "PNG")?;
        let grids: Vec<Vec<&Grid>> =
            rows.iter().map(|row| row.iter().map(|named| named.grid).collect()).collect();
        let png = picture(&grids)?;
        self.overwrite.guard("puzzles show", out, &[], || write_file(out, png))
    }
}

/// One row for each pair of input and output. The grids have the names that a prompt gives them.
fn rows_of_pairs(task: &Problem) -> Vec<Vec<NamedGrid<'_>>> {
    let mut rows = Vec::new();
    for (i, pair) in task.puzzle.train.iter().enumerate() {
        rows.push(vec![
            NamedGrid { name: format!("train{i}_inp"), grid: &pair.input },
            NamedGrid { name: format!("train{i}_out"), grid: &pair.output },
        ]);
    }

    for (i, input) in task.puzzle.test_inputs.iter().enumerate() {
        let mut row = vec![NamedGrid { name: format!("test{i}_inp"), grid: input }];
        if let Some(answers) = &task.answers {
            row.push(NamedGrid { name: format!("test{i}_out"), grid: &answers[i] });
        }
        rows.push(row);
    }
    rows
}
