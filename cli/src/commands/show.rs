use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::write_file;
use arc_data::puzzles::{Grid, Problem, picture};
use clap::Args;

use super::one_task::OneTask;
use super::options::{Force, require_ending};
use crate::grids::side_by_side;
use crate::terminal;

#[derive(Args)]
pub(super) struct Show {
    #[command(flatten)]
    task: OneTask,
    /// Write a picture to this .png file, and print nothing
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: Force,
    /// Leave out the test outputs
    #[arg(long)]
    hide_answers: bool,
}

impl Show {
    pub(super) fn run(&self) -> Result<()> {
        let mut task = self.task.load()?;
        task.answers.take_if(|_| self.hide_answers);
        let rows = rows(&task);
        let Some(out) = &self.out else {
            return terminal::print(&rows.iter().map(|row| side_by_side(row)).collect::<String>());
        };
        require_ending(out, "png", "PNG")?;
        let grids = rows.iter().map(|row| row.iter().map(|(_, grid)| *grid).collect());
        let picture = picture(&grids.collect::<Vec<_>>())?;
        self.force.write("puzzles show", out, &[], || write_file(out, picture))
    }
}

/// A row for each pair, with the names that the grids have in a prompt.
fn rows(task: &Problem) -> Vec<Vec<(String, &Grid)>> {
    let mut rows = Vec::new();
    for (i, pair) in task.puzzle.train.iter().enumerate() {
        rows.push(vec![
            (format!("train{i}_inp"), &pair.input),
            (format!("train{i}_out"), &pair.output),
        ]);
    }
    for (i, input) in task.puzzle.test_inputs.iter().enumerate() {
        let answer = task.answers.iter().map(|answers| (format!("test{i}_out"), &answers[i]));
        rows.push([(format!("test{i}_inp"), input)].into_iter().chain(answer).collect());
    }
    rows
}
