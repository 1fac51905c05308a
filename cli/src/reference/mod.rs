//! The references and the commented config, made from the code's own doc comments.

mod keys;

use std::fmt::Write;

use anyhow::Result;
use clap::Command;

use self::keys::{Key, Section, sections};

const WIDTH: usize = 100;

/// docs/config.md
pub(crate) fn config() -> Result<String> {
    let mut text = include_str!("config.md").to_owned();
    for Section { name, about, keys } in sections()? {
        write!(text, "\n## `[{name}]`\n\n{}", wrapped("", &about))?;
        if !keys.is_empty() {
            text += "\n| Key | Default | Meaning |\n|---|---|---|\n";
        }
        for Key { name, default, about, choices } in keys {
            let default = default.map_or(String::new(), |value| format!("`{value}`"));
            let meaning = [about].into_iter().chain(choices).collect::<Vec<_>>().join("<br>");
            writeln!(text, "| `{name}` | {default} | {meaning} |")?;
        }
    }
    Ok(text)
}

/// A config with every key, and all but `model.name` commented out.
pub(crate) fn template(model: &str) -> Result<String> {
    let mut text = include_str!("template.toml").to_owned();
    for Section { name: section, about, keys } in sections()? {
        // Even an empty section of these would turn it on.
        let is_optional = keys.is_empty() || section == "model.yarn";
        let mark = if is_optional { "#" } else { "" };
        write!(text, "\n\n{}{mark}[{section}]\n", wrapped("# ", &about))?;
        for Key { name, default, about, choices } in keys {
            text += &wrapped("# ", &about);
            text.extend(choices.iter().map(|choice| wrapped("#   ", choice)));
            match default {
                _ if (&section[..], &name[..]) == ("model", "name") => {
                    writeln!(text, "{name} = {}", toml::Value::from(model))?;
                }
                Some(value) => writeln!(text, "#{name} = {value}")?,
                None => writeln!(text, "#{name} =")?,
            }
        }
    }
    Ok(text)
}

/// docs/commands.md
pub(crate) fn commands(root: Command) -> Result<String> {
    let mut root = root.term_width(WIDTH).disable_help_subcommand(true);
    root.build();
    let mut text = include_str!("commands.md").to_owned();
    let mut waiting = vec![root];
    while let Some(mut command) = waiting.pop() {
        let name = command.get_bin_name().unwrap_or_default().to_owned();
        let help = command.render_help().to_string();
        let lines: Vec<&str> = help.lines().map(str::trim_end).collect();
        write!(text, "\n## `{name}`\n\n```text\n{}\n```\n", lines.join("\n"))?;
        waiting.extend(command.get_subcommands().cloned().collect::<Vec<_>>().into_iter().rev());
    }
    Ok(text)
}

fn wrapped(margin: &str, text: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + word.len() < WIDTH) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(format!("{margin}{word}")),
        }
    }
    lines.join("\n") + "\n"
}
