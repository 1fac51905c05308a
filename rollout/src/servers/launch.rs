//! Starts vLLM or SGLang servers with the flags that RL needs.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use arc_data::files::bad_input;
use serde_json::{Map, Value};
use tempfile::TempPath;

use crate::servers::api::ServerApi;
use crate::servers::keys::write_sglang_config;
use crate::servers::settings::ServerSettings;
use crate::servers::supervisor::{ServerProcess, Supervisor};

/// The only values that vLLM accepts for `--max-lora-rank`.
const VLLM_LORA_RANKS: [u32; 9] = [1, 8, 16, 32, 64, 128, 256, 320, 512];
const SGLANG_LORA_TARGETS: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
const SGLANG_CONFIG_FLAG: &str = "--config";

/// A description of the servers to start on this machine.
pub struct Launch<'a> {
    pub settings: &'a ServerSettings,
    /// The API key that the servers must require of every request.
    pub key: &'a str,
    /// The folder of the base model.
    pub model: &'a Path,
    /// `bfloat16` or `float32`.
    pub dtype: &'a str,
    /// Whether the KV cache is in FP8, and not in `dtype`.
    pub has_fp8_cache: bool,
    /// Values that replace those in the model's `config.json`.
    pub overrides: Option<Map<String, Value>>,
    /// The LoRA rank of the adapters that the servers will load.
    pub rank: u32,
    /// The longest context, in tokens.
    pub max_tokens: usize,
    /// The `CUDA_VISIBLE_DEVICES` of each server. One server is started for each entry.
    pub gpus: Vec<String>,
    pub host: &'a str,
    /// The first server's port, from which the other servers count up. `None` picks free ports.
    pub port: Option<u16>,
    /// The folder for the servers' logs.
    pub logs: &'a Path,
}

/// Servers that run until this value is dropped, or until this process ends in any way.
pub struct Launched {
    pub urls: Vec<String>,
    supervisor: Supervisor,
    /// The file stays as long as the servers, because a restarted server reads it again.
    _sglang_config: Option<TempPath>,
}

impl Launched {
    /// Fails if any server has died since the start, even if it has been restarted.
    pub fn check(&self) -> Result<()> {
        self.supervisor.check()
    }
}

impl Launch<'_> {
    /// Returns once the processes exist. The servers may need minutes more before they answer.
    pub fn start(&self) -> Result<Launched> {
        std::fs::create_dir_all(self.logs)?;
        let ports = self.free_ports()?;

        let mut extra_flags = self.settings.flags.clone();
        let mut sglang_config = None;
        if self.settings.api == ServerApi::Sglang {
            let user_config = take_config_flag(&mut extra_flags);
            sglang_config = Some(write_sglang_config(self.logs, self.key, user_config.as_deref())?);
        }

        let mut processes = Vec::new();
        let mut urls = Vec::new();
        for (port, gpus) in ports.into_iter().zip(&self.gpus) {
            let mut command = self.command(port, gpus)?;
            // The key goes into a private file or a variable, as any user can read the arguments.
            match &sglang_config {
                Some(file) => command.arg(SGLANG_CONFIG_FLAG).arg(file),
                None => command.env("VLLM_API_KEY", self.key),
            };
            // The user's flags come last, and so override ours.
            command.args(&extra_flags);

            let log = self.logs.join(format!("{}-{port}.log", self.host));
            processes.push(ServerProcess::new(command, log));
            urls.push(format!("http://{}:{port}", self.host));
        }

        let supervisor = Supervisor::start(processes)?;
        Ok(Launched { urls, supervisor, _sglang_config: sglang_config })
    }

    /// A port for each server.
    fn free_ports(&self) -> Result<Vec<u16>> {
        // All listeners stay open until the end, so that no free port is picked twice.
        let mut listeners = Vec::new();
        for index in 0..self.gpus.len() {
            let port = self.port.map_or(0, |first| first.saturating_add(index as u16));
            let listener = TcpListener::bind((self.host, port)).map_err(|error| {
                let message = format!("cannot listen on {}:{port}: {error}", self.host);
                bad_input(message, "choose another host or port")
            })?;
            listeners.push(listener);
        }
        listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect()
    }

    /// The command of one server, without the API key and the user's flags.
    fn command(&self, port: u16, gpus: &str) -> Result<Command> {
        let is_sglang = self.settings.api == ServerApi::Sglang;
        let words = self.settings.words();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).arg(self.model);

        if is_sglang {
            self.add_sglang_flags(&mut command);
        } else {
            self.add_vllm_flags(&mut command);
        }
        command.arg("--enable-lora");
        command.args(["--dtype", self.dtype]);
        if self.has_fp8_cache {
            command.args(["--kv-cache-dtype", "fp8_e4m3"]);
        }
        command.args(["--host", self.host]);
        command.args(["--port", &port.to_string()]);
        if let Some(overrides) = &self.overrides {
            let flag = if is_sglang { "--json-model-override-args" } else { "--hf-overrides" };
            command.args([flag, &Value::from(overrides.clone()).to_string()]);
        }

        self.settings.set_environment(&mut command)?;
        command.env("CUDA_VISIBLE_DEVICES", gpus);
        command.env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1");
        Ok(command)
    }

    fn add_sglang_flags(&self, command: &mut Command) {
        command.args(["--context-length", &self.max_tokens.to_string()]);
        command.args(["--tp-size", &self.settings.gpus_each.to_string()]);
        command.args(["--max-lora-rank", &self.rank.to_string()]);
        command.arg("--lora-target-modules").args(SGLANG_LORA_TARGETS);
    }

    fn add_vllm_flags(&self, command: &mut Command) {
        let rank = VLLM_LORA_RANKS.into_iter().find(|rank| *rank >= self.rank).unwrap_or(self.rank);
        // Episodes may be using `staleness + 1` versions while the next version is loaded.
        let adapters = self.settings.staleness + 2;

        command.args(["--max-model-len", &self.max_tokens.to_string()]);
        command.args(["--tensor-parallel-size", &self.settings.gpus_each.to_string()]);
        command.args(["--max-lora-rank", &rank.to_string()]);
        command.args(["--max-loras", &adapters.to_string()]);
        command.arg("--enable-prefix-caching");
    }
}

/// Removes `--config FILE` from `flags`, and returns the file.
fn take_config_flag(flags: &mut Vec<String>) -> Option<PathBuf> {
    let position = flags.iter().position(|flag| flag == SGLANG_CONFIG_FLAG)?;
    let file = PathBuf::from(flags.get(position + 1)?);
    flags.drain(position..position + 2);
    Some(file)
}
