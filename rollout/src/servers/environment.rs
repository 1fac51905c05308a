//! The program and the environment of a server that we start.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::Context;

use crate::servers::api::ServerApi;
use crate::servers::settings::ServerSettings;

/// torchrun's, which would make a server take itself for one of its ranks.
const RANK_VARIABLES: [&str; 7] =
    ["RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_"];
const KEY_FILE: &str = "key";
const ADMIN_KEY_VARIABLE: &str = "SGLANG_ADMIN_API_KEY";

/// For the servers that this process starts, where the user has set none.
static OWN_ADMIN_KEY: OnceLock<String> = OnceLock::new();

/// What SGLang wants for loading adapters.
pub(crate) fn admin_key() -> Option<String> {
    key_in(ADMIN_KEY_VARIABLE).or(OWN_ADMIN_KEY.get().cloned())
}

/// The key in that environment variable, if it holds one.
pub(crate) fn key_in(variable: &str) -> Option<String> {
    env::var(variable).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty())
}

fn random_key() -> std::io::Result<String> {
    let mut random = [0; 16];
    fs::File::open("/dev/urandom")?.read_exact(&mut random)?;
    Ok(format!("{:032x}", u128::from_le_bytes(random)))
}

impl ServerSettings {
    /// The user's key, or else the one in `folder`, which the run's commands on any node share.
    pub fn known_key(&self, folder: &Path) -> Option<String> {
        key_in(&self.key_variable).or_else(|| fs::read_to_string(folder.join(KEY_FILE)).ok())
    }

    /// The same, which the first of those commands makes.
    pub fn key(&self, folder: &Path) -> anyhow::Result<String> {
        let path = folder.join(KEY_FILE);
        let make = || {
            fs::create_dir_all(folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(random_key()?.as_bytes())?;
            // Another command may have been first, and its key then stays.
            let _ = draft.persist_noclobber(&path);
            fs::read_to_string(&path)
        };
        let key = self.known_key(folder).map_or_else(make, Ok);
        key.with_context(|| format!("cannot write {}", path.display()))
    }

    /// The words that start a server, before the model's folder.
    pub fn words(&self) -> Vec<&str> {
        match (&self.command[..], self.api) {
            ([], ServerApi::Sglang) => vec!["sglang", "serve", "--model-path"],
            ([], _) => vec!["vllm", "serve"],
            (words, _) => words.iter().map(String::as_str).collect(),
        }
    }

    /// Where its program is, if it is installed.
    pub fn program(&self) -> Option<PathBuf> {
        let name = Path::new(self.words()[0]);
        if name.components().count() > 1 {
            return std::path::absolute(name).ok().filter(|path| path.is_file());
        }
        env::split_paths(&env::var_os("PATH")?)
            .map(|folder| folder.join(name))
            .find(|path| path.is_file())
    }

    pub(crate) fn set_environment(&self, command: &mut Command) -> anyhow::Result<()> {
        for (name, value) in env::vars_os() {
            let (text, value) = (name.to_string_lossy(), value.to_string_lossy());
            // It suits the trainer, and breaks vLLM's all-reduce between GPUs.
            let is_expandable =
                text.ends_with("_ALLOC_CONF") && value.contains("expandable_segments:True");
            if is_expandable || RANK_VARIABLES.iter().any(|start| text.starts_with(start)) {
                command.env_remove(name);
            }
        }
        // As if its virtual environment were active: vLLM runs ninja from there. An installer may
        // have put only a link on the path.
        let programs =
            self.program().into_iter().flat_map(|path| [path.canonicalize().ok(), Some(path)]);
        let own = programs.flatten().filter_map(|path| Some(path.parent()?.to_owned())).rev();
        let usual = env::var_os("PATH").unwrap_or_default();
        command.env("PATH", env::join_paths(own.chain(env::split_paths(&usual)))?);
        if self.api == ServerApi::Sglang {
            let random = random_key()?;
            let own = || OWN_ADMIN_KEY.get_or_init(|| random).clone();
            command.env(ADMIN_KEY_VARIABLE, admin_key().unwrap_or_else(own));
        }
        Ok(())
    }
}
