//! What the page shows of every run that it compares: curves, findings, settings and scores.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::comparison::{Evaluation, tables_by_set};
use super::logs::{Omissions, metric_columns, read_objects};
use super::verdict::best_of_rl;
use crate::configs::read_table;
use crate::diagnosis::Diagnosis;
use crate::layout::{COLLAPSES, METRICS, STAGES};
use crate::metrics::read_lines;

/// The config keys that may hold a secret. They are left out, because a page may be shared.
const PRIVATE_KEYS: [&str; 5] = ["url", "urls", "extra", "command", "flags"];
/// The most parts of a path that are used to name a run.
const MAX_NAME_PARTS: usize = 8;

pub(super) fn summarize(
    run: &Path,
    evaluations: &[Evaluation],
    omissions: &mut Omissions,
) -> Result<Value> {
    let mut curves = Map::new();
    for stage in STAGES {
        let path = run.join(stage).join(METRICS);
        if path.exists() {
            curves.insert(stage.to_owned(), metric_columns(&path, omissions)?);
        }
    }

    let rl_metrics = read_lines(&run.join("rl").join(METRICS))?;
    let mut diagnosis = Diagnosis::default();
    let findings: Vec<_> = rl_metrics.iter().flat_map(|line| diagnosis.observe(line)).collect();

    Ok(json!({
        "curves": curves,
        "findings": findings,
        "collapses": read_objects(&run.join("rl").join(COLLAPSES), omissions)?,
        "sets": tables_by_set(evaluations),
        "best": best_of_rl(run, &rl_metrics),
    }))
}

/// Names each run by its folder, with as many parent folders as it takes to tell the runs apart.
pub(super) fn run_names(runs: &[&Path]) -> Vec<String> {
    let paths: Vec<PathBuf> =
        runs.iter().map(|run| run.canonicalize().unwrap_or_default()).collect();
    let names_with = |part_count: usize| -> Vec<String> {
        paths.iter().map(|path| last_parts(path, part_count)).collect()
    };
    let are_distinct =
        |names: &Vec<String>| names.iter().collect::<BTreeSet<_>>().len() == names.len();

    (1..=MAX_NAME_PARTS).map(names_with).find(are_distinct).unwrap_or_else(|| names_with(1))
}

/// The last `count` parts of an absolute path, never including its root.
fn last_parts(path: &Path, count: usize) -> String {
    let parts: Vec<_> = path.iter().skip(1).map(|part| part.to_string_lossy()).collect();
    parts[parts.len().saturating_sub(count)..].join("/")
}

/// Each config key on which the runs differ, with its value in each run.
pub(super) fn differing_settings(runs: &[&Path]) -> Value {
    let configs: Vec<_> = runs.iter().map(|run| flat_settings(run)).collect();
    let keys: BTreeSet<&String> = configs.iter().flat_map(BTreeMap::keys).collect();

    let mut differing = Map::new();
    for key in keys {
        let values: Vec<_> = configs.iter().map(|settings| settings.get(key)).collect();
        let differs = values.iter().any(|value| *value != values[0]);
        if differs && key != "run.dir" {
            differing.insert(key.clone(), json!(values));
        }
    }
    differing.into()
}

/// A run's `config.toml` without its private keys, as a map from dotted keys to TOML values.
fn flat_settings(run: &Path) -> BTreeMap<String, String> {
    let config = read_table(&run.join("config.toml")).unwrap_or_default();
    let mut settings = BTreeMap::new();
    flatten_into(&mut settings, config, "");
    settings
}

fn flatten_into(settings: &mut BTreeMap<String, String>, table: toml::Table, prefix: &str) {
    for (key, value) in table {
        if PRIVATE_KEYS.contains(&key.as_str()) {
            continue;
        }
        if let toml::Value::Table(inner) = value {
            flatten_into(settings, inner, &format!("{prefix}{key}."));
        } else {
            settings.insert(format!("{prefix}{key}"), value.to_string());
        }
    }
}
