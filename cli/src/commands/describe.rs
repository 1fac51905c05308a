//! `arc-train puzzles describe`

use std::path::PathBuf;

use anyhow::Result;
use arc_data::puzzles::MAX_SIDE;
use arc_data::traces::TraceWriter;
use arc_envs::puzzles::generators::{MIN_SCENE_SIDE, MOST_PUZZLES, describe};
use clap::Args;

use super::config_args::OptionalConfig;
use super::output_file::Overwrite;
use super::parsers::within;
use crate::terminal;

#[derive(Args)]
pub(super) struct DescribeArgs {
    /// The .jsonl or .parquet file to write the traces to
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    overwrite: Overwrite,
    /// How many scenes to generate
    #[arg(long, default_value_t = 100, value_parser = within(1, MOST_PUZZLES))]
    count: usize,
    /// The random seed. Different seeds give different scenes
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The maximum height and width of a scene
    #[arg(long, default_value_t = 20, value_parser = within(MIN_SCENE_SIDE, MAX_SIDE))]
    max_side: usize,
    #[command(flatten)]
    config: OptionalConfig,
}

impl DescribeArgs {
    pub(super) fn run(&self) -> Result<()> {
        self.overwrite.guard("puzzles describe", &self.out, &[], || self.write())
    }

    fn write(&self) -> Result<()> {
        let harness = self.config.load()?.map(|config| config.harness).unwrap_or_default();
        let harness_record = harness.record();

        let mut writer = TraceWriter::create(&self.out)?;
        for number in 0..self.count {
            let mut scene = describe(self.seed, number, self.max_side, harness.grid_format);
            scene.metadata.insert("harness".to_owned(), harness_record.clone());
            writer.write(&scene)?;
        }
        writer.finish()?;

        terminal::note(&format!("{}: {} scenes", self.out.display(), self.count));
        Ok(())
    }
}
