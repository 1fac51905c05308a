//! A run as one HTML file. It only reads the run folder and takes no lock, so the run may be live.

mod comparison;
mod episodes;
mod logs;
mod page;
mod reader;
mod summary;

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::bad_input;
use arc_masking::ChatFormat;
use arc_setup::Progress;
use serde_json::{Value, json};

use self::logs::Omissions;
use self::page::Page;
pub use self::reader::{calls_in, segments_in};
use self::summary::{differing_settings, names, summary};
use crate::layout::read_versioned;

pub struct Report<'a> {
    pub run: &'a Path,
    /// The most episodes in the page. Of more, it takes an even sample.
    pub max_episodes: usize,
    pub format: Option<ChatFormat>,
    /// Else finds that of the model which the run names. If it fails, the page shows no tokens.
    pub format_of: &'a dyn Fn(&str) -> Result<ChatFormat>,
    pub progress: &'a Progress,
}

impl Report<'_> {
    pub fn write(self, out: &Path) -> Result<()> {
        self.write_with(&[], out)
    }

    /// The same, with the curves and scores of other runs, and the settings in which they differ.
    pub fn write_with(mut self, others: &[PathBuf], out: &Path) -> Result<()> {
        let manifest = self.run.join("manifest.json");
        let manifest: Value =
            if manifest.exists() { read_versioned(&manifest)? } else { Value::Null };
        let results = comparison::results(self.run)?;
        let mut omissions = Omissions::default();
        let runs: Vec<&Path> =
            [self.run].into_iter().chain(others.iter().map(AsRef::as_ref)).collect();
        let mut summaries = Vec::new();
        for (run, name) in runs.iter().zip(names(&runs)) {
            let mut summary = summary(run, &mut omissions)?;
            let is_empty = summary["curves"] == json!({}) && summary["sets"] == json!([]);
            if is_empty && episodes::sources(run, &comparison::results(run)?, 0).is_empty() {
                let message = format!("{} holds no metrics and no episodes", run.display());
                return Err(bad_input(message, "name the folder that a config has as `run.dir`"));
            }
            summary["name"] = name.into();
            summaries.push(summary);
        }
        let steps = summaries[0]["curves"]["rl"]["step"].as_array();
        let last_step = steps.and_then(|steps| steps.last()?.as_u64());
        let sources = episodes::sources(self.run, &results, last_step.unwrap_or(0));

        let evaluated = results
            .iter()
            .find_map(|(_, result)| result["student"].as_str().or(result["model"].as_str()));
        let model = manifest["model"]["name"].as_str().or(evaluated);
        let format = self.format.take().map(Ok).or_else(|| model.map(self.format_of));
        let format = format.transpose().unwrap_or_else(|error| {
            omissions.notes.push(format!("tokens are not shown: {error:#}"));
            None
        });
        let mut page = Page::begin(out)?;
        let (most, format) = (self.max_episodes, format.as_ref());
        let index = episodes::pack(self.run, &sources, most, format, &mut page, &mut omissions)?;
        let notes = omissions.into_notes();
        notes.iter().for_each(|note| self.progress.warn(note));
        page.finish(&json!({
            "model": model,
            "notes": notes,
            "runs": summaries,
            "settings": differing_settings(&runs),
            "episodes": index,
        }))
    }
}
