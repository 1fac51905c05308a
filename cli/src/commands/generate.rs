use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::{Task, write_tasks};
use arc_envs::puzzles::generators::{
    Family, Generation, MAX_INPUT_SIDE, MIN_INPUT_SIDE, MOST_PUZZLES, Novelty, Program,
};
use clap::Args;
use rayon::prelude::*;

use super::options::{Force, OptionalConfig, require_jsonl, within};
use crate::python::host;
use crate::terminal;

#[derive(Args)]
pub(super) struct Generate {
    /// The file to write: .jsonl, with a task on each line
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    force: Force,
    /// How many puzzles to make
    #[arg(long, default_value_t = 100, value_parser = within(1, MOST_PUZZLES))]
    count: usize,
    /// Another seed gives other puzzles, with other ids
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[arg(long, value_name = "NAME", value_delimiter = ',', help = family_help())]
    family: Vec<String>,
    /// Only families of this grade of difficulty, from 1 to 3 (repeatable)
    #[arg(long, value_delimiter = ',')]
    grade: Vec<u8>,
    /// The longest side of an input. Some families need up to 7
    #[arg(long, default_value_t = 10, value_parser = within(MIN_INPUT_SIDE, MAX_INPUT_SIDE))]
    max_side: usize,
    /// A folder of Python programs to take in turn, in place of the families
    #[arg(long, value_name = "DIR", conflicts_with_all = ["family", "grade", "max_side"])]
    programs: Option<PathBuf>,
    #[command(flatten)]
    config: OptionalConfig,
}

impl Generate {
    pub(super) fn run(&self) -> Result<()> {
        require_jsonl(&self.out)?;
        self.force.write("puzzles generate", &self.out, &[], || self.write())
    }

    fn write(&self) -> Result<()> {
        let tasks = match &self.programs {
            Some(folder) => self.run_programs(folder)?,
            None => {
                let (families, grades) = (self.family.clone(), self.grade.clone());
                let Self { count, max_side, seed, .. } = *self;
                Generation { families, grades, count, max_side, seed }.tasks()?
            }
        };
        write_tasks(&self.out, &tasks)?;
        terminal::note(&format!("{}: {} puzzles", self.out.display(), tasks.len()));
        Ok(())
    }

    /// Draws `count` times, and reports each program's first rejection of each kind.
    fn run_programs(&self, folder: &Path) -> Result<Vec<Task>> {
        let programs = Program::read_all(folder)?;
        if self.count < programs.len() {
            let (count, all) = (self.count, programs.len());
            terminal::warn(&format!("--count reaches only {count} of the {all} programs"));
        }
        let sandbox = host::sandbox(self.config.load()?.as_ref(), &[])?;
        let program = |draw: usize| &programs[draw % programs.len()];
        let draw = |draw: usize| program(draw).draw(&sandbox, self.seed, draw / programs.len());
        let drawn: Vec<_> = (0..self.count).into_par_iter().map(draw).collect::<Result<_>>()?;

        let (mut tasks, mut novelty) = (Vec::new(), Novelty::default());
        let (mut counts, mut told) = (BTreeMap::<_, usize>::new(), HashSet::new());
        for (draw, task) in drawn.into_iter().enumerate() {
            match task.and_then(|task| novelty.admit(task)) {
                Ok(task) => tasks.push(task),
                Err(rejection) => {
                    let (name, reason) = (&program(draw).name, rejection.reason);
                    *counts.entry(reason).or_default() += 1;
                    if told.insert((name, reason)) {
                        terminal::warn(&format!("{name}: {reason}: {}", rejection.detail));
                    }
                }
            }
        }
        let counts: Vec<String> =
            counts.iter().map(|(reason, n)| format!("{n} {reason}")).collect();
        if tasks.is_empty() {
            let message = format!("no puzzle is left: {}", counts.join(", "));
            return Err(bad_input(message, "mend the programs"));
        }
        if !counts.is_empty() {
            terminal::note(&format!("rejected: {}", counts.join(", ")));
        }
        Ok(tasks)
    }
}

fn family_help() -> String {
    let names = Family::ALL.iter().map(|family| family.name).collect::<Vec<_>>().join(", ");
    format!("The families to take in turn (repeatable) [default: all that fit, of {names}]")
}
