//! Where a config came from, and which of its keys the user set.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::Table;

/// The file and the overrides that a config was read from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConfigSource {
    /// The config file's path, as the user wrote it.
    pub path: PathBuf,
    /// The `key=value` argument of each `--set`.
    pub set: Vec<String>,
    /// The keys that the user set, each as `section.key`.
    #[serde(skip)]
    given: BTreeSet<String>,
}

impl ConfigSource {
    /// `table` is the content of the file after the `overrides` have been applied.
    pub(crate) fn new(path: &Path, overrides: &[String], table: &Table) -> Self {
        let mut given = BTreeSet::new();
        for (section, content) in table {
            if let Some(keys) = content.as_table() {
                given.extend(keys.keys().map(|key| format!("{section}.{key}")));
            }
        }
        Self { path: path.to_owned(), set: overrides.to_vec(), given }
    }

    /// Whether the file or a `--set` sets `key`, which is written as `section.key`.
    pub fn gives(&self, key: &str) -> bool {
        self.given.contains(key)
    }
}

/// All sources are equal, so that two configs with the same values are equal wherever they came from.
impl PartialEq for ConfigSource {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
