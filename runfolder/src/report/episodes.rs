//! The episodes of the page: an index for its list and filters, and the episodes in small packs.
//! Of more than the page has room for, it takes an even sample.

use anyhow::Result;
use arc_data::files::Record;
use rayon::prelude::*;
use serde_json::{Value, json};

use super::logs::Omissions;
use super::page::{Packed, Page};
use super::reader::Reader;
use super::sources::Source;

/// A pack holds neighbours, which are mostly a group or the episodes of one task.
const PER_PACK: usize = 8;
const PACKS_PER_THREAD: usize = 4;

/// How much a page holds, or one source in it.
#[derive(Clone, Copy)]
pub struct Room {
    pub episodes: usize,
    pub bytes: usize,
}

/// Adds the packs to the page, and returns the index. Each source comes with its run's reader.
pub(super) fn pack(
    sources: &[(Source, &Reader)],
    room: Room,
    page: &mut Page,
    omissions: &mut Omissions,
) -> Result<Vec<Value>> {
    let counts = sources.iter().map(|(source, _)| source.count()).collect::<Result<Vec<_>>>()?;
    let shares = shares(&counts, room.episodes);

    // The smallest source goes first, so that the bytes which it leaves go to the larger ones.
    let mut order = Vec::from_iter(0..sources.len());
    order.sort_by_cached_key(|&place| sources[place].0.stored_bytes());
    let mut rows = vec![Vec::new(); sources.len()];
    let mut bytes_left = room.bytes;
    let mut left_out = 0;
    for (done, place) in order.into_iter().enumerate() {
        let (source, reader) = &sources[place];
        let room = Room { episodes: shares[place], bytes: bytes_left / (sources.len() - done) };
        let mut packer =
            Packer { source, place, reader, room, page, omissions, filled: Filled::default() };
        packer.take_evenly(counts[place])?;
        bytes_left -= packer.filled.bytes;
        left_out += counts[place] - packer.filled.kept;
        rows[place] = packer.filled.rows;
    }

    if left_out > 0 {
        let all: usize = counts.iter().sum();
        let kept = all - left_out;
        omissions.notes.push(format!("the page has a sample of {kept} of the {all} episodes"));
    }
    Ok(rows.concat())
}

/// How many of `count` episodes have been taken by the end of the first `seen`, if `share` are
/// taken in all.
fn due(seen: usize, count: usize, share: usize) -> usize {
    share.min((seen * share).div_ceil(count).next_multiple_of(PER_PACK))
}

/// Divides `most` evenly, and gives what a small source leaves to the larger ones.
fn shares(counts: &[usize], mut most: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..counts.len());
    order.sort_by_key(|&source| counts[source]);
    let mut shares = vec![0; counts.len()];
    for (done, source) in order.into_iter().enumerate() {
        shares[source] = counts[source].min(most / (counts.len() - done));
        most -= shares[source];
    }
    shares
}

/// A line of a source, with its step if it has one.
type Line = (Record, Option<u64>);

/// Packs one source's episodes.
struct Packer<'a, 'p> {
    source: &'a Source,
    /// The source's place among all, which sets the ids of its packs apart.
    place: usize,
    reader: &'a Reader,
    room: Room,
    page: &'a mut Page<'p>,
    omissions: &'a mut Omissions,
    filled: Filled,
}

#[derive(Default)]
struct Filled {
    /// The lines that were packed, whether or not their pack had room.
    offered: usize,
    kept: usize,
    bytes: usize,
    rows: Vec<Value>,
}

struct Pack {
    lines: usize,
    rows: Vec<Value>,
    episodes: Packed,
    /// Why each broken line cannot be read.
    broken: Vec<String>,
}

impl Packer<'_, '_> {
    fn take_evenly(&mut self, count: usize) -> Result<()> {
        let batch = PER_PACK * PACKS_PER_THREAD * rayon::current_num_threads();
        let mut waiting = Vec::new();
        let mut seen = 0;
        let mut taken = 0;
        self.source.each(|record, step| {
            let end_of_pack = count.min((seen / PER_PACK + 1) * PER_PACK);
            seen += 1;
            if seen <= count && taken < due(end_of_pack, count, self.room.episodes) {
                taken += 1;
                waiting.push((record, step));
            }
            if waiting.len() == batch {
                self.offer(&std::mem::take(&mut waiting))?;
            }
            Ok(())
        })?;
        self.offer(&waiting)
    }

    fn offer(&mut self, lines: &[Line]) -> Result<()> {
        let source = self.source;
        let reader = self.reader;
        let packs = lines.par_chunks(PER_PACK).map(|lines| Pack::of(lines, source, reader));
        for pack in packs.collect::<Result<Vec<_>>>()? {
            // The bytes are spent at an even pace, so that the last steps get as many as the first.
            let bytes_due = self.room.bytes / self.room.episodes * self.filled.offered;
            let has_room = self.filled.bytes + pack.episodes.bytes() <= self.room.bytes;
            let is_last = self.filled.offered + pack.lines == self.room.episodes;
            self.filled.offered += pack.lines;
            if has_room && (is_last || self.filled.bytes <= bytes_due) {
                self.keep(pack)?;
            }
        }
        Ok(())
    }

    fn keep(&mut self, pack: Pack) -> Result<()> {
        let id = format!("{}-{}", self.place, self.filled.offered);
        self.page.add(&format!("pack-{id}"), &pack.episodes)?;
        self.filled.kept += pack.lines;
        self.filled.bytes += pack.episodes.bytes();
        for (place, mut row) in pack.rows.into_iter().enumerate() {
            row["pack"] = json!(id);
            row["place"] = json!(place);
            self.filled.rows.push(row);
        }
        self.omissions.broken.extend(pack.broken);
        Ok(())
    }
}

impl Pack {
    fn of(lines: &[Line], source: &Source, reader: &Reader) -> Result<Self> {
        let mut rows = Vec::new();
        let mut episodes = Vec::new();
        let mut broken = Vec::new();
        for (record, step) in lines {
            match reader.read(record, source.usage, *step) {
                Ok((mut row, episode)) => {
                    row["source"] = json!(source.name);
                    row["step"] = json!(step);
                    rows.push(row);
                    episodes.push(episode);
                }
                Err(why) => broken.push(why),
            }
        }
        Ok(Self { lines: lines.len(), rows, episodes: Packed::of(&episodes.into())?, broken })
    }
}
