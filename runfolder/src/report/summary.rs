//! What the page shows of every run that it compares: curves, findings, settings and scores.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::read_text;
use serde_json::{Map, Value, json};

use super::comparison::by_set;
use super::logs::{Omissions, columns, objects};
use super::verdict::best_of_rl;
use crate::diagnosis::Diagnosis;
use crate::layout::{COLLAPSES, METRICS, STAGES};
use crate::metrics::read_lines;

/// The keys of a config that may hold a secret. A page may be passed on.
const PRIVATE: [&str; 5] = ["url", "urls", "extra", "command", "flags"];

pub(super) fn summary(
    run: &Path,
    results: &[(PathBuf, Value)],
    omissions: &mut Omissions,
) -> Result<Value> {
    let mut curves = Map::new();
    for stage in STAGES {
        let path = run.join(stage).join(METRICS);
        if path.exists() {
            curves.insert(stage.to_owned(), columns(&path, omissions)?);
        }
    }
    let lines = read_lines(&run.join("rl").join(METRICS))?;
    let mut diagnosis = Diagnosis::default();
    let findings: Vec<_> = lines.iter().flat_map(|line| diagnosis.observe(line)).collect();
    Ok(json!({
        "curves": curves,
        "findings": findings,
        "collapses": objects(&run.join("rl").join(COLLAPSES), omissions)?,
        "sets": by_set(results),
        "best": best_of_rl(run, &lines),
    }))
}

/// Each folder's name, with as many of its parents as it takes to tell them apart.
pub(super) fn names(runs: &[&Path]) -> Vec<String> {
    let paths: Vec<_> = runs.iter().map(|run| run.canonicalize().unwrap_or_default()).collect();
    let with_parts = |count: usize| -> Vec<String> {
        let name = |path: &PathBuf| {
            let parts: Vec<_> = path.iter().skip(1).map(|part| part.to_string_lossy()).collect();
            parts[parts.len().saturating_sub(count)..].join("/")
        };
        paths.iter().map(name).collect()
    };
    let are_apart =
        |names: &Vec<String>| names.iter().collect::<BTreeSet<_>>().len() == names.len();
    (1..=8).map(with_parts).find(are_apart).unwrap_or_else(|| with_parts(1))
}

/// By key, each run's value, where they are not all the same.
pub(super) fn differing_settings(runs: &[&Path]) -> Value {
    let of_run = |run: &&Path| {
        let file = read_text(&run.join("config.toml")).ok().and_then(|text| text.parse().ok());
        let mut settings = BTreeMap::new();
        flatten(file.unwrap_or_default(), "", &mut settings);
        settings
    };
    let all: Vec<_> = runs.iter().map(of_run).collect();
    let keys: BTreeSet<_> =
        all.iter().flat_map(BTreeMap::keys).filter(|key| *key != "run.dir").collect();
    let row = |key: &String| {
        let values: Vec<_> = all.iter().map(|settings| settings.get(key)).collect();
        values.iter().any(|value| *value != values[0]).then(|| (key.clone(), json!(values)))
    };
    keys.into_iter().filter_map(row).collect::<Map<_, _>>().into()
}

fn flatten(table: toml::Table, above: &str, settings: &mut BTreeMap<String, String>) {
    for (key, value) in table.into_iter().filter(|(key, _)| !PRIVATE.contains(&&key[..])) {
        match value {
            toml::Value::Table(inner) => flatten(inner, &format!("{above}{key}."), settings),
            value => drop(settings.insert(format!("{above}{key}"), value.to_string())),
        }
    }
}
