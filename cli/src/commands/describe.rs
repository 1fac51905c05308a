use std::path::PathBuf;

use anyhow::Result;
use arc_data::puzzles::MAX_SIDE;
use arc_data::traces::TraceWriter;
use arc_envs::puzzles::generators::{MIN_SCENE_SIDE, MOST_PUZZLES, describe};
use clap::Args;

use super::options::{Force, OptionalConfig, within};
use crate::terminal;

#[derive(Args)]
pub(super) struct Describe {
    /// The file of traces to write: .jsonl or .parquet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    force: Force,
    /// How many scenes to make
    #[arg(long, default_value_t = 100, value_parser = within(1, MOST_PUZZLES))]
    count: usize,
    /// Another seed gives other scenes
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The longest side of a scene
    #[arg(long, default_value_t = 20, value_parser = within(MIN_SCENE_SIDE, MAX_SIDE))]
    max_side: usize,
    #[command(flatten)]
    config: OptionalConfig,
}

impl Describe {
    pub(super) fn run(&self) -> Result<()> {
        self.force.write("puzzles describe", &self.out, &[], || self.write())
    }

    fn write(&self) -> Result<()> {
        let harness = self.config.load()?.map(|config| config.harness).unwrap_or_default();
        let (mut out, record) = (TraceWriter::create(&self.out)?, harness.record());
        for number in 0..self.count {
            let mut scene = describe(self.seed, number, self.max_side, harness.grid_format);
            scene.metadata.insert("harness".to_owned(), record.clone());
            out.write(&scene)?;
        }
        out.finish()?;
        terminal::note(&format!("{}: {} scenes", self.out.display(), self.count));
        Ok(())
    }
}
