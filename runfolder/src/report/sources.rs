//! Where a run's episodes lie: those of RL, of each evaluation and player, and of `distill`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Record, read_json};
use serde_json::Value;

use super::logs::{entries, finished_lines};
use super::reader::Usage;
use crate::layout::{PLAY, RESULT};

/// Episodes that the page lists under one name.
pub(super) struct Source {
    pub(super) name: String,
    /// Each with its step, if it has one.
    files: Vec<(PathBuf, Option<u64>)>,
    /// Only its episodes count, if one is named.
    player: Option<String>,
    pub(super) usage: Usage,
}

pub(super) fn sources(run: &Path, results: &[(PathBuf, Value)], last_step: u64) -> Vec<Source> {
    let single = |name: &str, file: PathBuf, player: Option<&str>| Source {
        name: name.to_owned(),
        files: Vec::from_iter(file.exists().then_some((file, None))),
        player: player.map(str::to_owned),
        usage: if name == "distill" { Usage::Sft } else { Usage::None },
    };
    let numbered = |path: PathBuf| {
        let name = path.file_name()?.to_str()?.strip_suffix(".jsonl")?;
        let step = name.strip_prefix("step-")?.parse().ok()?;
        Some((path, Some(step)))
    };
    let steps = entries(&run.join("rl/episodes")).into_iter().filter_map(numbered).collect();
    let mut sources = vec![Source {
        name: "rl".to_owned(),
        files: steps,
        player: None,
        usage: Usage::Rl { last_step },
    }];
    for (folder, result) in results {
        let own = folder.file_name().unwrap_or_default().to_string_lossy();
        let name = format!("eval {}", result["checkpoint"].as_str().unwrap_or(&own));
        sources.push(single(&name, folder.join("episodes.jsonl"), result["player"].as_str()));
    }
    for folder in entries(&run.join(PLAY)) {
        let name = format!("play {}", folder.file_name().unwrap_or_default().to_string_lossy());
        let result: Value = read_json(&folder.join(RESULT)).unwrap_or_default();
        sources.push(single(&name, folder.join("episodes.jsonl"), result["player"].as_str()));
    }
    sources.push(single("distill", run.join("traces.jsonl"), None));
    sources.push(single("distill misses", run.join("distill/misses.jsonl"), None));
    sources.retain(|source| !source.files.is_empty());
    sources
}

impl Source {
    pub(super) fn each(
        &self,
        mut take: impl FnMut(Record, Option<u64>) -> Result<()>,
    ) -> Result<()> {
        let counts = |record: &Record| {
            let is_by = |player| record.parse().ok().is_none_or(|line| line["player"] == player);
            self.player.as_deref().is_none_or(is_by)
        };
        self.files.iter().try_for_each(|(path, step)| {
            finished_lines(path)?.filter(counts).try_for_each(|record| take(record, *step))
        })
    }

    pub(super) fn stored_bytes(&self) -> u64 {
        self.files.iter().filter_map(|(path, _)| Some(path.metadata().ok()?.len())).sum()
    }

    pub(super) fn count(&self) -> Result<usize> {
        let mut count = 0;
        self.each(|_, _| {
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }
}
