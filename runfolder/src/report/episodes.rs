//! Puts episodes into the page: an index for its list and filters, and the episodes themselves in
//! small compressed packs. If there are more than the page has room for, it gets an even sample.

use anyhow::Result;
use rayon::prelude::*;
use serde_json::{Value, json};

use super::logs::Omissions;
use super::page::{EncodedJson, Page};
use super::reader::{EpisodeReader, ShownEpisode};
use super::sources::{Source, StoredEpisode};

/// A pack holds consecutive episodes, which are mostly a group or the episodes of one task.
const EPISODES_PER_PACK: usize = 8;
const PACKS_PER_THREAD: usize = 4;

/// The limit on what a page holds, or on what one source may put into it.
#[derive(Clone, Copy)]
pub struct Room {
    pub episodes: usize,
    pub bytes: usize,
}

/// A source, with the reader of the run that it belongs to.
#[derive(Clone, Copy)]
pub(super) struct ReadableSource<'a> {
    pub(super) source: &'a Source,
    pub(super) reader: &'a EpisodeReader,
}

/// Adds the packs to the page, and returns the index.
pub(super) fn add_episodes(
    sources: &[ReadableSource],
    room: Room,
    page: &mut Page,
    omissions: &mut Omissions,
) -> Result<Vec<Value>> {
    let counts: Vec<usize> =
        sources.iter().map(|each| each.source.count_episodes()).collect::<Result<_>>()?;
    let quotas = fair_quotas(&counts, room.episodes);

    // The smallest source goes first, so that the bytes which it leaves go to the larger ones.
    let mut smallest_first: Vec<usize> = (0..sources.len()).collect();
    smallest_first.sort_by_cached_key(|&index| sources[index].source.stored_bytes());

    let mut rows_by_source = vec![Vec::new(); sources.len()];
    let mut bytes_left = room.bytes;
    let mut kept = 0;
    for (sources_done, source_index) in smallest_first.into_iter().enumerate() {
        let sources_left = sources.len() - sources_done;
        let mut packer = Packer {
            input: sources[source_index],
            source_index,
            room: Room { episodes: quotas[source_index], bytes: bytes_left / sources_left },
            page,
            omissions,
            tally: Tally::default(),
        };
        packer.pack_even_sample(counts[source_index])?;

        bytes_left -= packer.tally.bytes;
        kept += packer.tally.kept;
        rows_by_source[source_index] = packer.tally.index_rows;
    }

    let total: usize = counts.iter().sum();
    if kept < total {
        omissions.notes.push(format!("the page has a sample of {kept} of the {total} episodes"));
    }
    Ok(rows_by_source.concat())
}

/// Divides `total` evenly among sources with these numbers of episodes. What a small source cannot
/// use goes to the larger ones.
fn fair_quotas(counts: &[usize], total: usize) -> Vec<usize> {
    let mut smallest_first: Vec<usize> = (0..counts.len()).collect();
    smallest_first.sort_by_key(|&index| counts[index]);

    let mut quotas = vec![0; counts.len()];
    let mut left = total;
    for (sources_done, index) in smallest_first.into_iter().enumerate() {
        let sources_left = counts.len() - sources_done;
        quotas[index] = counts[index].min(left / sources_left);
        left -= quotas[index];
    }
    quotas
}

/// How many episodes an even sample should have after the first `seen`, if it takes `quota` of
/// `count` in all. The number is rounded up to whole packs.
fn sample_size_after(seen: usize, count: usize, quota: usize) -> usize {
    let proportional = (seen * quota).div_ceil(count);
    proportional.next_multiple_of(EPISODES_PER_PACK).min(quota)
}

/// Packs one source's episodes.
struct Packer<'a, 'p> {
    input: ReadableSource<'a>,
    /// Makes the ids of this source's packs unique in the page.
    source_index: usize,
    room: Room,
    page: &'a mut Page<'p>,
    omissions: &'a mut Omissions,
    tally: Tally,
}

