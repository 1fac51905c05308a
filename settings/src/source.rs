//! Where a config came from, and which of its keys the user gave.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::Table;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConfigSource {
    /// The file, as it was named.
    pub path: PathBuf,
    /// Each `key=value` of `--set`.
    pub set: Vec<String>,
    /// As `section.key`.
    #[serde(skip)]
    given: BTreeSet<String>,
}

impl ConfigSource {
    /// `table` is the file with `set` applied.
    pub(crate) fn new(path: &Path, set: &[String], table: &Table) -> Self {
        let mut given = BTreeSet::new();
        for (section, keys) in table {
            let keys = keys.as_table().into_iter().flat_map(Table::keys);
            given.extend(keys.map(|key| format!("{section}.{key}")));
        }
        Self { path: path.to_owned(), set: set.to_vec(), given }
    }

    /// Whether the file or a `--set` gives that `section.key`.
    pub fn gives(&self, key: &str) -> bool {
        self.given.contains(key)
    }
}

/// Two configs that say the same are equal, wherever they came from.
impl PartialEq for ConfigSource {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
