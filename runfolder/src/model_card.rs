//! The README of an export: its base, how it was trained, and its scores.

use std::fs;
use std::path::Path;

use arc_data::files::printable;
use serde_json::{Value, json};

use crate::folder::RunFolder;
use crate::identity::{Identity, Steps};
use crate::layout::{RESULT, read_versioned};

impl RunFolder<'_> {
    /// For the checkpoint of that name, whose weights have that checksum and rank. A merged model
    /// comes with the share of the update that it has kept.
    pub fn model_card(
        &self,
        checkpoint: &str,
        identity: &Identity,
        sha256: &str,
        rank: u32,
        merged: Option<f64>,
    ) -> String {
        let model = self.model;
        // A folder's path would mean nothing to a reader, and the hub refuses it as a base.
        let (base, front) = match &model.folder.revision {
            Some(_) => (model.name(), format!("base_model: {}\n", json!(model.name()))),
            None => (model.name().rsplit('/').next().unwrap_or_default().to_owned(), String::new()),
        };
        let (library, kind) = match merged {
            Some(_) => ("transformers", "with a LoRA adapter merged in"),
            None => ("peft", "as the base of a LoRA adapter"),
        };
        let rounding = merged.map_or(String::new(), |kept| {
            format!(
                "The scores are the adapter's, before the merge. Rounding has left {:.1}% of its \
                 update in these weights.\n\n",
                100.0 * kept
            )
        });
        let base = code(&base);
        let format = model.format.family();
        let name = self.results_of(checkpoint);
        format!(
            "---\n{front}library_name: {library}\npipeline_tag: text-generation\n\
             tags: [arc-train, lora]\n---\n\n\
             # {base}, trained with arc-train\n\n\
             This is {base} {kind}: checkpoint {}, whose weights have the SHA-256 `{sha256}`. Use \
             the chat template in this folder, which is the `{format}` format exactly as it was \
             trained.\n\n\
             ## Serving\n\n{}\n## Scores\n\n{rounding}{}\n## Recipe\n\n{}",
            code(&name.file_name().unwrap_or_default().to_string_lossy()),
            self.serving(rank, merged.is_some()),
            self.scores(sha256, identity),
            recipe(identity),
        )
    }

    /// vLLM takes no template from an adapter's folder unless it is told to.
    fn serving(&self, rank: u32, is_merged: bool) -> String {
        let base = match self.model.folder.revision {
            Some(_) => self.model.name(),
            None => "BASE_MODEL".to_owned(),
        };
        let model = if is_merged {
            ".".to_owned()
        } else {
            let rank = rank.next_power_of_two().max(8);
            format!("{base} --enable-lora --lora-modules trained=. --max-lora-rank {rank}")
        };
        let mut text = format!(
            "In this folder:\n\n```sh\nvllm serve {model} --chat-template chat_template.jinja\n```\n"
        );
        let variation = self.model.variation();
        if !is_merged && (variation["quantization"] != "none" || !variation["yarn"].is_null()) {
            text += &format!(
                "\nThe adapter was trained on a base with `{variation}`, and needs the same.\n"
            );
        }
        text
    }

    /// The stored results of exactly those weights, after the base's under the same settings.
    fn scores(&self, sha256: &str, identity: &Identity) -> String {
        let read = |folder: &Path| read_versioned::<Value>(&folder.join(RESULT)).ok();
        let entries = fs::read_dir(self.dir().join("eval")).into_iter().flatten().flatten();
        let results: Vec<Value> = entries.filter_map(|entry| read(&entry.path())).collect();
        let other_harness = |result: &Value| identity.harness_difference(result.get("harness")?);
        let own = results.iter().filter(|result| result["adapter_sha256"] == sha256);
        let merit = |result: &&Value| {
            (other_harness(result).is_none(), result["failed"] == 0, result["episodes"].as_u64())
        };
        let Some(own) = own.max_by_key(merit) else {
            return "These weights have not been evaluated.\n".to_owned();
        };
        let is_base = |result: &&Value| {
            result["checkpoint"] == "base" && result["settings"] == own["settings"]
        };
        let base = results.iter().find(is_base).unwrap_or(&Value::Null);
        let sets = |result: &Value| result["sets"].as_array().cloned().unwrap_or_default();
        let mut table = "| Set | Model | Tasks | Trained on | Episodes | Score | pass@1 |\n\
                         |---|---|---|---|---|---|---|\n"
            .to_owned();
        for set in sets(own) {
            let is_same = |it: &Value| ["fingerprint", "max_calls"].iter().all(|k| it[k] == set[k]);
            table.extend(sets(base).into_iter().find(is_same).map(|it| row(&it, "base")));
            table += &row(&set, "this");
        }
        table += "\nThe score counts two attempts for each task. Brackets hold 95% intervals.\n";
        if let Some(sampling) = own.get("sampling") {
            table +=
                &format!("\nThe episodes were sampled with {}.\n", code(&sampling.to_string()));
        }
        if let Some(difference) = other_harness(own) {
            table += &format!("\nTheir harness was not that of training: {}.\n", code(&difference));
        }
        table
    }
}

fn recipe(identity: &Identity) -> String {
    if identity.recipe.is_empty() {
        return "The adapter comes from outside this run, so its recipe is not known.\n".into();
    }
    let part = |Steps { stage, first, last, settings }: &Steps| {
        let fence = "`".repeat(3.max(longest_backticks(settings) + 1));
        let settings = printable(settings);
        format!("{}, steps {first} to {last}:\n\n{fence}toml\n{settings}{fence}\n\n", code(stage))
    };
    identity.recipe.iter().map(part).collect()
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
    let episodes = match set["failed"].as_u64() {
        Some(failed @ 1..) => format!("{episodes}, **incomplete**: {failed} are missing"),
        _ => episodes.to_string(),
    };
    format!("| {label} | {model} | {tasks} | {trained_on} | {episodes} | {score} | {pass} |\n")
}

/// Text that Markdown shows as it is.
fn code(text: &str) -> String {
    let ticks = "`".repeat(longest_backticks(text) + 1);
    let text = text.replace(['\n', '\r'], " ");
    let text = printable(&text);
    let space = if ticks.len() > 1 { " " } else { "" };
    format!("{ticks}{space}{text}{space}{ticks}")
}

fn longest_backticks(text: &str) -> usize {
    text.split(|character| character != '`').map(str::len).max().unwrap_or(0)
}
