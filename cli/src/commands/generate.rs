//! `arc-train puzzles generate`

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::{PuzzleTask, write_tasks};
use arc_envs::puzzles::generators::{
    Family, Generation, MAX_INPUT_SIDE, MIN_INPUT_SIDE, MOST_PUZZLES, Novelty, Program,
};
use clap::Args;
use rayon::prelude::*;

use super::config_args::OptionalConfig;
use super::output_file::{Overwrite, require_jsonl};
use super::parsers::within;
use crate::python::host;
use crate::terminal;

#[derive(Args)]
pub(super) struct GenerateArgs {
    /// The .jsonl file to write, with one task on each line
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    overwrite: Overwrite,
    /// How many puzzles to generate
    #[arg(long, default_value_t = 100, value_parser = within(1, MOST_PUZZLES))]
    count: usize,
    /// The random seed. Different seeds give different puzzles, with different ids
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[arg(long, value_name = "NAME", value_delimiter = ',', help = family_help())]
    family: Vec<String>,
    /// Use only the families of this grade of difficulty, from 1 to 3 (repeatable)
    #[arg(long, value_delimiter = ',')]
    grade: Vec<u8>,
    /// The maximum height and width of an input grid. Some families need a limit as high as 7
    #[arg(long, default_value_t = 10, value_parser = within(MIN_INPUT_SIDE, MAX_INPUT_SIDE))]
    max_side: usize,
    /// Cycle through the Python programs in this folder, instead of the built-in families
    #[arg(long, value_name = "DIR", conflicts_with_all = ["family", "grade", "max_side"])]
    programs: Option<PathBuf>,
    #[command(flatten)]
    config: OptionalConfig,
}

impl GenerateArgs {
    pub(super) fn run(&self) -> Result<()> {
        require_jsonl(&self.out)?;
        self.overwrite.guard("puzzles generate", &self.out, &[], || self.write())
    }

    fn write(&self) -> Result<()> {
        let tasks = match &self.programs {
            Some(folder) => self.draw_from_programs(folder)?,
            None => self.draw_from_families()?,
        };
        write_tasks(&self.out, &tasks)?;

        terminal::note(&format!("{}: {} puzzles", self.out.display(), tasks.len()));
        Ok(())
    }

    fn draw_from_families(&self) -> Result<Vec<PuzzleTask>> {
        let generation = Generation {
            families: self.family.clone(),
            grades: self.grade.clone(),
            count: self.count,
            max_side: self.max_side,
            seed: self.seed,
        };
        generation.tasks()
    }

    /// Makes `--count` draws, cycling through the programs. A rejected draw is not replaced.
    fn draw_from_programs(&self, folder: &Path) -> Result<Vec<PuzzleTask>> {
        let programs = Program::read_all(folder)?;
        let program_count = programs.len();
        if self.count < program_count {
            let used = self.count;
            terminal::warn(&format!("--count reaches only {used} of the {program_count} programs"));
        }

        let sandbox = host::sandbox(self.config.load()?.as_ref(), &[])?;
        let program_of = |draw: usize| &programs[draw % program_count];
        let draws: Vec<_> = (0..self.count)
            .into_par_iter()
            .map(|draw| program_of(draw).draw(&sandbox, self.seed, draw / program_count))
            .collect::<Result<_>>()?;

        let mut tasks = Vec::new();
        let mut novelty = Novelty::default();
        let mut rejection_counts = BTreeMap::<_, usize>::new();
        let mut already_warned = HashSet::new();
        for (draw, drawn) in draws.into_iter().enumerate() {
            match drawn.and_then(|task| novelty.admit(task)) {
                Ok(task) => tasks.push(task),
                Err(rejection) => {
                    let reason = rejection.reason;
                    *rejection_counts.entry(reason).or_default() += 1;

                    // Each program gets one warning for each reason.
                    let program = &program_of(draw).name;
                    if already_warned.insert((program, reason)) {
                        terminal::warn(&format!("{program}: {reason}: {}", rejection.detail));
                    }
                }
            }
        }

        let rejections: Vec<String> =
            rejection_counts.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
        if tasks.is_empty() {
            let message = format!("no puzzle is left: {}", rejections.join(", "));
            return Err(bad_input(message, "fix the programs"));
        }
        if !rejections.is_empty() {
            terminal::note(&format!("rejected: {}", rejections.join(", ")));
        }
        Ok(tasks)
    }
}

fn family_help() -> String {
    let names: Vec<&str> = Family::ALL.iter().map(|family| family.name).collect();
    format!(
        "The families to cycle through (repeatable). The choices are {} \
         [default: all families that fit --grade and --max-side]",
        names.join(", ")
    )
}
