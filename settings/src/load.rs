//! Reads a config file, and applies the `--set` overrides to it.
//!
//! The default config, as JSON, serves as a schema here: it names every key, and its values show
//! which keys hold text, a number or a list.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, read_text, suggest};
use serde_json::Value as Schema;
use toml::{Table, Value};

use crate::config::{Config, LeftToPlan};
use crate::source::ConfigSource;

/// The optional sections that have the keys of `[teacher]`.
pub const LIKE_TEACHER: [&str; 2] = ["escalation", "proposer"];
const REFERENCE_HINT: &str = "`arc-train reference config` lists the keys";
/// The sections in which a user might try to set RL's sampling parameters, which are fixed.
const SAMPLING_SECTIONS: [&str; 3] = ["rl.", "sampler.", "servers."];
const SAMPLING_KEYS: [&str; 5] = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"];

/// Reads and validates a config file. Each of the `overrides` is the `key=value` of a `--set`.
pub fn load(path: &Path, overrides: &[String]) -> Result<Config> {
    build_config(read_toml(path)?, path, overrides)
}

/// Like [`load`] with an empty file.
pub fn defaults_with(overrides: &[String]) -> Result<Config> {
    build_config(Table::new(), Path::new("the defaults"), overrides)
}

fn read_toml(path: &Path) -> Result<Table> {
    let text = read_text(path)?;
    text.parse().map_err(|error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        let hint = "a config is TOML: `key = value` under a `[section]`, with text in quotes";
        bad_input(format!("{}:{line}: {}", path.display(), error.message()), hint)
    })
}

fn build_config(mut table: Table, path: &Path, overrides: &[String]) -> Result<Config> {
    let file_name = path.display().to_string();
    let mut schema = default_schema()?;
    KeyCheck { schema: &schema, origin: &file_name }.check(&table)?;

    let mut overridden_keys = Vec::new();
    for assignment in overrides {
        overridden_keys.push(apply_override(&mut table, assignment, &schema)?);
        KeyCheck { schema: &schema, origin: "--set" }.check(&table)?;
    }

    // The names in `[envs]` are known only at this point. Each has the keys of `[env]`.
    if let Some(envs) = table.get("envs").and_then(Value::as_table) {
        for name in envs.keys() {
            schema["envs"][name] = schema["env"].clone();
        }
    }
    wrap_single_items(&mut table, &schema);

    // Deserialising fills in the defaults, after which nothing shows which keys the user set.
    let left_to_plan = LeftToPlan::of_file(&table);
    let source = ConfigSource::new(path, overrides, &table);
    let names_python = source.gives("harness.python");

    let mut config: Config = serde_path_to_error::deserialize(table).map_err(|error| {
        let key = error.path().to_string();
        let is_overridden = overridden_keys.iter().any(|prefix| key.starts_with(prefix));
        let origin = if is_overridden { "--set" } else { &file_name };
        bad_input(format!("{origin}: `{key}`: {}", error.inner().message()), REFERENCE_HINT)
    })?;
    config.harness.names_python = names_python;
    config.validate()?;
    Ok(Config { left_to_plan, source, ..config })
}

/// The default config, with the sections filled in that are absent by default.
fn default_schema() -> Result<Schema> {
    let mut schema = serde_json::to_value(Config::default())?;
    for section in LIKE_TEACHER {
        schema[section] = schema["teacher"].clone();
    }
    schema["envs"] = serde_json::json!({});
    Ok(schema)
}

/// Refuses unknown keys, with a better hint than deserialisation would give.
struct KeyCheck<'a> {
    /// The schema of the whole config.
    schema: &'a Schema,
    /// What the error blames: the file's name, or `--set`.
    origin: &'a str,
}

