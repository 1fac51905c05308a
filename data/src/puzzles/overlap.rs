//! Finds the same task under another id, with its pairs reordered or edited, mirrored, turned or
//! recoloured.
//!
//! Each pair is reduced to a key that none of those changes. Two tasks overlap if the pairs that
//! they share say too much for chance, or if one is the other as a whole, however small.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use crate::files::Fingerprint;
use crate::puzzles::augment::Augmentation;
use crate::puzzles::grid::Grid;
use crate::puzzles::task::{Problem, Puzzle};

/// The evidence, in bits, that chance does not explain. One 5x5 input in two even colours has 27,
/// and one 3x3 input in three has 10.
const ENOUGH: f64 = 24.0;

/// A set of tasks, ready to be compared with others.
#[derive(Default)]
pub struct TaskIndex {
    ids: Vec<String>,
    by_pair: HashMap<u64, Vec<usize>>,
    by_whole: HashMap<u64, Vec<usize>>,
}

/// A task of the index that another one overlaps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overlap<'a> {
    pub id: &'a str,
    pub shared_pairs: usize,
}

impl TaskIndex {
    pub fn of<'a>(tasks: impl IntoIterator<Item = &'a Problem>) -> Self {
        let mut index = Self::default();
        tasks.into_iter().for_each(|task| index.add(task));
        index
    }

    pub fn add(&mut self, task: &Problem) {
        self.insert(&task.id, whole_key(&task.puzzle), pair_keys(task).into_keys());
    }

    /// All that an index needs of a task, as text: the key of the whole, and then each pair's.
    pub fn keys_of(task: &Problem) -> String {
        let keys = [whole_key(&task.puzzle)].into_iter().chain(pair_keys(task).into_keys());
        keys.map(|key| format!("{key:016x}")).collect::<Vec<_>>().join(" ")
    }

    /// Adds a task without an id, by its [`TaskIndex::keys_of`].
    pub fn add_keys(&mut self, keys: &str) {
        let mut keys = keys.split(' ').flat_map(|key| u64::from_str_radix(key, 16));
        if let Some(whole) = keys.next() {
            self.insert("", whole, keys);
        }
    }

    fn insert(&mut self, id: &str, whole: u64, pairs: impl Iterator<Item = u64>) {
        for key in pairs {
            self.by_pair.entry(key).or_default().push(self.ids.len());
        }
        self.by_whole.entry(whole).or_default().push(self.ids.len());
        self.ids.push(id.to_owned());
    }

    /// The tasks that `task` overlaps, in the order in which they were added.
    pub fn overlaps(&self, task: &Problem) -> Vec<Overlap<'_>> {
        self.each_overlap(task).collect()
    }

    /// The same one by one. The first few come at once, however many there are.
    pub fn each_overlap<'a>(
        &'a self,
        task: &Problem,
    ) -> impl Iterator<Item = Overlap<'a>> + use<'a> {
        let holders = |(key, bits)| Some((&self.by_pair.get(&key)?[..], bits));
        let mut pairs: Vec<(&[usize], f64)> =
            pair_keys(task).into_iter().filter_map(holders).collect();
        let twins = self.by_whole.get(&whole_key(&task.puzzle)).map_or(&[][..], Vec::as_slice);
        // The commonest pairs, as long as they are too little evidence together, name no candidate.
        pairs.sort_by_key(|(holders, _)| Reverse(holders.len()));
        let mut evidence = 0.0;
        let telling = pairs.iter().skip_while(|(_, bits)| {
            evidence += bits;
            evidence < ENOUGH
        });
        let mut lists: Vec<&[usize]> =
            telling.map(|(holders, _)| *holders).chain([twins]).collect();
        let candidates = std::iter::from_fn(move || {
            let next = *lists.iter().filter_map(|list| list.first()).min()?;
            lists.iter_mut().for_each(|list| *list = list.strip_prefix(&[next]).unwrap_or(list));
            Some(next)
        });
        candidates.filter_map(move |other| {
            let shared = pairs.iter().filter(|(holders, _)| holders.binary_search(&other).is_ok());
            let is_sure = shared.clone().map(|(_, bits)| bits).sum::<f64>() >= ENOUGH
                || twins.binary_search(&other).is_ok();
            is_sure.then(|| Overlap { id: &self.ids[other], shared_pairs: shared.count() })
        })
    }
}

