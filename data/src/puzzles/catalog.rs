//! Loads the tasks that a user names: a published dataset by its name, or a file or folder.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::value::RawValue;

use crate::files::{Place, bad_input, read_text, suggest};
use crate::puzzles::read::{Entry, Mode, Reader, Unreadable, solutions_file_of};
use crate::puzzles::task::{Problem, Puzzle, PuzzleTask};

// The data files of the arckit package. Each file equals the official repository at the commit in
// the file's name.
const ARC_AGI_1: &str = "arcagi_aa922be.json";
const ARC_AGI_2: &str = "arcagi2_f3283f7.json";

/// A dataset that users can ask for by name.
struct NamedDataset {
    name: &'static str,
    /// The file in arckit's data folder.
    file: &'static str,
    /// The top-level keys of the file that hold the dataset's tasks.
    splits: &'static [&'static str],
}

const NAMED_DATASETS: &[NamedDataset] = &[
    NamedDataset { name: "arc-agi-1", file: ARC_AGI_1, splits: &["train", "eval"] },
    NamedDataset { name: "arc-agi-1/training", file: ARC_AGI_1, splits: &["train"] },
    NamedDataset { name: "arc-agi-1/evaluation", file: ARC_AGI_1, splits: &["eval"] },
    NamedDataset { name: "arc-agi-2", file: ARC_AGI_2, splits: &["train", "eval"] },
    NamedDataset { name: "arc-agi-2/training", file: ARC_AGI_2, splits: &["train"] },
    NamedDataset { name: "arc-agi-2/evaluation", file: ARC_AGI_2, splits: &["eval"] },
];

/// The tasks that a submission has to answer. None of their test outputs has been read.
#[derive(Clone, Debug)]
pub struct Challenges {
    /// Each task's id and puzzle.
    pub puzzles: Vec<(String, Puzzle)>,
    pub unreadable: Vec<Unreadable>,
    /// The paths that may hold the tasks' answers, from [`Catalog::paths`].
    pub paths: Vec<PathBuf>,
}

/// Loads tasks from a source, which is a dataset's name or a path.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    arckit_data: Option<PathBuf>,
}

impl Catalog {
    /// `arckit_data` is the data folder of the arckit package. Without that folder, only paths can
    /// be loaded.
    pub fn new(arckit_data: Option<PathBuf>) -> Self {
        Self { arckit_data }
    }

    /// Loads tasks that all have answers. `source` is a name such as `arc-agi-2/evaluation`, a
    /// folder of task files, one task file, a Kaggle challenges file, JSON Lines or Parquet. An
    /// existing path takes precedence over a name.
    pub fn tasks(&self, source: &str) -> Result<Vec<PuzzleTask>> {
        let reader = self.read(source, Mode::Strict)?;
        reader.entries.into_iter().map(Entry::into_task).collect()
    }

    /// Like [`Catalog::tasks`], but the tasks may lack answers.
    pub fn problems(&self, source: &str) -> Result<Vec<Problem>> {
        let reader = self.read(source, Mode::Strict)?;
        Ok(reader.entries.into_iter().map(|entry| entry.problem).collect())
    }

    /// Like [`Catalog::tasks`], but reads no answers, and lists bad tasks instead of failing on
    /// them.
    pub fn without_answers(&self, source: &str) -> Result<Challenges> {
        let reader = self.read(source, Mode::Submission)?;
        let problems = reader.entries.into_iter().map(|entry| entry.problem);
        Ok(Challenges {
            puzzles: problems.map(|problem| (problem.id, problem.puzzle)).collect(),
            unreadable: reader.unreadable,
            paths: Self::paths(source),
        })
    }

    /// The paths that may hold the answers of `source`: the source itself, taken as a path, and its
    /// Kaggle solutions file if there is one.
    pub fn paths(source: &str) -> Vec<PathBuf> {
        let mut paths = vec![PathBuf::from(source)];
        paths.extend(solutions_file_of(Path::new(source)));
        paths
    }

    fn read(&self, source: &str, mode: Mode) -> Result<Reader> {
        let path = Path::new(source);
        let looks_like_name =
            path.extension().is_none() && source.to_lowercase().starts_with("arc");

        let mut reader = Reader::new(mode);
        if looks_like_name && !path.exists() {
            self.read_named(source, &mut reader)?;
        } else {
            reader.read_path(path)?;
        }

        check_unique_ids(&reader.entries)?;
        Ok(reader)
    }

    fn read_named(&self, name: &str, reader: &mut Reader) -> Result<()> {
        let dataset = find_dataset(name)?;
        let Some(folder) = &self.arckit_data else {
            let message = format!("`{name}` comes from the arckit package, which is not installed");
            return Err(bad_input(message, "pip install arckit==1.0.1"));
        };

        let place = Place { path: folder.join(dataset.file).into(), line: 1 };
        let text = read_text(&place.path)?;
        let damaged = |error| bad_input(format!("{place}: {error}"), "install arckit again");

        // Splits that were not asked for stay unparsed, because parsing one takes up to a second.
        let splits: HashMap<&str, &RawValue> = serde_json::from_str(&text).map_err(damaged)?;
        for split in dataset.splits.iter().filter_map(|key| splits.get(key)) {
            let tasks: BTreeMap<String, &RawValue> =
                serde_json::from_str(split.get()).map_err(damaged)?;
            for (id, task) in tasks {
                let task = task.get().parse().map_err(damaged)?;
                reader.add(&id, &task, None, &place)?;
            }
        }
        Ok(())
    }
}

fn find_dataset(name: &str) -> Result<&'static NamedDataset> {
    let found = NAMED_DATASETS.iter().find(|dataset| dataset.name.eq_ignore_ascii_case(name));
    found.ok_or_else(|| {
        let hint = suggest(name, NAMED_DATASETS.iter().map(|dataset| dataset.name));
        bad_input(format!("`{name}` is neither a path nor a known dataset"), hint)
    })
}

fn check_unique_ids(entries: &[Entry]) -> Result<()> {
    let mut places = HashMap::new();
    for Entry { problem, place } in entries {
        let id = &problem.id;
        if let Some(first) = places.insert(id, place) {
            let message = format!("task {id} appears twice, at {first} and at {place}");
            return Err(bad_input(message, "remove one, or give it another id"));
        }
    }
    Ok(())
}
