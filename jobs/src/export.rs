//! A checkpoint as a folder that transformers and the inference servers load.

use arc_data::files::failure;
use arc_runfolder::BaseModel;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use arc_data::files::{
    bad_input, check_not_input, read_json, sha256_of, write_file, write_folder, write_json,
};
use arc_masking::ChatFormat;
use arc_model::{ADAPTER_WEIGHTS, Adapter, LoraSettings, Precision, Quantization, Runtime};
use arc_runfolder::{ADAPTER_RECORD, read_versioned};
use serde_json::{Map, Value, json};

use crate::job::Job;

const TEMPLATE: &str = "chat_template.jinja";
/// Servers need these to load a multimodal model, even for text alone.
const PROCESSORS: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

/// A merged model must keep this share of the adapter's update.
const LEAST_KEPT: f64 = 0.9;

#[derive(Clone, Copy)]
pub enum ExportKind {
    Adapter,
    /// A whole model. Rounding its weights can take most of a small update away.
    Merged {
        allows_lost_update: bool,
    },
}

/// Writes `checkpoint`, by default the last stage's adapter, as the folder `out`. That folder must be
/// missing, empty, or an earlier export.
pub fn export(job: &Job, checkpoint: Option<&str>, out: &Path, kind: ExportKind) -> Result<()> {
    let run = job.run_folder();
    let model = &job.model;
    let checkpoint = checkpoint.map(|name| run.resolve(name)).transpose()?;
    let name = checkpoint.as_deref().or(run.last_stage()).unwrap_or("sft");
    let missing = || bad_input("`base` has no adapter to export", "name sft or rl");
    let adapter = run.find_adapter(name)?.ok_or_else(missing)?;
    check_not_input(out, &[model.folder.path.clone(), adapter.clone()])?;
    check_replaceable(out)?;
    let weights = adapter.join(ADAPTER_WEIGHTS);
    let sha256 =
        sha256_of(&weights).map_err(|error| bad_input(format!("{error:#}"), "restore it"))?;
    let identity = run.open_adapter(&adapter)?;
    let rank = LoraSettings::of_adapter(&adapter)?.rank;
    let base = model.weights_folder()?;
    let settings = &model.settings;
    write_folder(out, |folder| {
        let kept = match kind {
            ExportKind::Merged { allows_lost_update } => {
                let kept = write_merged(model, &adapter, folder)?;
                let finding =
                    format!("rounding leaves {:.1}% of the adapter's update", 100.0 * kept);
                if kept < LEAST_KEPT && !allows_lost_update {
                    let hint = "export the adapter, without --merge; or merge with --set \
                        model.dtype=fp32, and serve it in fp32; or add --allow-lost-update";
                    return Err(bad_input(format!("{finding} in a merged model"), hint));
                }
                run.progress.note(finding);
                Some(kept)
            }
            ExportKind::Adapter => {
                let runtime = Runtime::new(Precision::Fp32, None);
                Adapter::read(&adapter, &model.shape, runtime)?.save(folder, &model.name())?;
                None
            }
        };
        // Training may have published another adapter under that name.
        let is_same = sha256_of(&weights)? == sha256;
        if !is_same {
            return Err(failure(
                format!("{name} changed while it was being read"),
                "run the command again",
            ));
        }
        write_tokenizer(&model.format, &base, folder)?;
        write_file(
            &folder.join("README.md"),
            run.model_card(name, &identity, &sha256, rank, kept),
        )?;
        let names = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name());
        let mut record = identity.to_json();
        record["exported"] = names.map(|name| name.to_string_lossy().into_owned()).collect();
        write_json(&folder.join(ADAPTER_RECORD), &record)
    })?;
    if matches!(kind, ExportKind::Adapter)
        && (settings.yarn.is_some() || settings.quantization != Quantization::None)
    {
        run.progress
            .warn(format!("give the adapter's base {}, or export with --merge", model.variation()));
    }
    run.progress.note(format!("{name} is in {}", out.display()));
    Ok(())
}

/// Returns the share of the update that the weights have kept.
fn write_merged(model: &BaseModel, adapter: &Path, folder: &Path) -> Result<f64> {
    let base = model.weights_folder()?;
    let kept = model.merge(adapter, folder)?;
    write_generation_config(model.format.stop_ids(), &base, folder)?;
    for name in PROCESSORS.into_iter().filter(|name| base.join(name).exists()) {
        write_file(&folder.join(name), fs::read(base.join(name))?)?;
    }
    Ok(kept)
}

/// The base's, with our stop tokens among those that end a turn.
fn write_generation_config(stop_ids: &[u32], base: &Path, folder: &Path) -> Result<()> {
    let mut config = read_if_there(&base.join("generation_config.json"))?;
    let given = config.remove("eos_token_id").unwrap_or_default();
    let given = given.as_array().cloned().unwrap_or(vec![given]);
    let stops: Vec<Value> = stop_ids.iter().map(|id| json!(id)).collect();
    let others = given.into_iter().filter(|id| id.is_number() && !stops.contains(id));
    config.insert("eos_token_id".to_owned(), stops.iter().cloned().chain(others).collect());
    // With this set, transformers would take the ids from config.json instead.
    config.remove("_from_model_config");
    write_json(&folder.join("generation_config.json"), &config)
}

/// Replacing a folder must lose nothing that an export did not put there.
fn check_replaceable(out: &Path) -> Result<()> {
    let record: Value = read_versioned(&out.join(ADAPTER_RECORD)).unwrap_or_default();
    let exported = record["exported"].as_array();
    let is_ours = |entry: fs::DirEntry| {
        let name = json!(entry.file_name().to_string_lossy());
        exported.is_some_and(|names| name == ADAPTER_RECORD || names.contains(&name))
    };
    if out.exists() && !fs::read_dir(out).is_ok_and(|entries| entries.flatten().all(is_ours)) {
        let message = format!("{} holds something other than an export", out.display());
        return Err(bad_input(message, "name a new or empty folder"));
    }
    Ok(())
}

fn write_tokenizer(format: &ChatFormat, base: &Path, folder: &Path) -> Result<()> {
    let tokenizer = fs::read(base.join("tokenizer.json")).context("cannot read tokenizer.json")?;
    write_file(&folder.join("tokenizer.json"), tokenizer)?;
    let mut config = read_if_there(&base.join("tokenizer_config.json"))?;
    config.entry("tokenizer_class").or_insert("PreTrainedTokenizerFast".into());
    config.insert("eos_token".to_owned(), format.decode(&[format.stop_id()]).into());
    // Older programs read the key, and newer ones the file.
    config.insert("chat_template".to_owned(), format.template().into());
    config.insert("response_template".to_owned(), format.response_template());
    write_json(&folder.join("tokenizer_config.json"), &config)?;
    write_file(&folder.join(TEMPLATE), format.template())
}

fn read_if_there(path: &Path) -> Result<Map<String, Value>> {
    if path.exists() { read_json(path) } else { Ok(Map::new()) }
}
