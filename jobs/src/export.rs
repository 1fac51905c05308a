//! A checkpoint as a folder that transformers and the inference servers load.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use arc_files::{bad_input, read_json, write_file, write_folder, write_json};
use arc_masking::ChatFormat;
use arc_model::{Adapter, Precision, Quantization, Runtime};
use arc_runfolder::{ADAPTER_RECORD, FORMAT_VERSION, RunFolder, read_versioned};
use arc_setup::BaseModel;
use serde_json::{Map, Value, json};

const TEMPLATE: &str = "chat_template.jinja";
/// Servers need these to load a multimodal model, even for text alone.
const PROCESSORS: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

pub(crate) fn export(
    run: RunFolder,
    model: &BaseModel,
    checkpoint: Option<&str>,
    out: &Path,
    merge: bool,
) -> Result<()> {
    let name = checkpoint.or(run.last_stage()).unwrap_or("sft");
    let missing = || bad_input("`base` has no adapter to export", "name sft or rl");
    let adapter = run.find_adapter(name)?.ok_or_else(missing)?;
    check_replaceable(out)?;
    run.check_model_of(Some(&adapter))?;
    let (base, settings) = (model.weights_folder()?, &model.settings);
    let mut record = run.adapter_record(&adapter)?;
    write_folder(out, |folder| {
        if merge {
            model.merge(&adapter, folder)?;
            write_generation_config(model.format.stop_ids(), &base, folder)?;
            for name in PROCESSORS.into_iter().filter(|name| base.join(name).exists()) {
                write_file(&folder.join(name), fs::read(base.join(name))?)?;
            }
        } else {
            let runtime = Runtime::new(Precision::Fp32, None);
            Adapter::read(&adapter, &model.shape, runtime)?.save(folder, &model.name())?;
        }
        write_tokenizer(&model.format, &base, folder)?;
        write_file(&folder.join("README.md"), run.model_card(name, &adapter, merge)?)?;
        let names = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name());
        record["exported"] = names.map(|name| name.to_string_lossy().into_owned()).collect();
        record["format_version"] = FORMAT_VERSION.into();
        write_json(&folder.join(ADAPTER_RECORD), &record)
    })?;
    if !merge && (settings.yarn.is_some() || settings.quantization != Quantization::None) {
        run.progress
            .warn(format!("give the adapter's base {}, or export with --merge", model.variation()));
    }
    run.progress.note(format!("{name} is in {}", out.display()));
    Ok(())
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
    write_json(&folder.join("tokenizer_config.json"), &config)?;
    write_file(&folder.join(TEMPLATE), format.template())
}

fn read_if_there(path: &Path) -> Result<Map<String, Value>> {
    if path.exists() { read_json(path) } else { Ok(Map::new()) }
}
