//! The program and the environment variables of a server that we start.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::servers::api::ServerApi;
use crate::servers::keys::{ADMIN_KEY_VARIABLE, admin_key_or_generate};
use crate::servers::settings::ServerSettings;

/// The prefixes of torchrun's variables, which would make a server act as a rank of the trainer.
const TORCHRUN_PREFIXES: [&str; 7] =
    ["RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_"];

impl ServerSettings {
    /// The start of a server's command line: the program, and its arguments up to the model's
    /// folder.
    pub fn words(&self) -> Vec<&str> {
        if !self.command.is_empty() {
            self.command.iter().map(String::as_str).collect()
        } else if self.api == ServerApi::Sglang {
            vec!["sglang", "serve", "--model-path"]
        } else {
            vec!["vllm", "serve"]
        }
    }

    /// The path of the server's program, or `None` if no such executable is installed.
    pub fn program(&self) -> Option<PathBuf> {
        which::which(self.words()[0]).ok()
    }

    /// Adjusts the environment variables that a server would inherit from this process.
    pub(super) fn set_environment(&self, command: &mut Command) -> Result<()> {
        for (name, value) in env::vars_os() {
            if breaks_a_server(&name.to_string_lossy(), &value.to_string_lossy()) {
                command.env_remove(name);
            }
        }

        command.env("PATH", self.search_path()?);
        if self.api == ServerApi::Sglang {
            command.env(ADMIN_KEY_VARIABLE, admin_key_or_generate()?);
        }
        Ok(())
    }

    /// Our `PATH` with the program's folder in front, as if the program's virtual environment were
    /// active. vLLM runs ninja from that folder.
    fn search_path(&self) -> Result<OsString> {
        let mut folders = Vec::new();
        if let Some(program) = self.program() {
            folders.extend(program.parent().map(PathBuf::from));
            // An installer may have put only a link to the program on the `PATH`.
            if let Ok(link_target) = program.canonicalize() {
                folders.extend(link_target.parent().map(PathBuf::from));
            }
        }

        let inherited = env::var_os("PATH").unwrap_or_default();
        folders.extend(env::split_paths(&inherited));
        Ok(env::join_paths(folders)?)
    }
}

fn breaks_a_server(name: &str, value: &str) -> bool {
    // This allocator setting suits the trainer, but breaks vLLM's all-reduce between GPUs.
    let expands_segments =
        name.ends_with("_ALLOC_CONF") && value.contains("expandable_segments:True");
    expands_segments || TORCHRUN_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
