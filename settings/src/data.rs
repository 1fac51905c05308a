//! The entries of `sft.data`, which a config may write in either of two forms.

use std::path::PathBuf;

use serde::{Deserialize, Serialize, Serializer};

const MAX_WEIGHT: f64 = 1000.0;

/// An entry of `sft.data`: either a path, or a table with a path and a weight.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct DataSource {
    /// A file or folder of traces.
    pub source: PathBuf,
    /// The number of passes over these traces in one epoch.
    pub weight: f64,
}

/// An entry that is written as `{ source, weight }`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a path, or a table with `source`")]
struct TableEntry {
    source: PathBuf,
    weight: Option<f64>,
}

impl From<PathBuf> for DataSource {
    fn from(source: PathBuf) -> Self {
        Self { source, weight: 1.0 }
    }
}

impl TryFrom<toml::Value> for DataSource {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        if let Some(path) = value.as_str() {
            return Ok(PathBuf::from(path).into());
        }

        let entry = TableEntry::deserialize(value).map_err(|error| error.message().to_owned())?;
        let weight = entry.weight.unwrap_or(1.0);
        if weight > 0.0 && weight <= MAX_WEIGHT {
            Ok(Self { source: entry.source, weight })
        } else {
            Err(format!("`weight` must be above 0 and at most {MAX_WEIGHT}, but is {weight}"))
        }
    }
}

impl Serialize for DataSource {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.weight == 1.0 {
            return self.source.serialize(serializer);
        }
        TableEntry { source: self.source.clone(), weight: Some(self.weight) }.serialize(serializer)
    }
}
