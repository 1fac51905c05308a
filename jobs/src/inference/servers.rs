//! The run's sampling servers: starting them, and checking that they hold the trainer's base.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use arc_data::files::{bad_input, read_json};
use arc_model::{Footprint, LoraSettings, Precision, Quantization, TensorFiles};
use arc_rollout::servers::{Base, BaseDifference, Launch, Launched, Pool, ServerApi};
use arc_settings::{Config, Purpose};
use serde_json::Value;

use crate::hardware::Hardware;
use crate::job::Job;
use crate::signals::catch_signals;

/// What vLLM takes of a GPU by default.
const SERVER_SHARE: f64 = 0.9;

pub(crate) struct Servers<'a> {
    pub(super) job: &'a Job,
    hardware: Hardware<'a>,
    config: &'a Config,
    purpose: Purpose,
    /// `None` if the config names servers that are running, or has none.
    launched: Option<Launched>,
}

/// Starts the config's servers on this machine, hands `take` their URLs once they answer, and stops
/// them on SIGINT or SIGTERM.
pub fn serve(
    job: &Job,
    host: &str,
    port: u16,
    take: impl FnOnce(&[String]) -> Result<()>,
) -> Result<()> {
    if job.config.servers.api == ServerApi::None {
        let hint = r#"set `servers.api` to "vllm" or "sglang""#;
        return Err(bad_input("the config has no servers", hint));
    }
    catch_signals(job)?;

    let mut servers = Servers::new(job, Purpose::Rl);
    servers.launched = Some(servers.launch(job.config.lora.size(), host, Some(port))?);
    servers.connect()?;
    take(servers.urls())?;
    while job.cancellation.sleep(Duration::from_secs(3600)).is_ok() {}
    Ok(())
}

impl<'a> Servers<'a> {
    pub(crate) fn new(job: &'a Job, purpose: Purpose) -> Self {
        Self { job, hardware: Hardware::of(job), config: &job.config, purpose, launched: None }
    }

    pub(crate) fn check_quantization(&self) -> Result<()> {
        let finding = match self.config.model.quantization {
            Quantization::None => return Ok(()),
            Quantization::Nf4 => "NF4, and the servers' is not",
            Quantization::Fp8 => "FP8, and the servers' is not rounded in the same way",
        };
        self.tolerate(BaseDifference::Quantization, &format!("the trainer's base is in {finding}"))
    }

    /// Launches them if that is ours to do. They start while the trainer loads its model.
    pub(crate) fn start(&mut self, lora: LoraSettings) -> Result<()> {
        if !self.config.servers.urls.is_empty() {
            return Ok(());
        }
        let trains = self.purpose == Purpose::Rl || self.config.trains_at_test_time();
        if trains && self.hardware.device.gpus > 0 {
            self.check_own_gpus()?;
        }
        self.launched = Some(self.launch(lora, "127.0.0.1", None)?);
        Ok(())
    }

    fn check_own_gpus(&self) -> Result<()> {
        let devices = &self.config.devices;
        let trainers = if devices.rl.is_empty() { &[0][..] } else { &devices.rl };
        let Some(gpu) = devices.servers.iter().find(|gpu| trainers.contains(gpu)) else {
            return Ok(());
        };
        let message = format!("GPU {gpu} is both the trainer's and in `devices.servers`");
        Err(bad_input(message, "give `devices.rl` and `devices.servers` different GPUs"))
    }

