//! Writes a checkpoint as a folder that transformers and the inference servers can load.
//!
//! The folder holds the LoRA adapter or a merged model, the tokenizer with the chat template that
//! training used, a model card, and a record of how the adapter was trained.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use arc_data::files::{
    bad_input, check_not_input, failure, read_json, sha256_of, write_file, write_folder, write_json,
};
use arc_masking::ChatFormat;
use arc_model::{ADAPTER_WEIGHTS, Adapter, LoraSettings, Precision, Quantization, Runtime};
use arc_runfolder::{ADAPTER_RECORD, BaseModel, Identity, read_versioned};
use serde_json::{Map, Value, json};

use crate::job::Job;

const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Servers need these files to load a multimodal model, even for text alone.
const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

/// The share of the adapter's update that must survive the rounding of merged weights.
const MIN_KEPT_SHARE: f64 = 0.9;

#[derive(Clone, Copy)]
pub enum ExportKind {
    /// The LoRA adapter alone.
    Adapter,
    /// The base model with the adapter merged in. Rounding the weights can erase most of a small
    /// update, which is an error unless `allows_lost_update` is set.
    Merged { allows_lost_update: bool },
}

/// Writes `checkpoint`, by default the last stage's adapter, as the folder `out`. The folder must be
/// missing, empty, or an earlier export.
pub fn export(job: &Job, checkpoint: Option<&str>, out: &Path, kind: ExportKind) -> Result<()> {
    let run = job.run_folder();
    let model = &job.model;
    let checkpoint = checkpoint.map(|name| run.resolve(name)).transpose()?;
    let name = checkpoint.as_deref().or(run.last_stage()).unwrap_or("sft");
    let Some(adapter) = run.find_adapter(name)? else {
        return Err(bad_input("`base` has no adapter to export", "name sft or rl"));
    };
    check_not_input(out, &[model.folder.path.clone(), adapter.clone()])?;
    check_replaceable(out)?;

    let weights = adapter.join(ADAPTER_WEIGHTS);
    let sha256 =
        sha256_of(&weights).map_err(|error| bad_input(format!("{error:#}"), "restore it"))?;
    let identity = run.open_adapter(&adapter)?;
    let rank = LoraSettings::of_adapter(&adapter)?.rank;
    let base = model.weights_folder()?;

    write_folder(out, |folder| {
        let kept_share = write_weights(job, &adapter, folder, kind)?;
        // Training may have published another adapter under the same name in the meantime.
        if sha256_of(&weights)? != sha256 {
            let message = format!("{name} changed while it was being read");
            return Err(failure(message, "run the command again"));
        }
        write_tokenizer(&model.format, &base, folder)?;
        let card = run.model_card(name, &identity, &sha256, rank, kept_share);
        write_file(&folder.join("README.md"), card)?;
        write_record(&identity, folder)
    })?;

    let settings = &model.settings;
    let is_base_varied = settings.yarn.is_some() || settings.quantization != Quantization::None;
    if matches!(kind, ExportKind::Adapter) && is_base_varied {
        let variation = model.variation();
        run.progress.warn(format!("give the adapter's base {variation}, or export with --merge"));
    }
    run.progress.note(format!("{name} is in {}", out.display()));
    Ok(())
}

/// For a merged model, returns the share of the adapter's update that its weights have kept.
fn write_weights(
    job: &Job,
    adapter: &Path,
    folder: &Path,
    kind: ExportKind,
) -> Result<Option<f64>> {
    let model = &job.model;
    match kind {
        ExportKind::Adapter => {
            let runtime = Runtime::new(Precision::Fp32, None);
            Adapter::read(adapter, &model.shape, runtime)?.save(folder, &model.name())?;
            Ok(None)
        }
        ExportKind::Merged { allows_lost_update } => {
            let kept_share = write_merged(model, adapter, folder)?;
            let finding =
                format!("rounding leaves {:.1}% of the adapter's update", 100.0 * kept_share);
            if kept_share < MIN_KEPT_SHARE && !allows_lost_update {
                let hint = "export the adapter, without --merge; or merge with --set \
                    model.dtype=fp32, and serve it in fp32; or add --allow-lost-update";
                return Err(bad_input(format!("{finding} in a merged model"), hint));
            }
            job.host.progress.note(finding);
            Ok(Some(kept_share))
        }
    }
}

