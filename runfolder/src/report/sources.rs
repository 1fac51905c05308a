//! Finds a run's stored episodes: those of RL, of each evaluation and player, and of `distill`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Record, read_json};
use serde_json::Value;

use super::comparison::Evaluation;
use super::logs::{finished_lines, visible_entries};
use super::reader::Usage;
use crate::layout::{PLAY, RESULT};

/// Episodes that the page lists under one name.
pub(super) struct Source {
    pub(super) name: String,
    files: Vec<EpisodeFile>,
    /// If a player is named, only that player's episodes count. A file may also hold others.
    player: Option<String>,
    pub(super) usage: Usage,
}

struct EpisodeFile {
    path: PathBuf,
    /// The RL step that the episodes were played for.
    step: Option<u64>,
}

/// One line of a source, not yet parsed.
pub(super) struct StoredEpisode {
    pub(super) record: Record,
    /// The RL step that the episode was played for.
    pub(super) step: Option<u64>,
}

/// The sources of a run that have any files. `last_rl_step` is the last step that RL has finished.
pub(super) fn find_sources(
    run: &Path,
    evaluations: &[Evaluation],
    last_rl_step: u64,
) -> Vec<Source> {
    let mut sources = vec![Source::of_rl(run, last_rl_step)];

    for Evaluation { folder, result } in evaluations {
        let folder_name = folder.file_name().unwrap_or_default().to_string_lossy();
        let checkpoint = result["checkpoint"].as_str().unwrap_or(&folder_name);
        sources.push(Source::of_player(&format!("eval {checkpoint}"), folder, result));
    }
    for folder in visible_entries(&run.join(PLAY)) {
        let folder_name = folder.file_name().unwrap_or_default().to_string_lossy();
        let result: Value = read_json(&folder.join(RESULT)).unwrap_or_default();
        sources.push(Source::of_player(&format!("play {folder_name}"), &folder, &result));
    }

    sources.push(Source::of_file("distill", run.join("traces.jsonl"), Usage::Sft));
    let misses = run.join("distill/misses.jsonl");
    sources.push(Source::of_file("distill misses", misses, Usage::NotTrained));

    sources.retain(|source| !source.files.is_empty());
    sources
}

impl Source {
    fn of_rl(run: &Path, last_step: u64) -> Self {
        let with_step = |path: PathBuf| {
            let stem = path.file_name()?.to_str()?.strip_suffix(".jsonl")?;
            let step = stem.strip_prefix("step-")?.parse().ok()?;
            Some(EpisodeFile { path, step: Some(step) })
        };
        let entries = visible_entries(&run.join("rl/episodes"));
        let files = entries.into_iter().filter_map(with_step).collect();
        Self { name: "rl".to_owned(), files, player: None, usage: Usage::Rl { last_step } }
    }

    /// The episodes in a folder of `eval` or `play`, by the player that its `result` names.
    fn of_player(name: &str, folder: &Path, result: &Value) -> Self {
        let player = result["player"].as_str().map(str::to_owned);
        Self { player, ..Self::of_file(name, folder.join("episodes.jsonl"), Usage::NotTrained) }
    }

    fn of_file(name: &str, path: PathBuf, usage: Usage) -> Self {
        let files = if path.exists() { vec![EpisodeFile { path, step: None }] } else { Vec::new() };
        Self { name: name.to_owned(), files, player: None, usage }
    }

    pub(super) fn for_each_episode(
        &self,
        mut visit: impl FnMut(StoredEpisode) -> Result<()>,
    ) -> Result<()> {
        for file in &self.files {
            for record in finished_lines(&file.path)? {
                if self.includes(&record) {
                    visit(StoredEpisode { record, step: file.step })?;
                }
            }
        }
        Ok(())
    }

    /// A broken line is included whoever played it, so that it is reported.
    fn includes(&self, record: &Record) -> bool {
        let Some(player) = &self.player else { return true };
        let Ok(episode) = record.parse() else { return true };
        episode["player"] == *player
    }

    pub(super) fn stored_bytes(&self) -> u64 {
        self.files.iter().filter_map(|file| file.path.metadata().ok()).map(|file| file.len()).sum()
    }

    pub(super) fn count_episodes(&self) -> Result<usize> {
        let mut count = 0;
        self.for_each_episode(|_| {
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }
}
