//! Generates the two reference pages and the commented config of `init`, from doc comments.

mod keys;

use std::fmt::Write;

use anyhow::Result;
use clap::Command;

use self::keys::sections;

const LINE_WIDTH: usize = 100;

/// The text of docs/config.md.
pub(crate) fn config() -> Result<String> {
    let mut text = include_str!("config.md").to_owned();
    for section in sections()? {
        write!(text, "\n## `[{}]`\n\n{}", section.name, wrapped("", &section.description))?;
        if !section.keys.is_empty() {
            text += "\n| Key | Default | Meaning |\n|---|---|---|\n";
        }

        for key in section.keys {
            let default = key.default.map_or(String::new(), |value| format!("`{value}`"));
            let mut meaning = vec![key.description];
            meaning.extend(key.choices);
            writeln!(text, "| `{}` | {default} | {} |", key.name, meaning.join("<br>"))?;
        }
    }
    Ok(text)
}

/// A config that lists every key. All keys but `model.name` are commented out.
pub(crate) fn template(model: &str) -> Result<String> {
    let mut text = include_str!("template.toml").to_owned();
    for section in sections()? {
        // The header alone would turn an optional section on, so it is commented out too.
        let is_optional = section.keys.is_empty() || section.name == "model.yarn";
        let comment_mark = if is_optional { "#" } else { "" };
        let description = wrapped("# ", &section.description);
        write!(text, "\n\n{description}{comment_mark}[{}]\n", section.name)?;

        for key in section.keys {
            text += &wrapped("# ", &key.description);
            text.extend(key.choices.iter().map(|choice| wrapped("#   ", choice)));

            let name = key.name;
            if section.name == "model" && name == "name" {
                writeln!(text, "{name} = {}", toml::Value::from(model))?;
            } else if let Some(default) = key.default {
                writeln!(text, "#{name} = {default}")?;
            } else {
                writeln!(text, "#{name} =")?;
            }
        }
    }
    Ok(text)
}

/// The text of docs/commands.md.
pub(crate) fn commands(root: Command) -> Result<String> {
    let mut root = root.term_width(LINE_WIDTH).disable_help_subcommand(true);
    root.build();

    let mut text = include_str!("commands.md").to_owned();
    append_help(&mut text, &mut root)?;
    Ok(text)
}

/// Appends the help of `command`, and then the help of each of its subcommands.
fn append_help(text: &mut String, command: &mut Command) -> Result<()> {
    let name = command.get_bin_name().unwrap_or_default().to_owned();
    let help = command.render_help().to_string();
    let lines: Vec<&str> = help.lines().map(str::trim_end).collect();
    write!(text, "\n## `{name}`\n\n```text\n{}\n```\n", lines.join("\n"))?;

    for subcommand in command.get_subcommands_mut() {
        append_help(text, subcommand)?;
    }
    Ok(())
}

/// Breaks `text` into lines that each start with `prefix`.
fn wrapped(prefix: &str, text: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        let line_with_room = lines.last_mut().filter(|line| line.len() + word.len() < LINE_WIDTH);
        match line_with_room {
            Some(line) => line.extend([" ", word]),
            None => lines.push(format!("{prefix}{word}")),
        }
    }
    lines.join("\n") + "\n"
}