impl KeyCheck<'_> {
    fn check(&self, file: &Table) -> Result<()> {
        self.check_table(file, self.schema, "")
    }

    /// `prefix` is the table's path with a final dot, such as `rl.clip.`.
    fn check_table(&self, table: &Table, table_schema: &Schema, prefix: &str) -> Result<()> {
        // A table that has no keys by default, such as `sft.rename_tools`, accepts any key.
        let Some(known) = table_schema.as_object().filter(|known| !known.is_empty()) else {
            return Ok(());
        };
        for (key, value) in table {
            let Some(key_schema) = known.get(key) else {
                return Err(self.unknown_key(prefix, key, known.keys().map(String::as_str)));
            };
            if let Value::Table(inner) = value {
                self.check_table(inner, key_schema, &format!("{prefix}{key}."))?;
            }
        }
        Ok(())
    }

    fn unknown_key<'k>(
        &self,
        prefix: &str,
        key: &str,
        known_keys: impl Iterator<Item = &'k str>,
    ) -> anyhow::Error {
        let origin = self.origin;
        if SAMPLING_SECTIONS.contains(&prefix) && SAMPLING_KEYS.contains(&key) {
            let message = format!(
                "{origin}: `{prefix}{key}` cannot be set: RL samples at temperature 1 from the \
                 whole distribution, as any other would bias its gradient"
            );
            let hint =
                "leave it out; `eval.temperature`, `top_p`, `top_k` and `min_p` are for evaluation";
            return bad_input(message, hint);
        }

        // The key may be spelt correctly, but stand in the wrong section.
        let mut matches_elsewhere = Vec::new();
        for (section, keys) in self.schema.as_object().into_iter().flatten() {
            if keys.get(key).is_some() {
                matches_elsewhere.push(format!("`{section}.{key}`"));
            }
        }
        let hint = if matches_elsewhere.is_empty() {
            suggest(key, known_keys)
        } else {
            format!("did you mean {}?", matches_elsewhere.join(" or "))
        };
        bad_input(format!("{origin}: unknown key `{prefix}{key}`"), hint)
    }
}

/// Applies one `key=value` to the file, and returns the key.
fn apply_override<'a>(file: &mut Table, assignment: &'a str, schema: &Schema) -> Result<&'a str> {
    let Some((key, text)) = assignment.split_once('=') else {
        let message = format!("--set {assignment} has no value");
        return Err(bad_input(message, "write --set section.key=value"));
    };
    let key = key.trim();
    let key_schema = key.split('.').fold(schema, |schema, part| &schema[part]);
    let value = parse_value(text.trim(), key_schema);

    let mut sections: Vec<&str> = key.split('.').collect();
    let name = sections.pop().unwrap_or_default();
    let mut table = file;
    for section in sections {
        let entry = table.entry(section).or_insert(Table::new().into());
        table = entry.as_table_mut().ok_or_else(|| {
            bad_input(format!("--set {key}: `{section}` has no keys"), REFERENCE_HINT)
        })?;
    }

    // `sft.steps` takes precedence over `sft.epochs`, so it would silently cancel this override.
    if key == "sft.epochs" {
        table.remove("steps");
    }
    table.insert(name.to_owned(), value);
    Ok(key)
}

/// Parses a value that is either valid TOML, or what is left of it after a shell has removed the
/// quotes.
fn parse_value(text: &str, key_schema: &Schema) -> Value {
    if let Ok(value) = text.parse::<Value>() {
        // A key that holds text takes even `2026` as text.
        let lost_its_quotes = key_schema.is_string() && !value.is_str();
        return if lost_its_quotes { text.into() } else { value };
    }

    // A list of strings without their quotes, such as `[a.jsonl, b.jsonl]`.
    if key_schema.is_array()
        && let Some(items) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'))
    {
        return items.split(',').map(str::trim).collect::<Vec<_>>().into();
    }
    // A number that TOML does not allow, such as `.5`.
    if key_schema.is_number()
        && let Ok(number) = text.parse::<f64>()
    {
        return number.into();
    }
    text.into()
}

/// Turns a single item into a list wherever a list is expected, so that `tasks = "x"` means
/// `tasks = ["x"]`.
fn wrap_single_items(table: &mut Table, schema: &Schema) {
    for (key, value) in table.iter_mut() {
        let is_item = value.is_str() || value.is_integer() || value.is_float() || value.is_table();
        if is_item && schema[key].is_array() {
            *value = vec![value.clone()].into();
        } else if let Value::Table(inner) = value {
            wrap_single_items(inner, &schema[key]);
        }
    }
}
