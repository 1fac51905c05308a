//! The run's sampling servers: starting them, and checking that they hold the trainer's base.

use std::time::Duration;

use anyhow::Result;
use arc_files::bad_input;
use arc_model::{LoraSettings, ModelConfig, Quantization};
use arc_servers::{Base, BaseDifference, Launch, Launched, Pool, ServerApi};

use crate::job::Job;

pub(crate) struct Fleet<'a> {
    job: &'a Job,
    /// `None` if the config names servers that are running.
    launched: Option<Launched>,
}

impl Job {
    /// Starts the config's servers on this machine, hands `take` their URLs once they answer,
    /// and stops them on SIGINT or SIGTERM.
    pub fn serve(
        &self,
        host: &str,
        port: u16,
        take: impl FnOnce(&[String]) -> Result<()>,
    ) -> Result<()> {
        if self.config.servers.api == ServerApi::None {
            return Err(bad_input(
                "the config has no servers",
                r#"set `servers.api` to "vllm" or "sglang""#,
            ));
        }
        self.catch_signals()?;
        let launched = self.launch(self.config.lora, host, Some(port))?;
        let fleet = Fleet { job: self, launched: Some(launched) };
        fleet.connect()?;
        take(fleet.urls())?;
        while self.cancellation.sleep(Duration::from_secs(3600)).is_ok() {}
        Ok(())
    }

    /// Refuses, before anything is loaded, a way of sampling for RL that cannot work.
    pub(crate) fn check_sampling(&self) -> Result<()> {
        match (self.config.servers.api, self.config.model.quantization) {
            (ServerApi::None, _) => self.episodes_at_once().map(drop),
            (_, Quantization::None) => Ok(()),
            (_, Quantization::Nf4) => self.tolerate(
                BaseDifference::Quantization,
                "the trainer's base is in NF4, and the servers' is not",
            ),
            (_, Quantization::Fp8) => self.tolerate(
                BaseDifference::Quantization,
                "the trainer's base is in FP8, and the servers' is not rounded in the same way",
            ),
        }
    }

    /// `None` for the built-in sampler. Servers start while the trainer loads its model.
    pub(crate) fn start_fleet(&self, lora: LoraSettings) -> Result<Option<Fleet<'_>>> {
        let settings = &self.config.servers;
        if settings.api == ServerApi::None {
            return Ok(None);
        }
        let taken =
            self.config.devices.servers.iter().find(|gpu| match &self.config.devices.rl[..] {
                [] => **gpu == 0,
                trainers => trainers.contains(gpu),
            });
        if let Some(gpu) = taken.filter(|_| settings.urls.is_empty() && self.device.gpus > 0) {
            let message = format!("GPU {gpu} is both the trainer's and in `devices.servers`");
            return Err(bad_input(
                message,
                "give `devices.rl` and `devices.servers` different GPUs",
            ));
        }
        let launched = settings.urls.is_empty().then(|| self.launch(lora, "127.0.0.1", None));
        Ok(Some(Fleet { job: self, launched: launched.transpose()? }))
    }

    fn launch(&self, lora: LoraSettings, host: &str, port: Option<u16>) -> Result<Launched> {
        let (settings, logs) = (&self.config.servers, self.config.run.dir.join("servers"));
        let launch = Launch {
            settings,
            gpus: self.server_gpus()?,
            model: &self.weights_folder()?.canonicalize()?,
            dtype: if self.runtime().bytes_per_number() == 2 { "bfloat16" } else { "float32" },
            overrides: self.config.model.yarn.and(self.shape.yarn_keys()),
            rank: lora.rank,
            max_tokens: self.budget.max_tokens,
            host,
            port,
            logs: &logs,
        };
        let launched = launch.start()?;
        self.progress.note(format!(
            "starting {}; logs are in {}",
            launched.urls.join(", "),
            logs.display()
        ));
        Ok(launched)
    }

    /// Each server's `CUDA_VISIBLE_DEVICES`. A machine without GPUs gets one server.
    fn server_gpus(&self) -> Result<Vec<String>> {
        let (gpus, each) = (&self.config.devices.servers, self.config.servers.gpus_each);
        if self.device.gpus == 0 {
            return Ok(vec![String::new()]);
        }
        if gpus.is_empty() || gpus.len() % each != 0 {
            let message =
                format!("`devices.servers` has {} GPUs, and a server takes {each}", gpus.len());
            return Err(bad_input(message, "list GPUs for whole servers, or give `servers.urls`"));
        }
        self.device.check("devices.servers", gpus)?;
        // The config counts the GPUs that this process sees, which a scheduler may have chosen.
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let visible: Vec<&str> =
            visible.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        let name = |gpu: &usize| visible.get(*gpu).map_or(gpu.to_string(), ToString::to_string);
        Ok(gpus
            .chunks(each)
            .map(|own| own.iter().map(name).collect::<Vec<_>>().join(","))
            .collect())
    }

    fn tolerate(&self, difference: BaseDifference, finding: &str) -> Result<()> {
        if self.config.servers.allow_different.contains(&difference) {
            self.progress.warn(format!("{finding}, so episodes are a little off-policy"));
            return Ok(());
        }
        let name = serde_json::to_string(&difference)?;
        Err(bad_input(
            finding,
            format!("make them the same, or add {name} to `servers.allow_different`"),
        ))
    }
}

impl Fleet<'_> {
    fn urls(&self) -> &[String] {
        self.launched.as_ref().map_or(&self.job.config.servers.urls, |launched| &launched.urls)
    }

    /// Waits for the servers, and checks what they let on about their models.
    pub(crate) fn connect(&self) -> Result<Pool<'_>> {
        let job = self.job;
        let pool = Pool::new(
            self.urls(),
            &job.config.servers,
            job.format.stop_id(),
            &job.cancellation,
            job.progress.warner(),
        )?;
        job.progress.note(format!("waiting for {}", self.urls().join(", ")));
        let bases = pool.bases(|| self.launched.as_ref().map_or(Ok(()), Launched::check))?;
        bases.iter().try_for_each(|base| self.check(base))?;
        Ok(pool)
    }

    fn check(&self, Base { url, max_tokens, quantization }: &Base) -> Result<()> {
        let job = self.job;
        if let Some(method) = quantization {
            job.tolerate(
                BaseDifference::Quantization,
                &format!("{url} has a base that is quantised by {method}"),
            )?;
        }
        let Some(max_tokens) = *max_tokens else { return Ok(()) };
        // A server does not say how it scales positions, but it takes more only if it does.
        let unscaled = ModelConfig::load(&job.model.path)?.positions();
        let (is_scaled, should_be) = (max_tokens > unscaled, job.shape.positions() > unscaled);
        if self.launched.is_none() && is_scaled != should_be {
            let which = if is_scaled {
                "has YaRN and the trainer has not"
            } else {
                "seems to lack the trainer's YaRN"
            };
            let finding =
                format!("{url} {which}: it takes {max_tokens} tokens, and the model {unscaled}");
            job.tolerate(BaseDifference::Yarn, &finding)?;
        }
        if max_tokens < job.budget.max_tokens {
            let message = format!(
                "{url} takes {max_tokens} tokens, and an episode may have {}",
                job.budget.max_tokens
            );
            return Err(bad_input(message, "start it with more, or lower `episode.max_tokens`"));
        }
        Ok(())
    }
}
