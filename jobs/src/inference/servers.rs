//! Launches a run's vLLM or SGLang servers, and connects to them. `server_checks.rs` checks that they
//! hold the trainer's base model.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::{CacheDtype, LoraSettings, Precision};
use arc_rollout::servers::{Launch, Launched, Pool, ServerApi};
use arc_settings::Purpose;

use crate::hardware::Hardware;
use crate::job::Job;
use crate::signals::catch_signals;

/// The sampling servers of a config. Dropping this stops the servers that it has launched.
pub(crate) struct Servers<'a> {
    pub(super) job: &'a Job,
    pub(super) purpose: Purpose,
    /// `None` if the config names servers that are already running, or has no servers.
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

    // The sleep fails as soon as a signal has cancelled the job.
    while job.cancellation.sleep(Duration::from_secs(3600)).is_ok() {}
    Ok(())
}

impl<'a> Servers<'a> {
    pub(crate) fn new(job: &'a Job, purpose: Purpose) -> Self {
        Self { job, purpose, launched: None }
    }

    /// Launches the servers, unless the config gives the URLs of running servers. This does not wait
    /// for them, so that the trainer can load its model meanwhile.
    pub(super) fn start(&mut self, lora: LoraSettings) -> Result<()> {
        let config = &self.job.config;
        if !config.servers.urls.is_empty() {
            return Ok(());
        }
        let has_trainer = self.purpose == Purpose::Rl || config.trains_at_test_time();
        if has_trainer && self.job.host.device.gpus > 0 {
            self.check_gpus_are_not_the_trainers()?;
        }
        self.launched = Some(self.launch(lora, "127.0.0.1", None)?);
        Ok(())
    }

    /// Waits until the servers answer, and checks what they report of their models.
    pub(super) fn connect(&self) -> Result<Pool<'a>> {
        let Job { config, host, model, cancellation, .. } = self.job;
        let settings = &config.servers;
        let key = settings.key(&self.folder())?;
        let stop_id = model.format.stop_id();
        let warn = host.progress.warner();
        let pool = Pool::new(self.urls(), settings, &key, stop_id, cancellation, warn)?
            .with_stop_ids(model.format.stop_ids());

        host.progress.note(format!("waiting for {}", self.urls().join(", ")));
        let check_still_running = || self.launched.as_ref().map_or(Ok(()), Launched::check);
        for base in pool.bases(check_still_running)? {
            self.check_base(&base)?;
        }
        Ok(pool.with_cache_sizes(self.job.budget.max_tokens))
    }

    /// Whether this process has launched the servers, and so has chosen their model itself.
    pub(super) fn were_launched(&self) -> bool {
        self.launched.is_some()
    }

    fn urls(&self) -> &[String] {
        match &self.launched {
            Some(launched) => &launched.urls,
            None => &self.job.config.servers.urls,
        }
    }

    /// Holds the servers' logs and their API key.
    fn folder(&self) -> PathBuf {
        self.job.config.run.dir.join("servers")
    }

    fn launch(&self, lora: LoraSettings, host: &str, port: Option<u16>) -> Result<Launched> {
        let Job { config, model, budget, .. } = self.job;
        let logs = self.folder();

        // The user's own flags come last, and so override these.
        let mut settings = config.servers.clone();
        settings.flags.splice(..0, self.flags_for_layers().iter().map(|&flag| flag.to_owned()));

        let launch = Launch {
            settings: &settings,
            key: &settings.key(&logs)?,
            gpus: self.server_gpus()?,
            model: &model.weights_folder()?.canonicalize()?,
            dtype: self.dtype(),
            has_fp8_cache: config.sampler.cache_dtype == CacheDtype::Fp8,
            overrides: config.model.yarn.and(model.shape.yarn_keys()),
            rank: lora.rank,
            max_tokens: budget.max_tokens,
            host,
            port,
            logs: &logs,
        };
        let launched = launch.start()?;

        let urls = launched.urls.join(", ");
        self.job.host.progress.note(format!("starting {urls}; logs are in {}", logs.display()));
        Ok(launched)
    }

    /// The servers' `--dtype`.
    fn dtype(&self) -> &'static str {
        let is_bf16 = if self.job.host.device.gpus == 0 {
            Hardware::of(self.job).runtime().bytes_per_number() == 2
        } else {
            // This process may compute on the CPU while the servers have GPUs.
            self.job.config.model.dtype != Precision::Fp32
        };
        if is_bf16 { "bfloat16" } else { "float32" }
    }

    /// The flags that a server needs for an adapter on layers that a Llama does not have.
    fn flags_for_layers(&self) -> &'static [&'static str] {
        let Job { config, model, .. } = self.job;
        let adapts_experts = config.lora.targets.iter().any(|name| name == "experts");
        match config.servers.api {
            ServerApi::Sglang if model.shape.is_foreign() => &["--lora-target-modules", "all"],
            ServerApi::Vllm if adapts_experts => &["--enable-mixed-moe-lora-format"],
            _ => &[],
        }
    }

    /// Each server's `CUDA_VISIBLE_DEVICES`. A machine without GPUs gets one server.
    fn server_gpus(&self) -> Result<Vec<String>> {
        let device = self.job.host.device;
        if device.gpus == 0 {
            return Ok(vec![String::new()]);
        }

        let gpus = &self.job.config.devices.servers;
        let gpus_each = self.job.config.servers.gpus_each;
        if gpus.is_empty() || !gpus.len().is_multiple_of(gpus_each) {
            let count = gpus.len();
            let message =
                format!("`devices.servers` has {count} GPUs, and a server takes {gpus_each}");
            return Err(bad_input(message, "list GPUs for whole servers, or give `servers.urls`"));
        }
        device.check("devices.servers", gpus)?;

        // The config counts among the GPUs that this process sees, which a scheduler may have chosen.
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let visible: Vec<&str> =
            visible.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        let name_of = |gpu: &usize| visible.get(*gpu).map_or(gpu.to_string(), ToString::to_string);

        let names: Vec<String> = gpus.iter().map(name_of).collect();
        Ok(names.chunks(gpus_each).map(|of_one_server| of_one_server.join(",")).collect())
    }
}
