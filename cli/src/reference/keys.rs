//! The keys of a config, from the schema of its types.

use anyhow::{Context, Result};

use arc_settings::{Config, LIKE_TEACHER, LeftToPlan};
use schemars::generate::SchemaSettings;
use serde_json::Value;

pub(super) struct Section {
    /// With dots, if it lies in another.
    pub(super) name: String,
    pub(super) about: String,
    pub(super) keys: Vec<Key>,
}

pub(super) struct Key {
    pub(super) name: String,
    pub(super) default: Option<toml::Value>,
    pub(super) about: String,
    /// The values that it can take, each with its meaning, if there are few.
    pub(super) choices: Vec<String>,
}

pub(super) fn sections() -> Result<Vec<Section>> {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let schema = settings.into_generator().root_schema_for::<Config>().to_value();
    let empty =
        Config { left_to_plan: LeftToPlan::of_file(&toml::Table::new()), ..Config::default() };
    let (defaults, mut sections) = (empty.to_file()?, Vec::new());
    for (name, section) in schema["properties"].as_object().into_iter().flatten() {
        add(name.clone(), section, defaults.get(name), &mut sections)?;
    }
    Ok(sections)
}

fn add(
    section: String,
    schema: &Value,
    defaults: Option<&toml::Value>,
    sections: &mut Vec<Section>,
) -> Result<()> {
    let (place, mut keys) = (sections.len(), Vec::new());
    let listed = schema["properties"].as_object().filter(|_| !LIKE_TEACHER.contains(&&section[..]));
    for (name, own) in listed.into_iter().flatten() {
        let (path, default) = (format!("{section}.{name}"), defaults.and_then(|all| all.get(name)));
        if own["properties"].is_object() {
            add(path, own, default, sections)?;
            continue;
        }
        let choice =
            |choice: &Value| Ok(format!("`{}`: {}", choice["const"], about(choice, &path)?));
        let choices = [own, &own["items"], &own["anyOf"][0]].map(|it| it["oneOf"].as_array());
        let choices = choices.into_iter().flatten().next();
        let choices = choices.into_iter().flatten().map(choice).collect::<Result<_>>()?;
        let default = default.filter(|value| value.as_str() != Some("")).map(as_written);
        keys.push(Key { name: name.clone(), default, about: about(own, &path)?, choices });
    }
    sections.insert(place, Section { about: about(schema, &section)?, name: section, keys });
    Ok(())
}

fn about(schema: &Value, path: &str) -> Result<String> {
    let text =
        schema["description"].as_str().with_context(|| format!("`{path}` has no doc comment"))?;
    Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// An entry of a list of tasks is stored as a table, and written as its source.
fn as_written(value: &toml::Value) -> toml::Value {
    match value.as_array() {
        Some(list) => {
            list.iter().map(|it| it.get("source").unwrap_or(it).clone()).collect::<Vec<_>>().into()
        }
        None => value.clone(),
    }
}
