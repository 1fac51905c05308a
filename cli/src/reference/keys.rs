//! Lists the config's sections and keys, from the JSON schema of its types.

use anyhow::{Context, Result};
use arc_settings::{Config, LIKE_TEACHER, LeftToPlan};
use schemars::generate::SchemaSettings;
use serde_json::Value;

pub(super) struct SectionDoc {
    /// The full name, such as `model.yarn` for a nested section.
    pub(super) name: String,
    pub(super) description: String,
    pub(super) keys: Vec<KeyDoc>,
}

pub(super) struct KeyDoc {
    pub(super) name: String,
    pub(super) default: Option<toml::Value>,
    pub(super) description: String,
    /// If the key's type is an enum, each of its values with its meaning.
    pub(super) choices: Vec<String>,
}

/// All sections, each followed by the sections that are nested in it.
pub(super) fn sections() -> Result<Vec<SectionDoc>> {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let schema = settings.into_generator().root_schema_for::<Config>().to_value();

    let left_to_plan = LeftToPlan::of_file(&toml::Table::new());
    let config_of_empty_file = Config { left_to_plan, ..Config::default() };
    let defaults = config_of_empty_file.to_file()?;

    let mut sections = Vec::new();
    for (name, section_schema) in properties(&schema) {
        sections.extend(section_and_nested(name, section_schema, defaults.get(name))?);
    }
    Ok(sections)
}

fn section_and_nested(
    section: &str,
    schema: &Value,
    defaults: Option<&toml::Value>,
) -> Result<Vec<SectionDoc>> {
    let mut keys = Vec::new();
    let mut nested = Vec::new();

    // The keys of `[teacher]` are not listed again for the sections that share them.
    if !LIKE_TEACHER.contains(&section) {
        for (name, key_schema) in properties(schema) {
            let path = format!("{section}.{name}");
            let default = defaults.and_then(|defaults| defaults.get(name));
            if key_schema["properties"].is_object() {
                nested.extend(section_and_nested(&path, key_schema, default)?);
                continue;
            }

            keys.push(KeyDoc {
                name: name.clone(),
                default: default.filter(|value| value.as_str() != Some("")).map(as_written),
                description: description(key_schema, &path)?,
                choices: choices(key_schema, &path)?,
            });
        }
    }

    let description = description(schema, section)?;
    let mut sections = vec![SectionDoc { name: section.to_owned(), description, keys }];
    sections.extend(nested);
    Ok(sections)
}

fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

fn choices(schema: &Value, path: &str) -> Result<Vec<String>> {
    // The key may be an enum, a list of enums or an optional enum.
    let candidates = [schema, &schema["items"], &schema["anyOf"][0]];
    let variants = candidates.into_iter().find_map(|candidate| candidate["oneOf"].as_array());

    let mut choices = Vec::new();
    for variant in variants.into_iter().flatten() {
        choices.push(format!("`{}`: {}", variant["const"], description(variant, path)?));
    }
    Ok(choices)
}

/// The doc comment of a section, key or enum variant, on one line.
fn description(schema: &Value, path: &str) -> Result<String> {
    let text =
        schema["description"].as_str().with_context(|| format!("`{path}` has no doc comment"))?;
    Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// A default as a user would write it. Each entry of a list of tasks is stored as a table, but a
/// user writes only the entry's `source`.
fn as_written(value: &toml::Value) -> toml::Value {
    let Some(entries) = value.as_array() else {
        return value.clone();
    };
    let sources = entries.iter().map(|entry| entry.get("source").unwrap_or(entry).clone());
    toml::Value::Array(sources.collect())
}