    /// What `rl` would find only when it starts them.
    pub(crate) fn check_plan(&self) -> Result<()> {
        let Config { servers, devices, .. } = self.config;
        let hardware = self.hardware;
        let progress = &self.job.host.progress;
        // The lists of `[devices]` are for one node.
        let follows_lists = hardware.machine.nodes == 1;
        let mut busy = devices.sft.iter().chain(&devices.rl).chain(&devices.servers);
        if follows_lists && let Some(gpu) = busy.find(|gpu| devices.eval.contains(gpu)) {
            progress.warn(format!("GPU {gpu} is in `devices.eval` and in another list, so `eval --watch` would share it"));
        }
        if servers.api == ServerApi::None || !servers.urls.is_empty() {
            return Ok(());
        }
        if follows_lists {
            self.check_own_gpus()?;
        }
        if servers.program().is_none() {
            let message =
                format!("the servers' program `{}` is not installed here", servers.words()[0]);
            // A plan is often made on another machine than the run's.
            if !servers.command.is_empty() && hardware.machine.imagined.is_none() {
                return Err(bad_input(message, "correct `servers.command`"));
            }
            progress.warn(message);
        }
        let size = Footprint { config: hardware.shape, runtime: hardware.runtime() };
        let memory =
            SERVER_SHARE * (hardware.device.memory_bytes * servers.gpus_each as u64) as f64;
        let fitting =
            (memory as u64).saturating_sub(size.weights()) / size.cache(hardware.budget.max_tokens);
        if hardware.device.gpus > 0 && fitting < servers.episodes_each as u64 {
            progress.warn(format!(
                "a server has room for {fitting} whole episodes, and `servers.episodes_each` is {}: long \
                 ones would be dropped and computed again; lower it, or raise `servers.gpus_each`",
                servers.episodes_each
            ));
        }
        Ok(())
    }

    fn launch(&self, lora: LoraSettings, host: &str, port: Option<u16>) -> Result<Launched> {
        let (mut settings, logs) =
            (self.config.servers.clone(), self.config.run.dir.join("servers"));
        // The user's own flags come last, and so win.
        settings.flags.splice(..0, self.flags_for_layers().iter().map(|&flag| flag.to_owned()));
        // This process may be on the CPU while the servers have GPUs.
        let is_bf16 = match self.hardware.device.gpus {
            0 => self.hardware.runtime().bytes_per_number() == 2,
            _ => self.config.model.dtype != Precision::Fp32,
        };
        let model = &self.job.model;
        let launch = Launch {
            settings: &settings,
            key: &settings.key(&logs)?,
            gpus: self.server_gpus()?,
            model: &model.weights_folder()?.canonicalize()?,
            dtype: if is_bf16 { "bfloat16" } else { "float32" },
            overrides: self.config.model.yarn.and(model.shape.yarn_keys()),
            rank: lora.rank,
            max_tokens: self.hardware.budget.max_tokens,
            host,
            port,
            logs: &logs,
        };
        let launched = launch.start()?;
        let urls = launched.urls.join(", ");
        self.job.host.progress.note(format!("starting {urls}; logs are in {}", logs.display()));
        Ok(launched)
    }

