//! Finds models in local folders or on the Hugging Face hub, and uploads them, through
//! `arc_train.hub`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arc_data::files::{bad_input, failure};
use arc_masking::{ChatFamily, ChatFormat};
use arc_runfolder::ModelFolder;
use pyo3::prelude::*;

/// The chat format of a model, given as a hub id or a folder. No weights are downloaded. Without a
/// `family`, the model's chat template decides.
pub(crate) fn chat_format(model: &str, family: Option<ChatFamily>) -> Result<ChatFormat> {
    let folder = model_folder(model, None, false)?;
    ChatFormat::open(&folder.path, family)
}

/// The folder `name` if it exists, and otherwise the download of the hub's model `name`.
pub(super) fn model_folder(
    name: &str,
    revision: Option<&str>,
    with_weights: bool,
) -> Result<ModelFolder> {
    let path = Path::new(name);
    if path.is_dir() {
        return Ok(ModelFolder { path: path.to_owned(), revision: None });
    }

    let looks_like_path = name.starts_with(['/', '.', '~']) || name.matches('/').count() > 1;
    if path.exists() || looks_like_path {
        let hint = "a model is a hub id, or the folder that holds config.json and tokenizer.json";
        return Err(bad_input(format!("the model {name} is not a folder"), hint));
    }

    let snapshot: PathBuf =
        call_hub(|hub| hub.call_method1("download", (name, with_weights, revision))?.extract())?;
    // The hub's cache names a snapshot's folder after its commit.
    let commit = snapshot.file_name().map(|commit| commit.to_string_lossy().into_owned());
    Ok(ModelFolder { path: snapshot, revision: commit })
}

/// The size of the weights that are still to be downloaded into a model's `snapshot` folder.
pub(super) fn missing_bytes(name: &str, snapshot: &Path) -> Result<u64> {
    call_hub(|hub| hub.call_method1("missing_bytes", (name, snapshot))?.extract())
}

/// Uploads `folder` as the hub's model `name`, and returns the model's URL.
pub(crate) fn push(folder: &Path, name: &str, public: bool) -> Result<String> {
    call_hub(|hub| hub.call_method1("upload", (folder, name, public))?.extract())
}

/// Runs `call` on the module `arc_train.hub`. A `HubError` becomes an error with a hint.
fn call_hub<T>(call: impl FnOnce(&Bound<PyModule>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        let hub = py.import("arc_train.hub")?;
        let error = match call(&hub) {
            Ok(answer) => return Ok(answer),
            Err(error) if error.is_instance(py, &hub.getattr("HubError")?) => error,
            Err(error) => return Err(error).context("cannot use the model hub"),
        };

        let (cause, hint, is_bad_name): (String, String, bool) =
            error.value(py).getattr("args")?.extract()?;
        Err(if is_bad_name { bad_input(cause, hint) } else { failure(cause, hint) })
    })
}
