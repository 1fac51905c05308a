//! The episodes of the page: an index for its list and filters, and the episodes in small packs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_files::{Record, read_json};
use arc_masking::ChatFormat;
use arc_puzzles::Catalog;
use rayon::prelude::*;
use serde_json::{Value, json};

use super::logs::{Omissions, entries, finished_lines};
use super::page::{Packed, Page};
use super::reader::{Reader, Usage};
use crate::layout::{PLAY, RESULT, TRAINED_TASKS};

const PER_PACK: usize = 32;
/// A sample takes runs of neighbours, which are mostly a group or the episodes of one task.
const NEIGHBOURS: usize = 8;

/// Episodes that the page lists under one name.
pub(super) struct Source {
    name: String,
    /// Each with its step, if it has one.
    files: Vec<(PathBuf, Option<u64>)>,
    /// Only its episodes count, if one is named.
    player: Option<String>,
    usage: Usage,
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
    fn each(&self, mut take: impl FnMut(Record, Option<u64>) -> Result<()>) -> Result<()> {
        let counts = |record: &Record| {
            let is_by = |player| record.parse().ok().is_none_or(|line| line["player"] == player);
            self.player.as_deref().is_none_or(is_by)
        };
        self.files.iter().try_for_each(|(path, step)| {
            finished_lines(path)?.filter(counts).try_for_each(|record| take(record, *step))
        })
    }

    fn count(&self) -> Result<usize> {
        let mut count = 0;
        self.each(|_, _| {
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }
}

/// Adds the packs to the page, and returns the index.
pub(super) fn pack(
    run: &Path,
    sources: &[Source],
    most: usize,
    format: Option<&ChatFormat>,
    page: &mut Page,
    omissions: &mut Omissions,
) -> Result<Vec<Value>> {
    let counts = sources.iter().map(Source::count).collect::<Result<Vec<_>>>()?;
    let all: usize = counts.iter().sum();
    if all > most {
        omissions.notes.push(format!("the page has a sample of {most} of the {all} episodes"));
    }
    // A teacher's traces hold no grids, but SFT has stored those of its tasks.
    let stored = run.join("sft").join(TRAINED_TASKS);
    let tasks = Catalog::default().problems(&stored.to_string_lossy()).unwrap_or_default();
    let tasks = tasks.into_iter().map(|task| (task.id.clone(), task)).collect();
    let mut packer =
        Packer { reader: Reader { format, tasks }, page, omissions, index: Vec::new() };
    for ((source, &count), share) in sources.iter().zip(&counts).zip(shares(&counts, most)) {
        let (mut waiting, mut place, mut taken) = (Vec::new(), 0, 0);
        source.each(|record, step| {
            let end_of_run = count.min((place / NEIGHBOURS + 1) * NEIGHBOURS);
            place += 1;
            if place <= count && taken < due(end_of_run, count, share) {
                taken += 1;
                waiting.push((record, step));
            }
            if waiting.len() == PER_PACK * rayon::current_num_threads() {
                packer.add(source, &std::mem::take(&mut waiting))?;
            }
            Ok(())
        })?;
        packer.add(source, &waiting)?;
    }
    Ok(packer.index)
}

/// How many of `count` episodes have been taken by the end of the first `seen`, if `share` are in all.
fn due(seen: usize, count: usize, share: usize) -> usize {
    share.min((seen * share).div_ceil(count).next_multiple_of(NEIGHBOURS))
}

/// Divides `most` evenly, and gives what a small source leaves to the larger ones.
fn shares(counts: &[usize], mut most: usize) -> Vec<usize> {
    let (mut order, mut shares) = (Vec::from_iter(0..counts.len()), vec![0; counts.len()]);
    order.sort_by_key(|&source| counts[source]);
    for (done, source) in order.into_iter().enumerate() {
        shares[source] = counts[source].min(most / (counts.len() - done));
        most -= shares[source];
    }
    shares
}

struct Packer<'a, 'p> {
    reader: Reader<'a>,
    page: &'a mut Page<'p>,
    omissions: &'a mut Omissions,
    index: Vec<Value>,
}

impl Packer<'_, '_> {
    fn add(&mut self, source: &Source, records: &[(Record, Option<u64>)]) -> Result<()> {
        let reader = &self.reader;
        let pack = |records: &[(Record, Option<u64>)]| {
            let (mut rows, mut episodes, mut broken) = (Vec::new(), Vec::new(), Vec::new());
            for (record, step) in records {
                match reader.read(record, source.usage, *step) {
                    Ok((mut row, episode)) => {
                        (row["source"], row["step"]) = (json!(source.name), json!(step));
                        rows.push(row);
                        episodes.push(episode);
                    }
                    Err(why) => broken.push(why),
                }
            }
            Ok((rows, Packed::of(&episodes.into())?, broken))
        };
        for (rows, packed, broken) in
            records.par_chunks(PER_PACK).map(pack).collect::<Result<Vec<_>>>()?
        {
            let first = self.index.len();
            if !rows.is_empty() {
                self.page.add(&format!("pack-{first}"), &packed)?;
            }
            for (place, mut row) in rows.into_iter().enumerate() {
                (row["pack"], row["place"]) = (first.into(), place.into());
                self.index.push(row);
            }
            self.omissions.broken.extend(broken);
        }
        Ok(())
    }
}
