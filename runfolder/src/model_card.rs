//! Writes the model card of an exported checkpoint: a README with its base model, a command to
//! serve it, its scores, and the settings that it was trained with.

use std::fs;

use arc_data::files::printable;
use serde_json::{Value, json};

use crate::folder::RunFolder;
use crate::identity::{Identity, Steps};
use crate::layout::{RESULT, read_versioned};

impl RunFolder<'_> {
    /// The card for `checkpoint`, whose adapter has this checksum and LoRA rank. If the adapter has
    /// been merged into the base model, `merged` is the share of the adapter's update that survived
    /// rounding.
    pub fn model_card(
        &self,
        checkpoint: &str,
        identity: &Identity,
        sha256: &str,
        rank: u32,
        merged: Option<f64>,
    ) -> String {
        // A local folder's path would mean nothing to a reader, and the hub refuses it as a
        // `base_model`.
        let model_name = self.model.name();
        let (base, base_model_field) = if self.base_is_from_hub() {
            (code(&model_name), format!("base_model: {}\n", json!(model_name)))
        } else {
            (code(model_name.rsplit('/').next().unwrap_or_default()), String::new())
        };
        let (library, kind) = match merged {
            Some(_) => ("transformers", "with a LoRA adapter merged in"),
            None => ("peft", "as the base of a LoRA adapter"),
        };
        let rounding = merged.map_or(String::new(), |kept_share| {
            format!(
                "The scores are the adapter's, before the merge. Rounding has left {:.1}% of its \
                 update in these weights.\n\n",
                100.0 * kept_share
            )
        });

        let format = self.model.format.family();
        let results_folder = self.results_of(checkpoint);
        let checkpoint_name =
            code(&results_folder.file_name().unwrap_or_default().to_string_lossy());
        let serving = self.serving_section(rank, merged.is_some());
        let scores = self.scores_section(sha256, identity);
        let recipe = recipe_section(identity);
        format!(
            "---\n{base_model_field}library_name: {library}\npipeline_tag: text-generation\n\
             tags: [arc-train, lora]\n---\n\n\
             # {base}, trained with arc-train\n\n\
             This is {base} {kind}: checkpoint {checkpoint_name}, whose weights have the \
             SHA-256 `{sha256}`. Use the chat template in this folder, which is the `{format}` \
             format exactly as it was trained.\n\n\
             ## Serving\n\n{serving}\n## Scores\n\n{rounding}{scores}\n## Recipe\n\n{recipe}"
        )
    }

    fn base_is_from_hub(&self) -> bool {
        self.model.folder.revision.is_some()
    }

    /// The command names the chat template, because vLLM does not look for one in an adapter's
    /// folder.
    fn serving_section(&self, rank: u32, is_merged: bool) -> String {
        let base =
            if self.base_is_from_hub() { self.model.name() } else { "BASE_MODEL".to_owned() };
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

    /// The best evaluation of exactly these weights, with the base model's scores under the same
    /// settings.
    fn scores_section(&self, sha256: &str, identity: &Identity) -> String {
        let results = self.stored_eval_results();
        let harness_difference =
            |result: &Value| identity.harness_difference(result.get("harness")?);

        // Prefer an evaluation with the harness of training, then a complete one, then the largest.
        let of_these_weights = results.iter().filter(|result| result["adapter_sha256"] == sha256);
        let best = of_these_weights.max_by_key(|result| {
            (
                harness_difference(result).is_none(),
                result["failed"] == 0,
                result["episodes"].as_u64(),
            )
        });
        let Some(result) = best else {
            return "These weights have not been evaluated.\n".to_owned();
        };
        let base_result = results
            .iter()
            .find(|other| other["checkpoint"] == "base" && other["settings"] == result["settings"]);

        let mut text = score_table(result, base_result);
        text += "\nThe score counts two attempts for each task. Brackets hold 95% intervals.\n";
        if let Some(sampling) = result.get("sampling") {
            text += &format!("\nThe episodes were sampled with {}.\n", code(&sampling.to_string()));
        }
        if let Some(difference) = harness_difference(result) {
            text += &format!("\nTheir harness was not that of training: {}.\n", code(&difference));
        }
        text
    }

    /// Every readable result in the run's `eval` folder.
    fn stored_eval_results(&self) -> Vec<Value> {
        let Ok(entries) = fs::read_dir(self.dir().join("eval")) else { return Vec::new() };
        entries
            .flatten()
            .filter_map(|entry| read_versioned(&entry.path().join(RESULT)).ok())
            .collect()
    }
}

/// The settings of each range of training steps.
fn recipe_section(identity: &Identity) -> String {
    if identity.recipe.is_empty() {
        return "The adapter comes from outside this run, so its recipe is not known.\n".into();
    }
    let mut text = String::new();
    for Steps { stage, first, last, settings } in &identity.recipe {
        let fence = "`".repeat(3.max(longest_backtick_run(settings) + 1));
        let stage = code(stage);
        let settings = printable(settings);
        text += &format!("{stage}, steps {first} to {last}:\n\n{fence}toml\n{settings}{fence}\n\n");
    }
    text
}

/// One row for each set of tasks, below the base model's row for the same set if there is one.
fn score_table(result: &Value, base_result: Option<&Value>) -> String {
    let mut table = "| Set | Model | Tasks | Trained on | Episodes | Score | pass@1 |\n\
                     |---|---|---|---|---|---|---|\n"
        .to_owned();
    let base_sets = base_result.map_or(&[][..], sets_of);
    for set in sets_of(result) {
        let base_set = base_sets.iter().find(|other| {
            other["fingerprint"] == set["fingerprint"] && other["max_calls"] == set["max_calls"]
        });
        if let Some(base_set) = base_set {
            table += &score_row(base_set, "base");
        }
        table += &score_row(set, "this");
    }
    table
}

fn sets_of(result: &Value) -> &[Value] {
    result["sets"].as_array().map_or(&[], Vec::as_slice)
}

fn score_row(set: &Value, model: &str) -> String {
    let label = code(set["label"].as_str().unwrap_or_default()).replace('|', "\\|");
    let tasks = &set["tasks"];
    let trained_on = &set["trained_on"];
    let episodes = match set["failed"].as_u64() {
        Some(failed @ 1..) => format!("{}, **incomplete**: {failed} are missing", set["episodes"]),
        _ => set["episodes"].to_string(),
    };
    let score = estimate_cell(set, "score");
    let pass_at_1 = estimate_cell(set, "pass_at_1");
    format!("| {label} | {model} | {tasks} | {trained_on} | {episodes} | {score} | {pass_at_1} |\n")
}

/// A set's metric, followed by its interval if it has one.
fn estimate_cell(set: &Value, key: &str) -> String {
    let Some(mean) = set[key].as_f64() else { return "none".to_owned() };
    let interval = &set[format!("{key}_interval")];
    match (interval[0].as_f64(), interval[1].as_f64()) {
        (Some(low), Some(high)) => format!("{mean:.3} [{low:.3}, {high:.3}]"),
        _ => format!("{mean:.3}"),
    }
}

/// Wraps text in a Markdown code span, so that nothing in the text is read as markup.
fn code(text: &str) -> String {
    let ticks = "`".repeat(longest_backtick_run(text) + 1);
    let one_line = text.replace(['\n', '\r'], " ");
    let text = printable(&one_line);
    let space = if ticks.len() > 1 { " " } else { "" };
    format!("{ticks}{space}{text}{space}{ticks}")
}

fn longest_backtick_run(text: &str) -> usize {
    text.split(|character| character != '`').map(str::len).max().unwrap_or(0)
}