/// Returns the share of the adapter's update that the merged weights have kept.
fn write_merged(model: &BaseModel, adapter: &Path, folder: &Path) -> Result<f64> {
    let base = model.weights_folder()?;
    let kept_share = model.merge(adapter, folder)?;
    write_generation_config(model.format.stop_ids(), &base, folder)?;
    for name in PROCESSOR_FILES {
        if base.join(name).exists() {
            write_file(&folder.join(name), fs::read(base.join(name))?)?;
        }
    }
    Ok(kept_share)
}

/// Copies the base model's generation config, with `stop_ids` first among the tokens that end a turn.
fn write_generation_config(stop_ids: &[u32], base: &Path, folder: &Path) -> Result<()> {
    let mut config = read_object_or_empty(&base.join("generation_config.json"))?;
    let base_ids = match config.remove("eos_token_id").unwrap_or_default() {
        Value::Array(ids) => ids,
        single_id => vec![single_id],
    };
    let stops: Vec<Value> = stop_ids.iter().map(|id| json!(id)).collect();
    let others = base_ids.into_iter().filter(|id| id.is_number() && !stops.contains(id));
    config.insert("eos_token_id".to_owned(), stops.iter().cloned().chain(others).collect());

    // With this key set, transformers would take the ids from config.json instead.
    config.remove("_from_model_config");
    write_json(&folder.join("generation_config.json"), &config)
}

fn write_tokenizer(format: &ChatFormat, base: &Path, folder: &Path) -> Result<()> {
    let tokenizer = fs::read(base.join("tokenizer.json")).context("cannot read tokenizer.json")?;
    write_file(&folder.join("tokenizer.json"), tokenizer)?;

    let mut config = read_object_or_empty(&base.join("tokenizer_config.json"))?;
    config.entry("tokenizer_class").or_insert("PreTrainedTokenizerFast".into());
    config.insert("eos_token".to_owned(), format.decode(&[format.stop_id()]).into());
    // Older programs read the chat template from this key, and newer ones from its own file.
    config.insert("chat_template".to_owned(), format.template().into());
    config.insert("response_template".to_owned(), format.response_template());
    write_json(&folder.join("tokenizer_config.json"), &config)?;
    write_file(&folder.join(TEMPLATE_FILE), format.template())
}

/// Writes the adapter's record, with a list of the folder's files for [`check_replaceable`]. It must
/// be the last file that is written.
fn write_record(identity: &Identity, folder: &Path) -> Result<()> {
    let file_names = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name());
    let mut record = identity.to_json();
    record["exported"] = file_names.map(|name| name.to_string_lossy().into_owned()).collect();
    write_json(&folder.join(ADAPTER_RECORD), &record)
}

/// An export replaces `out`, so that folder may hold only what an earlier export put there.
fn check_replaceable(out: &Path) -> Result<()> {
    if !out.exists() {
        return Ok(());
    }
    let record: Value = read_versioned(&out.join(ADAPTER_RECORD)).unwrap_or_default();
    let exported_names = record["exported"].as_array();
    let was_exported = |entry: fs::DirEntry| {
        let name = json!(entry.file_name().to_string_lossy());
        exported_names.is_some_and(|names| name == ADAPTER_RECORD || names.contains(&name))
    };

    let is_export = fs::read_dir(out).is_ok_and(|entries| entries.flatten().all(was_exported));
    if !is_export {
        let message = format!("{} holds something other than an export", out.display());
        return Err(bad_input(message, "name a new or empty folder"));
    }
    Ok(())
}

fn read_object_or_empty(path: &Path) -> Result<Map<String, Value>> {
    if path.exists() { read_json(path) } else { Ok(Map::new()) }
}
