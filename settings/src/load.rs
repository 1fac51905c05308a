//! Reads a config file and applies `--set`.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, read_text, suggest};

use serde_json::Value as Shape;
use toml::{Table, Value};

use crate::config::{Config, LeftToPlan};
use crate::source::ConfigSource;

/// The optional sections that have the keys of `[teacher]`.
pub const LIKE_TEACHER: [&str; 2] = ["escalation", "proposer"];
const SEE_KEYS: &str = "`arc-train reference config` lists the keys";
const SAMPLING_SECTIONS: [&str; 3] = ["rl.", "sampler.", "servers."];
const SAMPLING_KEYS: [&str; 5] = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"];

/// Reads a file, and applies each `key=value` of `settings`.
pub fn load(path: &Path, settings: &[String]) -> Result<Config> {
    resolve(parse(path)?, path, settings)
}

/// The same for a file that is empty.
pub fn defaults_with(settings: &[String]) -> Result<Config> {
    resolve(Table::new(), Path::new("the defaults"), settings)
}

fn resolve(mut table: Table, path: &Path, settings: &[String]) -> Result<Config> {
    // The defaults name every key, and show which of them hold text or a list.
    let mut shape = serde_json::to_value(Config::default())?;
    for section in LIKE_TEACHER {
        shape[section] = shape["teacher"].clone();
    }

    shape["envs"] = serde_json::json!({});
    check_keys(&table, &shape, "", &shape)
        .map_err(|(cause, hint)| bad_input(format!("{}: {cause}", path.display()), hint))?;
    let mut set = Vec::new();
    for setting in settings {
        set.push(apply(&mut table, setting, &shape)?);
        check_keys(&table, &shape, "", &shape)
            .map_err(|(cause, hint)| bad_input(format!("--set: {cause}"), hint))?;
    }
    for name in table.get("envs").and_then(Value::as_table).into_iter().flat_map(Table::keys) {
        shape["envs"][name] = shape["env"].clone();
    }
    wrap_lone_values(&mut table, &shape);
    let left_to_plan = LeftToPlan::of_file(&table);
    let source = ConfigSource::new(path, settings, &table);
    let names_python = table.get("harness").is_some_and(|keys| keys.get("python").is_some());

    let refuse = |error: serde_path_to_error::Error<toml::de::Error>| {
        let (key, cause) = (error.path().to_string(), error.inner().message());
        let was_set = set.iter().any(|set| key.starts_with(set));
        let origin = if was_set { "--set".to_owned() } else { path.display().to_string() };
        bad_input(format!("{origin}: `{key}`: {cause}"), SEE_KEYS)
    };
    let mut config: Config = serde_path_to_error::deserialize(table).map_err(refuse)?;

    config.harness.names_python = names_python;
    config.validate()?;
    Ok(Config { left_to_plan, source, ..config })
}

fn parse(path: &Path) -> Result<Table> {
    let text = read_text(path)?;
    text.parse().map_err(|error: toml::de::Error| {
        let before = text.as_bytes().iter().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&&byte| byte == b'\n').count();
        let hint = "a config is TOML: `key = value` under a `[section]`, with text in quotes";
        bad_input(format!("{}:{line}: {}", path.display(), error.message()), hint)
    })
}

/// Finds an unknown key, with a hint. A table without default keys takes any.
fn check_keys(
    table: &Table,
    shape: &Shape,
    above: &str,
    all: &Shape,
) -> Result<(), (String, String)> {
    let Some(known) = shape.as_object().filter(|known| !known.is_empty()) else { return Ok(()) };
    for (key, value) in table {
        match (known.get(key), value) {
            (Some(shape), Value::Table(inner)) => {
                check_keys(inner, shape, &format!("{above}{key}."), all)?;
            }
            (Some(_), _) => {}
            (None, _)
                if SAMPLING_SECTIONS.contains(&above) && SAMPLING_KEYS.contains(&&key[..]) =>
            {
                let cause = format!(
                    "`{above}{key}` cannot be set: RL samples at temperature 1 from the whole \
                     distribution, as any other would bias its gradient"
                );
                let hint = "leave it out; `eval.temperature`, `top_p`, `top_k` and `min_p` are for evaluation";
                return Err((cause, hint.to_owned()));
            }
            (None, _) => {
                let sections = all.as_object().into_iter().flatten();
                let homes = sections.filter(|(_, keys)| keys.get(key).is_some());
                let homes: Vec<String> = homes.map(|(name, _)| format!("`{name}.{key}`")).collect();
                let hint = match homes.len() {
                    0 => suggest(key, known.keys().map(String::as_str)),
                    _ => format!("did you mean {}?", homes.join(" or ")),
                };
                return Err((format!("unknown key `{above}{key}`"), hint));
            }
        }
    }
    Ok(())
}

/// Applies one `key=value`, and returns the key.
fn apply<'a>(table: &mut Table, setting: &'a str, shape: &Shape) -> Result<&'a str> {
    let Some((key, text)) = setting.split_once('=') else {
        let message = format!("--set {setting} has no value");
        return Err(bad_input(message, "write --set section.key=value"));
    };
    let key = key.trim();
    let value = read_value(text.trim(), key.split('.').fold(shape, |shape, part| &shape[part]));
    let mut parts: Vec<&str> = key.split('.').collect();
    let last = parts.pop().unwrap_or_default();
    let mut table = table;
    for part in parts {
        let inner = table.entry(part).or_insert(Table::new().into()).as_table_mut();
        table = inner
            .ok_or_else(|| bad_input(format!("--set {key}: `{part}` has no keys"), SEE_KEYS))?;
    }
    // The file's `steps` would otherwise win in silence.
    if key == "sft.epochs" {
        table.remove("steps");
    }
    table.insert(last.to_owned(), value);
    Ok(key)
}

/// A value as TOML spells it, or as a shell leaves it after taking the quotes away.
fn read_value(text: &str, shape: &Shape) -> Value {
    let bare_list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    match (text.parse::<Value>(), shape, bare_list) {
        (Ok(value @ Value::String(_)), ..) => value,
        (_, Shape::String(_), _) => text.into(),
        (Err(_), Shape::Array(_), Some(list)) => {
            list.split(',').map(str::trim).collect::<Vec<_>>().into()
        }
        (Ok(value), ..) => value,
        (Err(_), Shape::Number(_), _) => text.parse::<f64>().map_or(text.into(), Value::from),
        (Err(_), ..) => text.into(),
    }
}

/// Lets `tasks = "x"` stand for `tasks = ["x"]`.
fn wrap_lone_values(table: &mut Table, shape: &Shape) {
    for (key, value) in table.iter_mut() {
        match value {
            Value::String(_) | Value::Integer(_) | Value::Float(_) | Value::Table(_)
                if shape[key].is_array() =>
            {
                *value = vec![value.clone()].into();
            }
            Value::Table(inner) => wrap_lone_values(inner, &shape[key]),
            _ => {}
        }
    }
}