    /// What a server needs for an adapter on other layers than a Llama's.
    fn flags_for_layers(&self) -> &'static [&'static str] {
        let has_experts = self.config.lora.targets.iter().any(|name| name == "experts");
        match self.config.servers.api {
            ServerApi::Sglang if self.job.model.shape.is_foreign() => {
                &["--lora-target-modules", "all"]
            }
            ServerApi::Vllm if has_experts => &["--enable-mixed-moe-lora-format"],
            _ => &[],
        }
    }

    /// Each server's `CUDA_VISIBLE_DEVICES`. A machine without GPUs gets one server.
    fn server_gpus(&self) -> Result<Vec<String>> {
        let (gpus, each) = (&self.config.devices.servers, self.config.servers.gpus_each);
        if self.hardware.device.gpus == 0 {
            return Ok(vec![String::new()]);
        }
        if gpus.is_empty() || gpus.len() % each != 0 {
            let message =
                format!("`devices.servers` has {} GPUs, and a server takes {each}", gpus.len());
            return Err(bad_input(message, "list GPUs for whole servers, or give `servers.urls`"));
        }
        self.hardware.device.check("devices.servers", gpus)?;
        // The config counts the GPUs that this process sees, which a scheduler may have chosen.
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let visible: Vec<&str> =
            visible.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        let name = |gpu: &usize| visible.get(*gpu).map_or(gpu.to_string(), ToString::to_string);
        let lists = gpus.chunks(each).map(|own| own.iter().map(name).collect::<Vec<_>>());
        Ok(lists.map(|names| names.join(",")).collect())
    }

    pub(crate) fn tolerate(&self, difference: BaseDifference, finding: &str) -> Result<()> {
        if self.config.servers.allow_different.contains(&difference) {
            let effect = match self.purpose {
                Purpose::Rl => "episodes are a little off-policy",
                _ => "answers may differ from those of the model that was trained",
            };
            self.job.host.progress.warn(format!("{finding}, so {effect}"));
            return Ok(());
        }
        let name = serde_json::to_string(&difference)?;
        let hint = format!("make them the same, or add {name} to `servers.allow_different`");
        Err(bad_input(finding, hint))
    }

    fn urls(&self) -> &[String] {
        self.launched.as_ref().map_or(&self.config.servers.urls, |launched| &launched.urls)
    }

    /// Waits for the servers, and checks what they report of their models.
    pub(crate) fn connect(&self) -> Result<Pool<'a>> {
        let Job { model, cancellation, .. } = self.job;
        let progress = &self.job.host.progress;
        let (settings, stop_id) = (&self.config.servers, model.format.stop_id());
        let key = settings.key(&self.config.run.dir.join("servers"))?;
        let pool =
            Pool::new(self.urls(), settings, &key, stop_id, cancellation, progress.warner())?;
        let pool = pool.with_stop_ids(model.format.stop_ids());
        progress.note(format!("waiting for {}", self.urls().join(", ")));
        let bases = pool.bases(|| self.launched.as_ref().map_or(Ok(()), Launched::check))?;
        bases.iter().try_for_each(|base| self.check(base))?;
        Ok(pool)
    }

    /// A folder that both see is compared by its weights, and else by the last part of its name.
    /// A quantised copy has other weights, and its name goes on, as in `Qwen3-14B-AWQ`.
    fn check_model(&self, Base { url, names, quantization, .. }: &Base) -> Result<()> {
        let [name, root] = names;
        let model = &self.job.model;
        let finding =
            format!("{url} serves `{name}`, and the config has `{}`", model.settings.name);
        let fingerprint = |folder: &Path| TensorFiles::of_model(folder)?.fingerprint();
        let last_part = |path: &Path| path.file_name().map(|part| part.to_ascii_lowercase());
        let ours = [Path::new(&model.settings.name), &model.folder.path].map(last_part);
        let is_same = match (fingerprint(Path::new(root)), fingerprint(&model.folder.path)) {
            (Ok(theirs), Ok(ours)) if Path::new(root).is_absolute() => theirs == ours,
            _ => names.iter().any(|theirs| ours.contains(&last_part(Path::new(theirs)))),
        };
        let goes_on = |theirs: &String| {
            let theirs = last_part(Path::new(theirs)).unwrap_or_default();
            let mut ours = ours.iter().flatten();
            ours.any(|ours| theirs.as_encoded_bytes().starts_with(ours.as_encoded_bytes()))
        };
        if is_same || (quantization.is_some() && names.iter().any(goes_on)) {
            return Ok(());
        }
        self.tolerate(BaseDifference::Name, &finding)
    }

    fn check(&self, base @ Base { url, max_tokens, quantization, .. }: &Base) -> Result<()> {
        let model = &self.job.model;
        // RL compares the servers' log-probabilities with its trainer's instead.
        if self.purpose != Purpose::Rl && self.launched.is_none() {
            self.check_model(base)?;
        }
        // A model that is stored quantised, such as GPT-OSS, is the same on both sides.
        let own: Value = read_json(&model.folder.path.join("config.json"))?;
        let stored = own["quantization_config"]["quant_method"].as_str();
        if let Some(method) = quantization.as_deref().filter(|method| Some(*method) != stored) {
            let finding = format!("{url} has a base that is quantised by {method}");
            self.tolerate(BaseDifference::Quantization, &finding)?;
        }
        let Some(max_tokens) = *max_tokens else { return Ok(()) };
        // A server does not say how it scales positions, but it takes more only if it does.
        let unscaled = model.own_positions;
        let (is_scaled, should_be) = (max_tokens > unscaled, model.shape.positions() > unscaled);
        if self.launched.is_none() && is_scaled != should_be {
            let which = match is_scaled {
                true => "has YaRN and the trainer has not",
                false => "seems to lack the trainer's YaRN",
            };
            let finding =
                format!("{url} {which}: it takes {max_tokens} tokens, and the model {unscaled}");
            self.tolerate(BaseDifference::Yarn, &finding)?;
        }
        let most = self.job.budget.max_tokens;
        if max_tokens < most {
            let message =
                format!("{url} takes {max_tokens} tokens, and an episode may have {most}");
            return Err(bad_input(message, "start it with more, or lower `episode.max_tokens`"));
        }
        Ok(())
    }
}
