//! The README of an export: its base, how it was trained, and its scores.

use std::fs;
use std::path::Path;

use anyhow::Result;
use arc_files::sha256_of;
use arc_model::ADAPTER_WEIGHTS;
use serde_json::{Value, json};
use toml::Table;

use crate::configs::recorded;
use crate::folder::RunFolder;
use crate::layout::{RESULT, read_versioned};

/// Beside a stage's own. None of them holds a URL or a key.
const OF_SFT: [&str; 2] = ["lora", "optimizer"];
const OF_RL: [&str; 4] = ["lora", "optimizer", "harness", "episode"];

impl RunFolder<'_> {
    /// For the checkpoint of that name, whose adapter is in `adapter`.
    pub fn model_card(&self, checkpoint: &str, adapter: &Path, is_merged: bool) -> Result<String> {
        let model = self.model;
        // A folder's path would mean nothing to a reader, and the hub refuses it as a base.
        let (base, front) = match &model.folder.revision {
            Some(_) => (model.name(), format!("base_model: {}\n", json!(model.name()))),
            None => (model.name().rsplit('/').next().unwrap_or_default().to_owned(), String::new()),
        };
        let (library, kind) = match is_merged {
            true => ("transformers", "with a LoRA adapter merged in"),
            false => ("peft", "as the base of a LoRA adapter"),
        };
        let (base, format) = (code(&base), model.format.family());
        Ok(format!(
            "---\n{front}library_name: {library}\npipeline_tag: text-generation\n\
             tags: [arc-train, lora]\n---\n\n\
             # {base}, trained with arc-train\n\n\
             This is {base} {kind}: checkpoint {}. Use the chat template in this folder, which is \
             the `{format}` format exactly as it was trained.\n\n\
             ## Scores\n\n{}\n## Recipe\n\n{}",
            code(&self.results_of(checkpoint).file_name().unwrap_or_default().to_string_lossy()),
            self.scores(&sha256_of(&adapter.join(ADAPTER_WEIGHTS))?),
            self.recipe(checkpoint),
        ))
    }

    /// The stored results of exactly those weights, after the base's on the same tasks.
    fn scores(&self, weights: &str) -> String {
        let read = |folder: &Path| read_versioned::<Value>(&folder.join(RESULT)).ok();
        let entries = fs::read_dir(self.dir().join("eval")).into_iter().flatten().flatten();
        let results = entries.filter_map(|entry| read(&entry.path()));
        let own = results.filter(|result| result["adapter_sha256"] == weights);
        let Some(own) = own.max_by_key(|result| result["episodes"].as_u64()) else {
            return "These weights have not been evaluated.\n".to_owned();
        };
        let base = read(&self.results_of("base")).unwrap_or_default();
        let sets = |result: &Value| result["sets"].as_array().cloned().unwrap_or_default();
        let mut table = "| Set | Model | Tasks | Trained on | Episodes | Score | pass@1 |\n\
                         |---|---|---|---|---|---|---|\n"
            .to_owned();
        for set in sets(&own) {
            let is_same = |it: &Value| ["fingerprint", "max_calls"].iter().all(|k| it[k] == set[k]);
            table.extend(sets(&base).into_iter().find(is_same).map(|it| row(&it, "base")));
            table += &row(&set, "this");
        }
        table + "\nThe score counts two attempts for each task. Brackets hold 95% intervals.\n"
    }

    fn recipe(&self, checkpoint: &str) -> String {
        let Some((stage, last)) = self.place_of(checkpoint) else {
            return "The adapter comes from outside this run, so its recipe is not known.\n".into();
        };
        let configs = recorded(self.dir(), stage, last);
        let start = configs.first().filter(|_| stage == "rl").and_then(|(_, config)| {
            config.get("rl")?.get("start_from")?.as_str().filter(|name| name.starts_with("sft"))
        });
        let mut text = start.map(|start| self.recipe(start)).unwrap_or_default();
        let shared = if stage == "rl" { &OF_RL[..] } else { &OF_SFT };
        for (index, (first, config)) in configs.iter().enumerate() {
            let end = configs.get(index + 1).map_or(last, |(next, _)| next - 1);
            let sections = [stage].into_iter().chain(shared.iter().copied());
            let shown: Table = sections
                .filter_map(|key| Some((key.to_owned(), config.get(key)?.clone())))
                .collect();
            let shown = shown.to_string();
            let fence = "`".repeat(3.max(longest_backticks(&shown) + 1));
            text +=
                &format!("`{stage}`, steps {first} to {end}:\n\n{fence}toml\n{shown}{fence}\n\n");
        }
        text
    }
}

fn row(set: &Value, model: &str) -> String {
    let estimate = |key: &str| {
        let interval = &set[format!("{key}_interval")];
        match [&set[key], &interval[0], &interval[1]].map(Value::as_f64) {
            [Some(mean), Some(low), Some(high)] => format!("{mean:.3} [{low:.3}, {high:.3}]"),
            [mean, ..] => mean.map_or("none".to_owned(), |mean| format!("{mean:.3}")),
        }
    };
    let label = code(set["label"].as_str().unwrap_or_default()).replace('|', "\\|");
    let [tasks, trained_on, episodes] = ["tasks", "trained_on", "episodes"].map(|key| &set[key]);
    let (score, pass) = (estimate("score"), estimate("pass_at_1"));
    format!("| {label} | {model} | {tasks} | {trained_on} | {episodes} | {score} | {pass} |\n")
}

/// Text that Markdown shows as it is.
fn code(text: &str) -> String {
    let (ticks, text) = ("`".repeat(longest_backticks(text) + 1), text.replace(['\n', '\r'], " "));
    let space = if ticks.len() > 1 { " " } else { "" };
    format!("{ticks}{space}{text}{space}{ticks}")
}

fn longest_backticks(text: &str) -> usize {
    text.split(|character| character != '`').map(str::len).max().unwrap_or(0)
}