/// The key of each pair whose output is known, and the evidence that sharing it is.
fn pair_keys(task: &Problem) -> BTreeMap<u64, f64> {
    let train = task.puzzle.train.iter().map(|pair| [&pair.input, &pair.output]);
    let test = task.puzzle.test_inputs.iter().zip(task.answers.iter().flatten());
    let key = |pair: [&Grid; 2]| {
        let keys = Augmentation::symmetries().map(|symmetry| relabel(&pair, &symmetry).0);
        (keys.into_iter().fold(u64::MAX, u64::min), evidence(pair))
    };
    train.chain(test.map(<[&Grid; 2]>::from)).map(key).collect()
}

/// One key for a puzzle under a single symmetry and a single recolouring, in any order of pairs.
fn whole_key(puzzle: &Puzzle) -> u64 {
    let train = puzzle.train.iter().map(|pair| vec![&pair.input, &pair.output]);
    let parts: Vec<Vec<&Grid>> =
        train.chain(puzzle.test_inputs.iter().map(|input| vec![input])).collect();
    let key = |symmetry| {
        let relabelled: Vec<_> = parts.iter().map(|grids| relabel(grids, &symmetry)).collect();
        // A colour is known by the label that it has in each part.
        let mut colours: [Vec<_>; 10] = std::array::from_fn(|colour| {
            relabelled.iter().map(|(key, labels)| (*key, labels[colour])).collect()
        });
        colours.iter_mut().for_each(|uses| uses.sort_unstable());
        colours.sort_unstable();
        let uses = colours.iter().flatten();
        hash(&Vec::from_iter(
            uses.flat_map(|(key, label)| key.to_le_bytes().into_iter().chain([*label])),
        ))
    };
    Augmentation::symmetries().map(key).into_iter().fold(u64::MAX, u64::min)
}

/// Numbers the colours from 1 as they first appear. Returns a hash of the result, and the numbers.
fn relabel(grids: &[&Grid], symmetry: &Augmentation) -> (u64, [u8; 10]) {
    let (mut labels, mut used, mut bytes) = ([0; 10], 0, Vec::new());
    for grid in grids.iter().map(|grid| symmetry.grid(grid)) {
        bytes.extend([grid.height() as u8, grid.width() as u8]);
        for &colour in grid.cells() {
            let label = &mut labels[usize::from(colour)];
            if *label == 0 {
                used += 1;
                *label = used;
            }
            bytes.push(*label);
        }
    }
    (hash(&bytes), labels)
}

/// The bits that it takes to lay out the input's cells, given how many there are of each colour
/// and not caring which colour is which. The output adds none, as a simple rule may settle it.
/// Size adds a quarter of a bit a cell: tasks seldom share a large grid, even a nearly empty one.
fn evidence([input, output]: [&Grid; 2]) -> f64 {
    let is_blank = |grid: &Grid| grid.cells().iter().all(|&colour| colour == grid.at(0, 0));
    if is_blank(input) && is_blank(output) {
        return 0.0;
    }
    let orders = |count: usize| (2..=count).map(|n| (n as f64).log2()).sum::<f64>();
    let mut counts = [0; 10];
    input.cells().iter().for_each(|&colour| counts[usize::from(colour)] += 1);
    let (cells, colours) = (input.cells().len(), counts.iter().filter(|count| **count > 0).count());
    orders(cells) - counts.map(orders).iter().sum::<f64>() - orders(colours) + cells as f64 / 4.0
}

/// Adapters store these keys, so the method is fixed.
fn hash(bytes: &[u8]) -> u64 {
    Fingerprint::default().add(bytes).number()
}
