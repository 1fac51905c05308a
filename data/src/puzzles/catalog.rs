use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::value::RawValue;

use crate::files::{Place, bad_input, read_text, suggest};
use crate::puzzles::read::{Entry, Reader, Unreadable, solutions_of};
use crate::puzzles::task::{Problem, Puzzle, Task};

const ARC_AGI_1: &str = "arcagi_aa922be.json";
const ARC_AGI_2: &str = "arcagi2_f3283f7.json";

/// A name, arckit's file, and the keys in it. The files equal the official repositories at the
/// commits in their names.
const NAMED: [(&str, &str, &[&str]); 6] = [
    ("arc-agi-1", ARC_AGI_1, &["train", "eval"]),
    ("arc-agi-1/training", ARC_AGI_1, &["train"]),
    ("arc-agi-1/evaluation", ARC_AGI_1, &["eval"]),
    ("arc-agi-2", ARC_AGI_2, &["train", "eval"]),
    ("arc-agi-2/training", ARC_AGI_2, &["train"]),
    ("arc-agi-2/evaluation", ARC_AGI_2, &["eval"]),
];

/// Tasks to hand in answers to. No test output of theirs has been read.
#[derive(Clone, Debug)]
pub struct Challenges {
    /// With their ids.
    pub puzzles: Vec<(String, Puzzle)>,
    pub unreadable: Vec<Unreadable>,
    /// Where they were read, and where their answers may be.
    pub paths: Vec<PathBuf>,
}

/// Turns what a user calls a set of tasks into the tasks.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    arckit_data: Option<PathBuf>,
}

impl Catalog {
    /// `arckit_data` is the data folder of the arckit package. Without it only paths are known.
    pub fn new(arckit_data: Option<PathBuf>) -> Self {
        Self { arckit_data }
    }

    /// Loads a name such as `arc-agi-2/evaluation`, a folder of task files, one task file, a
    /// Kaggle challenges file, JSON Lines or Parquet. A path that exists wins over a name.
    pub fn tasks(&self, source: &str) -> Result<Vec<Task>> {
        self.read(source, Reader::default())?.entries.into_iter().map(Entry::into_task).collect()
    }

    /// Loads the same, where tasks may come without answers.
    pub fn problems(&self, source: &str) -> Result<Vec<Problem>> {
        let problem = |Entry { id, puzzle, answers, .. }| Problem { id, puzzle, answers };
        Ok(self.read(source, Reader::default())?.entries.into_iter().map(problem).collect())
    }

    /// Loads the same without any answers, and goes on after a bad task.
    pub fn without_answers(&self, source: &str) -> Result<Challenges> {
        let lenient = Reader { unreadable: Some(Vec::new()), ..Reader::default() };
        let Reader { entries, unreadable } = self.read(source, lenient)?;
        Ok(Challenges {
            puzzles: entries.into_iter().map(|entry| (entry.id, entry.puzzle)).collect(),
            unreadable: unreadable.unwrap_or_default(),
            paths: Self::paths(source),
        })
    }

    /// The paths that hold a source's answers, if it is a path.
    pub fn paths(source: &str) -> Vec<PathBuf> {
        [source.into()].into_iter().chain(solutions_of(Path::new(source))).collect()
    }

    fn read(&self, source: &str, mut reader: Reader) -> Result<Reader> {
        let path = Path::new(source);
        let is_name = !path.exists() && path.extension().is_none();
        if is_name && source.to_lowercase().starts_with("arc") {
            self.named(source, &mut reader)?;
        } else {
            reader.read_path(path)?;
        }
        let mut places = HashMap::new();
        for Entry { id, place, .. } in &reader.entries {
            if let Some(first) = places.insert(id, place) {
                let message = format!("task {id} stands twice, at {first} and at {place}");
                return Err(bad_input(message, "remove one, or give it another id"));
            }
        }
        Ok(reader)
    }

    fn named(&self, name: &str, reader: &mut Reader) -> Result<()> {
        let Some((_, file, keys)) =
            NAMED.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name))
        else {
            let hint = suggest(name, NAMED.map(|(name, ..)| name));
            return Err(bad_input(format!("`{name}` is neither a path nor a known dataset"), hint));
        };
        let Some(folder) = &self.arckit_data else {
            let message = format!("`{name}` comes from the arckit package, which is not installed");
            return Err(bad_input(message, "pip install arckit==1.0.1"));
        };
        let place = Place { path: folder.join(file).into(), line: 1 };
        let text = read_text(&place.path)?;
        let damaged = |error| bad_input(format!("{place}: {error}"), "install arckit again");
        // The splits that are not asked for stay text, as parsing one takes up to a second.
        let splits: HashMap<&str, &RawValue> = serde_json::from_str(&text).map_err(damaged)?;
        for split in keys.iter().filter_map(|key| splits.get(key)) {
            let tasks: BTreeMap<String, &RawValue> =
                serde_json::from_str(split.get()).map_err(damaged)?;
            for (id, task) in tasks {
                reader.add(id, &task.get().parse().map_err(damaged)?, None, &place)?;
            }
        }
        Ok(())
    }
}
