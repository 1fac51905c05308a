//! A run as one HTML file. It only reads the run folder and takes no lock, so the run may be live.

mod comparison;
mod episodes;
mod logs;
mod page;
mod reader;
mod sources;
mod summary;
mod verdict;

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_masking::ChatFormat;
use serde_json::{Value, json};

use self::logs::Omissions;
use self::page::Page;
use self::reader::Reader;
use self::sources::sources;
use self::summary::{differing_settings, names, summary};
use crate::layout::read_versioned;
use crate::manifest::MANIFEST;
use crate::progress::Progress;

pub use self::episodes::Room;
pub use self::reader::count_tool_calls;

/// Finds the chat format of a run's model, from the run and the model's name if it has one. If that
/// fails, the page shows no tokens of the run.
type FormatOf<'a> = dyn Fn(&Path, Option<&str>) -> Result<Option<ChatFormat>> + 'a;

pub struct Report<'a> {
    /// The page is named after the first.
    pub runs: &'a [PathBuf],
    pub room: Room,
    pub format_of: &'a FormatOf<'a>,
    pub progress: &'a Progress,
}

impl Report<'_> {
    pub fn write(&self, out: &Path) -> Result<()> {
        let runs: Vec<&Path> = self.runs.iter().map(AsRef::as_ref).collect();
        let mut omissions = Omissions::default();
        let mut summaries = Vec::new();
        let mut origins = Vec::new();
        for (run, name) in runs.iter().zip(names(&runs)) {
            let results = comparison::results(run)?;
            let mut summary = summary(run, &results, &mut omissions)?;
            let steps = summary["curves"]["rl"]["step"].as_array();
            let last_step = steps.and_then(|steps| steps.last()?.as_u64());
            let prefix = if runs.len() > 1 { format!("{name}: ") } else { String::new() };
            let mut sources = sources(run, &results, last_step.unwrap_or(0));
            sources.iter_mut().for_each(|source| source.name.insert_str(0, &prefix));
            if sources.is_empty() && summary["curves"] == json!({}) && summary["sets"] == json!([])
            {
                let message = format!("{} holds no metrics and no episodes", run.display());
                return Err(bad_input(message, "name the folder that a config has as `run.dir`"));
            }

            let model = model_of(run, &results)?;
            let format = (self.format_of)(run, model.as_deref()).unwrap_or_else(|error| {
                omissions.notes.push(format!("{prefix}tokens are not shown: {error:#}"));
                None
            });
            summary["name"] = name.into();
            summary["prefix"] = prefix.into();
            summary["model"] = model.into();
            summaries.push(summary);
            origins.push((sources, Reader::new(run, format)));
        }

        let (sources, readers): (Vec<_>, Vec<_>) = origins.into_iter().unzip();
        let mut read = Vec::new();
        for (sources, reader) in sources.into_iter().zip(&readers) {
            read.extend(sources.into_iter().map(|source| (source, reader)));
        }
        let mut page = Page::begin(out)?;
        let index = episodes::pack(&read, self.room, &mut page, &mut omissions)?;
        let notes = omissions.into_notes();
        notes.iter().for_each(|note| self.progress.warn(note));
        page.finish(&json!({
            "notes": notes,
            "runs": summaries,
            "settings": differing_settings(&runs),
            "episodes": index,
        }))
    }
}

/// The model that the run trains, or else the one that it has evaluated.
fn model_of(run: &Path, results: &[(PathBuf, Value)]) -> Result<Option<String>> {
    let manifest = run.join(MANIFEST);
    let manifest: Value = if manifest.exists() { read_versioned(&manifest)? } else { Value::Null };
    let evaluated = results
        .iter()
        .find_map(|(_, result)| result["student"].as_str().or(result["model"].as_str()));
    Ok(manifest["model"]["name"].as_str().or(evaluated).map(str::to_owned))
}
