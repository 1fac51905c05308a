//! The API keys of servers: where they come from, and how SGLang gets its key in private.

use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use serde_json::Value;
use tempfile::{NamedTempFile, TempPath};

use crate::servers::settings::ServerSettings;

/// The environment variable with the second key that SGLang requires for loading adapters.
pub(super) const ADMIN_KEY_VARIABLE: &str = "SGLANG_ADMIN_API_KEY";
const KEY_FILE: &str = "key";

/// The admin key of the servers that this process starts, if the user has set no admin key.
static GENERATED_ADMIN_KEY: OnceLock<String> = OnceLock::new();

impl ServerSettings {
    /// The user's API key, or else the key that an earlier command stored in `folder`. All commands
    /// of a run share the stored key, on any node.
    pub fn known_key(&self, folder: &Path) -> Option<String> {
        key_from_variable(&self.key_variable)
            .or_else(|| fs::read_to_string(folder.join(KEY_FILE)).ok())
    }

    /// Like [`Self::known_key`], but generates and stores a key if none is known.
    pub fn key(&self, folder: &Path) -> Result<String> {
        match self.known_key(folder) {
            Some(key) => Ok(key),
            None => store_random_key(folder)
                .with_context(|| format!("cannot write {}", folder.join(KEY_FILE).display())),
        }
    }
}

/// `None` if the environment variable is unset or blank.
pub(super) fn key_from_variable(variable: &str) -> Option<String> {
    let key = env::var(variable).ok()?.trim().to_owned();
    (!key.is_empty()).then_some(key)
}

/// SGLang's admin key: the user's, or else the key that this process has generated.
pub(super) fn admin_key() -> Option<String> {
    key_from_variable(ADMIN_KEY_VARIABLE).or_else(|| GENERATED_ADMIN_KEY.get().cloned())
}

/// Like [`admin_key`], but generates a key if there is none.
pub(super) fn admin_key_or_generate() -> io::Result<String> {
    if let Some(key) = admin_key() {
        return Ok(key);
    }
    let key = random_key()?;
    Ok(GENERATED_ADMIN_KEY.get_or_init(|| key).clone())
}

/// Writes a file for SGLang's `--config` flag that sets the API key. Only the owner can read the
/// file, which is removed when the returned path is dropped.
///
/// SGLang reads this key from no environment variable, and every user of the machine could read
/// `--api-key KEY` in the process list. SGLang accepts only one config file, so the file begins
/// with a copy of `user_config`.
pub(super) fn write_sglang_config(
    folder: &Path,
    key: &str,
    user_config: Option<&Path>,
) -> Result<TempPath> {
    let mut yaml = String::new();
    if let Some(path) = user_config {
        yaml = fs::read_to_string(path).map_err(|error| {
            let message = format!("cannot read {}: {error}", path.display());
            bad_input(message, "check the file that follows `--config` in `servers.flags`")
        })?;
        yaml.push('\n');
    }
    // A JSON string is a quoted YAML string, so even a key of digits stays text.
    yaml += &format!("api-key: {}\n", Value::from(key));

    let write = || -> io::Result<TempPath> {
        // tempfile creates the file with mode 0600. SGLang insists on the extension.
        let mut file =
            tempfile::Builder::new().prefix("sglang-").suffix(".yaml").tempfile_in(folder)?;
        file.write_all(yaml.as_bytes())?;
        Ok(file.into_temp_path())
    };
    write().with_context(|| format!("cannot write SGLang's config in {}", folder.display()))
}

fn store_random_key(folder: &Path) -> io::Result<String> {
    fs::create_dir_all(folder)?;
    let mut draft = NamedTempFile::new_in(folder)?;
    draft.write_all(random_key()?.as_bytes())?;

    // If another command has stored a key in the meantime, its key stays and is returned.
    let path = folder.join(KEY_FILE);
    let _ = draft.persist_noclobber(&path);
    fs::read_to_string(&path)
}

fn random_key() -> io::Result<String> {
    let mut bytes = [0; 16];
    fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
