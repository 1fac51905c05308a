//! A run as one HTML file. It only reads the run folder and takes no lock, so the run may be live.

mod comparison;
mod episodes;
mod logs;
mod page;
mod reader;

use std::path::Path;

use anyhow::Result;
use arc_files::bad_input;
use arc_masking::ChatFormat;
use arc_setup::Progress;
use serde_json::{Map, Value, json};

use self::logs::{Omissions, columns};
use self::page::Page;
pub use self::reader::{calls_in, segments_in};
use crate::layout::{STAGES, read_versioned};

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
    pub fn write(mut self, out: &Path) -> Result<()> {
        let manifest = self.run.join("manifest.json");
        let manifest: Value =
            if manifest.exists() { read_versioned(&manifest)? } else { Value::Null };
        let results = comparison::results(self.run)?;
        let mut omissions = Omissions::default();
        let mut curves = Map::new();
        for stage in STAGES {
            let path = self.run.join(stage).join("metrics.jsonl");
            if path.exists() {
                curves.insert(stage.to_owned(), columns(&path, &mut omissions)?);
            }
        }
        let last_step =
            curves.get("rl").and_then(|columns| columns["step"].as_array()?.last()?.as_u64());
        let sources = episodes::sources(self.run, &results, last_step.unwrap_or(0));
        if curves.is_empty() && sources.is_empty() && results.is_empty() {
            let message = format!("{} holds no metrics and no episodes", self.run.display());
            return Err(bad_input(message, "name the folder that a config has as `run.dir`"));
        }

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
        let folder = self.run.canonicalize().unwrap_or_default();
        page.finish(&json!({
            "name": folder.file_name().unwrap_or_default().to_string_lossy(),
            "model": model,
            "notes": notes,
            "curves": curves,
            "sets": comparison::by_set(&results),
            "episodes": index,
        }))
    }
}
