//! Finds the same task under another id, even if its pairs are reordered or edited, or its grids
//! are mirrored, rotated or recoloured.
//!
//! Each pair is reduced to a key that is the same under all symmetries and recolourings. Two tasks
//! overlap in either of two cases:
//!
//! - The pairs that they share carry too much information to be shared by chance.
//! - One puzzle is an augmented copy of the whole other puzzle, however small the puzzles are.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::puzzles::overlap_keys::{pair_keys, puzzle_key};
use crate::puzzles::task::Problem;

/// The evidence, in bits, from which shared pairs are not put down to chance. One 5x5 input with
/// two equally frequent colours has 27 bits, and one 3x3 input with three colours has 10.
const MIN_EVIDENCE_BITS: f64 = 24.0;

/// A set of tasks, indexed so that other tasks can be checked for overlap with them.
#[derive(Default)]
pub struct TaskIndex {
    /// The id of each task. The maps below refer to a task by its position in this list.
    ids: Vec<String>,
    /// For each pair key, the tasks that have the pair, in ascending order.
    by_pair: HashMap<u64, Vec<usize>>,
    /// For each puzzle key, the tasks that have the puzzle, in ascending order.
    by_puzzle: HashMap<u64, Vec<usize>>,
}

/// A task of the index that overlaps the task being checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overlap<'a> {
    /// The id of the indexed task.
    pub id: &'a str,
    pub shared_pairs: usize,
}

/// A pair of the task being checked that also occurs in the index.
struct SharedPair<'a> {
    /// The indexed tasks that have the pair, in ascending order.
    tasks: &'a [usize],
    evidence_bits: f64,
}

impl TaskIndex {
    pub fn of<'a>(tasks: impl IntoIterator<Item = &'a Problem>) -> Self {
        let mut index = Self::default();
        for task in tasks {
            index.add(task);
        }
        index
    }

    pub fn add(&mut self, task: &Problem) {
        self.insert(&task.id, puzzle_key(&task.puzzle), pair_keys(task).into_keys());
    }

    /// All that an index needs to know of a task, as text that can be stored: the puzzle's key and
    /// then each pair's key, in hexadecimal and separated by spaces.
    pub fn keys_of(task: &Problem) -> String {
        let mut keys = vec![puzzle_key(&task.puzzle)];
        keys.extend(pair_keys(task).into_keys());

        let words: Vec<String> = keys.iter().map(|key| format!("{key:016x}")).collect();
        words.join(" ")
    }

    /// Adds a task from the text that [`TaskIndex::keys_of`] gave. The task gets an empty id.
    pub fn add_keys(&mut self, keys: &str) {
        let mut keys = keys.split(' ').filter_map(|key| u64::from_str_radix(key, 16).ok());
        if let Some(puzzle_key) = keys.next() {
            self.insert("", puzzle_key, keys);
        }
    }

    fn insert(&mut self, id: &str, puzzle_key: u64, pair_keys: impl Iterator<Item = u64>) {
        let position = self.ids.len();
        self.ids.push(id.to_owned());

        self.by_puzzle.entry(puzzle_key).or_default().push(position);
        for key in pair_keys {
            self.by_pair.entry(key).or_default().push(position);
        }
    }

    /// The indexed tasks that overlap `task`, in the order in which they were added.
    pub fn overlaps(&self, task: &Problem) -> Vec<Overlap<'_>> {
        self.each_overlap(task).collect()
    }

    /// The lazy form of [`TaskIndex::overlaps`]. Taking the first few overlaps is fast, however
    /// many there are in all.
    pub fn each_overlap<'a>(
        &'a self,
        task: &Problem,
    ) -> impl Iterator<Item = Overlap<'a>> + use<'a> {
        let pairs = self.shared_pairs(task);
        let copies = self.by_puzzle.get(&puzzle_key(&task.puzzle)).map_or(&[][..], Vec::as_slice);

        let mut candidate_lists = candidate_lists(&pairs);
        candidate_lists.push(copies);

        sorted_union(candidate_lists).filter_map(move |candidate| {
            let mut shared_pairs = 0;
            let mut evidence_bits = 0.0;
            for pair in &pairs {
                if pair.tasks.binary_search(&candidate).is_ok() {
                    shared_pairs += 1;
                    evidence_bits += pair.evidence_bits;
                }
            }

            let overlaps =
                evidence_bits >= MIN_EVIDENCE_BITS || copies.binary_search(&candidate).is_ok();
            overlaps.then(|| Overlap { id: &self.ids[candidate], shared_pairs })
        })
    }

    /// The pairs of `task` that occur in the index, with the most common pair first.
    fn shared_pairs(&self, task: &Problem) -> Vec<SharedPair<'_>> {
        let mut pairs = Vec::new();
        for (key, evidence_bits) in pair_keys(task) {
            if let Some(tasks) = self.by_pair.get(&key) {
                pairs.push(SharedPair { tasks, evidence_bits });
            }
        }
        pairs.sort_by_key(|pair| Reverse(pair.tasks.len()));
        pairs
    }
}

/// Lists of tasks that together contain every task with enough evidence from `pairs`.
///
/// The most common pairs come first in `pairs` and have the longest lists. Their lists are left out
/// as long as their total evidence is too little: an overlapping task must also have a later pair.
fn candidate_lists<'a>(pairs: &[SharedPair<'a>]) -> Vec<&'a [usize]> {
    let mut evidence_bits = 0.0;
    for (position, pair) in pairs.iter().enumerate() {
        evidence_bits += pair.evidence_bits;
        if evidence_bits >= MIN_EVIDENCE_BITS {
            return pairs[position..].iter().map(|pair| pair.tasks).collect();
        }
    }
    Vec::new()
}

/// Lazily merges ascending lists into one ascending sequence without duplicates.
fn sorted_union(mut lists: Vec<&[usize]>) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let smallest = *lists.iter().filter_map(|list| list.first()).min()?;
        for list in &mut lists {
            if list.first() == Some(&smallest) {
                *list = &list[1..];
            }
        }
        Some(smallest)
    })
}