/// What a [`Packer`] has done so far.
#[derive(Default)]
struct Tally {
    /// The episodes that were packed, whether or not the page had room for their pack.
    offered: usize,
    /// The episodes in the packs that went into the page.
    kept: usize,
    bytes: usize,
    index_rows: Vec<Value>,
}

impl Packer<'_, '_> {
    /// Samples from the source's first `count` episodes. A live run may have added more by now.
    fn pack_even_sample(&mut self, count: usize) -> Result<()> {
        let batch_size = EPISODES_PER_PACK * PACKS_PER_THREAD * rayon::current_num_threads();
        let mut batch = Vec::new();
        let mut seen: usize = 0;
        let mut taken = 0;

        let source = self.input.source;
        source.for_each_episode(|episode| {
            seen += 1;
            let end_of_pack = count.min(seen.next_multiple_of(EPISODES_PER_PACK));
            if seen <= count && taken < sample_size_after(end_of_pack, count, self.room.episodes) {
                taken += 1;
                batch.push(episode);
            }
            if batch.len() == batch_size {
                self.offer(&batch)?;
                batch.clear();
            }
            Ok(())
        })?;
        self.offer(&batch)
    }

    /// Compresses `episodes` in parallel, and keeps the packs that the page has room for.
    fn offer(&mut self, episodes: &[StoredEpisode]) -> Result<()> {
        let input = self.input;
        let packs: Vec<Pack> = episodes
            .par_chunks(EPISODES_PER_PACK)
            .map(|chunk| Pack::new(chunk, input))
            .collect::<Result<_>>()?;

        for pack in packs {
            let fits = self.tally.bytes + pack.content.size() <= self.room.bytes;
            // The bytes are spent at an even pace, so that the last steps get as many as the first.
            let bytes_per_episode = self.room.bytes / self.room.episodes;
            let is_on_pace = self.tally.bytes <= bytes_per_episode * self.tally.offered;

            self.tally.offered += pack.line_count;
            let is_last = self.tally.offered == self.room.episodes;
            if fits && (is_on_pace || is_last) {
                self.keep(pack)?;
            }
        }
        Ok(())
    }

    fn keep(&mut self, pack: Pack) -> Result<()> {
        let id = format!("{}-{}", self.source_index, self.tally.offered);
        self.page.add(&format!("pack-{id}"), &pack.content)?;
        self.tally.kept += pack.line_count;
        self.tally.bytes += pack.content.size();

        for (place_in_pack, mut row) in pack.index_rows.into_iter().enumerate() {
            row["pack"] = json!(id);
            row["place"] = json!(place_in_pack);
            self.tally.index_rows.push(row);
        }
        self.omissions.broken_lines.extend(pack.broken_lines);
        Ok(())
    }
}

/// A few episodes that are compressed together.
struct Pack {
    /// The number of stored lines, including the broken ones.
    line_count: usize,
    index_rows: Vec<Value>,
    content: EncodedJson,
    /// Why each broken line cannot be read.
    broken_lines: Vec<String>,
}

impl Pack {
    fn new(stored: &[StoredEpisode], input: ReadableSource) -> Result<Self> {
        let mut index_rows = Vec::new();
        let mut episodes = Vec::new();
        let mut broken_lines = Vec::new();
        for StoredEpisode { record, step } in stored {
            match input.reader.read(record, input.source.usage, *step) {
                Ok(ShownEpisode { mut index_row, details }) => {
                    index_row["source"] = json!(input.source.name);
                    index_row["step"] = json!(step);
                    index_rows.push(index_row);
                    episodes.push(details);
                }
                Err(fault) => broken_lines.push(fault),
            }
        }

        let content = EncodedJson::new(&episodes.into())?;
        Ok(Self { line_count: stored.len(), index_rows, content, broken_lines })
    }
}
