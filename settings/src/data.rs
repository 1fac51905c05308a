use std::path::PathBuf;

use serde::{Deserialize, Serialize, Serializer};

/// An entry of `sft.data`: a path, or a table that gives it a weight.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct DataSource {
    /// A file or folder of traces.
    pub source: PathBuf,
    /// How many times an epoch goes through it.
    pub weight: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a path, or a table with `source`")]
struct Table {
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
        let Table { source, weight } =
            Table::deserialize(value).map_err(|e| e.message().to_owned())?;
        match weight.unwrap_or(1.0) {
            weight if weight > 0.0 && weight <= 1000.0 => Ok(Self { source, weight }),
            weight => Err(format!("a `weight` is above 0 and at most 1000, and not {weight}")),
        }
    }
}

impl Serialize for DataSource {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.weight == 1.0 {
            return self.source.serialize(serializer);
        }
        Table { source: self.source.clone(), weight: Some(self.weight) }.serialize(serializer)
    }
}
