//! Writes one or more runs as a single HTML file. This only reads a run's folder and takes no lock,
//! so the run may still be training.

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

use self::comparison::{Evaluation, evaluations};
use self::episodes::{ReadableSource, add_episodes};
use self::logs::Omissions;
use self::page::Page;
use self::reader::EpisodeReader;
use self::sources::{Source, find_sources};
use self::summary::{differing_settings, run_names, summarize};
use crate::layout::read_versioned;
use crate::manifest::MANIFEST;
use crate::progress::Progress;

pub use self::episodes::Room;
pub use self::reader::count_tool_calls;

/// Finds the chat format of a run's model, given the run's folder and the model's name if that is
/// known. If this fails, the page shows no tokens of the run.
type FormatOf<'a> = dyn Fn(&Path, Option<&str>) -> Result<Option<ChatFormat>> + 'a;

pub struct Report<'a> {
    /// The run folders. The page is named after the first.
    pub runs: &'a [PathBuf],
    pub room: Room,
    pub format_of: &'a FormatOf<'a>,
    pub progress: &'a Progress,
}

/// What the page takes from one run.
struct RunContent {
    summary: Value,
    sources: Vec<Source>,
    reader: EpisodeReader,
}

impl Report<'_> {
    pub fn write(&self, out: &Path) -> Result<()> {
        let runs: Vec<&Path> = self.runs.iter().map(AsRef::as_ref).collect();
        let mut omissions = Omissions::default();
        let mut contents = Vec::new();
        for (run, name) in runs.iter().zip(run_names(&runs)) {
            contents.push(self.read_run(run, name, &mut omissions)?);
        }

        let mut all_sources = Vec::new();
        for RunContent { sources, reader, .. } in &contents {
            all_sources.extend(sources.iter().map(|source| ReadableSource { source, reader }));
        }
        let mut page = Page::begin(out)?;
        let index = add_episodes(&all_sources, self.room, &mut page, &mut omissions)?;

        let notes = omissions.into_notes();
        for note in &notes {
            self.progress.warn(note);
        }

        let summaries: Vec<&Value> = contents.iter().map(|content| &content.summary).collect();
        page.finish(&json!({
            "notes": notes,
            "runs": summaries,
            "settings": differing_settings(&runs),
            "episodes": index,
        }))
    }

    fn read_run(&self, run: &Path, name: String, omissions: &mut Omissions) -> Result<RunContent> {
        let evaluations = evaluations(run)?;
        let mut summary = summarize(run, &evaluations, omissions)?;

        let rl_steps = summary["curves"]["rl"]["step"].as_array();
        let last_rl_step = rl_steps.and_then(|steps| steps.last()?.as_u64()).unwrap_or(0);
        let mut sources = find_sources(run, &evaluations, last_rl_step);
        if sources.is_empty() && summary["curves"] == json!({}) && summary["sets"] == json!([]) {
            let message = format!("{} holds no metrics and no episodes", run.display());
            return Err(bad_input(message, "name the folder that a config has as `run.dir`"));
        }

        // With several runs, each source and note says which run it belongs to.
        let prefix = if self.runs.len() > 1 { format!("{name}: ") } else { String::new() };
        for source in &mut sources {
            source.name.insert_str(0, &prefix);
        }

        let model = model_name(run, &evaluations)?;
        let format = (self.format_of)(run, model.as_deref()).unwrap_or_else(|error| {
            omissions.notes.push(format!("{prefix}tokens are not shown: {error:#}"));
            None
        });

        summary["name"] = name.into();
        summary["prefix"] = prefix.into();
        summary["model"] = model.into();
        Ok(RunContent { summary, sources, reader: EpisodeReader::new(run, format) })
    }
}

/// The model that the run trains, or else the one that it has evaluated.
fn model_name(run: &Path, evaluations: &[Evaluation]) -> Result<Option<String>> {
    let path = run.join(MANIFEST);
    let manifest: Value = if path.exists() { read_versioned(&path)? } else { Value::Null };
    let trained = manifest["model"]["name"].as_str();

    // In a teacher's result, `model` is the teacher, and the run's own model is the `student`.
    let evaluated = evaluations.iter().find_map(|Evaluation { result, .. }| {
        result["student"].as_str().or(result["model"].as_str())
    });
    Ok(trained.or(evaluated).map(str::to_owned))
}
