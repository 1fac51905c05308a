//! Checks that sampling servers hold the same base model as the trainer, and that the servers of a
//! config could be launched.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, read_json};
use arc_model::{Quantization, TensorFiles};
use arc_rollout::servers::{Base, BaseDifference};
use arc_settings::Purpose;
use serde_json::Value;

use super::servers::Servers;

impl Servers<'_> {
    /// Finds at planning time the faults that `rl` would find only when it launches the servers.
    pub(crate) fn check_plan(&self) -> Result<()> {
        // The lists of `[devices]` apply only to a run on one node.
        let uses_device_lists = self.job.host.machine.nodes == 1;
        if uses_device_lists {
            self.warn_of_shared_eval_gpu();
        }

        if !self.job.config.servers.are_launched() {
            return Ok(());
        }
        if uses_device_lists {
            self.check_gpus_are_not_the_trainers()?;
        }
        self.check_program_is_installed()
    }

    pub(super) fn check_gpus_are_not_the_trainers(&self) -> Result<()> {
        let devices = &self.job.config.devices;
        let trainer_gpus = if devices.rl.is_empty() { &[0][..] } else { &devices.rl };
        let Some(gpu) = devices.servers.iter().find(|gpu| trainer_gpus.contains(gpu)) else {
            return Ok(());
        };
        let message = format!("GPU {gpu} is both the trainer's and in `devices.servers`");
        Err(bad_input(message, "give `devices.rl` and `devices.servers` different GPUs"))
    }

    fn warn_of_shared_eval_gpu(&self) {
        // Where the node divides itself, no list means to keep a GPU free.
        if self.job.config.left_to_plan.training_gpus {
            return;
        }
        let devices = &self.job.config.devices;
        let mut busy_gpus = devices.sft.iter().chain(&devices.rl).chain(&devices.servers);
        if let Some(gpu) = busy_gpus.find(|gpu| devices.eval.contains(gpu)) {
            self.job.host.progress.warn(format!(
                "GPU {gpu} is in `devices.eval` and in another list, so `eval --watch` would share it"
            ));
        }
    }

    fn check_program_is_installed(&self) -> Result<()> {
        let settings = &self.job.config.servers;
        if settings.program().is_some() {
            return Ok(());
        }
        let program = &settings.words()[0];
        let message = format!("the servers' program `{program}` is not installed here");

        // A plan is often made on another machine than the run's, so this is usually only a warning.
        if !settings.command.is_empty() && self.job.host.machine.imagined.is_none() {
            return Err(bad_input(message, "correct `servers.command`"));
        }
        self.job.host.progress.warn(message);
        Ok(())
    }

    /// Refuses a trainer whose base model is quantised, because no server quantises in the same way.
    pub(super) fn check_quantization(&self) -> Result<()> {
        let finding = match self.job.config.model.quantization {
            Quantization::None => return Ok(()),
            Quantization::Nf4 => "NF4, and the servers' is not",
            Quantization::Fp8 => "FP8, and the servers' is not rounded in the same way",
        };
        self.tolerate(BaseDifference::Quantization, &format!("the trainer's base is in {finding}"))
    }

    /// Warns of a difference between the servers and the trainer if `servers.allow_different` lists
    /// it, and fails otherwise.
    pub(super) fn tolerate(&self, difference: BaseDifference, finding: &str) -> Result<()> {
        if self.job.config.servers.allow_different.contains(&difference) {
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

    /// Checks what one server reports of its base model.
    pub(super) fn check_base(&self, base: &Base) -> Result<()> {
        // RL compares the servers' log-probabilities with its trainer's instead.
        if self.purpose != Purpose::Rl && !self.were_launched() {
            self.check_same_model(base)?;
        }
        self.check_same_quantization(base)?;
        if let Some(max_tokens) = base.max_tokens {
            self.check_context_length(&base.url, max_tokens)?;
        }
        Ok(())
    }

    /// If this process can read the server's folder, the two models are compared by their weights.
    /// Otherwise they are compared by the last part of their names.
    fn check_same_model(&self, base: &Base) -> Result<()> {
        let model = &self.job.model;
        let [served_name, served_folder] = &base.names;
        let served_folder = Path::new(served_folder);

        let own_names = [short_name(&model.settings.name), short_name(&model.folder.path)];
        let fingerprint = |folder: &Path| TensorFiles::of_model(folder)?.fingerprint();
        let is_same = match (fingerprint(served_folder), fingerprint(&model.folder.path)) {
            (Ok(served), Ok(own)) if served_folder.is_absolute() => served == own,
            _ => base.names.iter().any(|name| own_names.contains(&short_name(name))),
        };

        // A quantised copy has other weights, and its name has a suffix, as in `Qwen3-14B-AWQ`.
        let extends_own_name = |name: &String| {
            let name = short_name(name).unwrap_or_default();
            let mut prefixes = own_names.iter().flatten();
            prefixes.any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_encoded_bytes()))
        };
        let is_quantised_copy =
            base.quantization.is_some() && base.names.iter().any(extends_own_name);
        if is_same || is_quantised_copy {
            return Ok(());
        }

        let url = &base.url;
        let own_name = &model.settings.name;
        let finding = format!("{url} serves `{served_name}`, and the config has `{own_name}`");
        self.tolerate(BaseDifference::Name, &finding)
    }

    fn check_same_quantization(&self, base: &Base) -> Result<()> {
        // A model that is stored quantised, such as GPT-OSS, is the same on both sides.
        let own_config: Value = read_json(&self.job.model.folder.path.join("config.json"))?;
        let stored_method = own_config["quantization_config"]["quant_method"].as_str();

        if let Some(method) = base.quantization.as_deref()
            && Some(method) != stored_method
        {
            let finding = format!("{} has a base that is quantised by {method}", base.url);
            self.tolerate(BaseDifference::Quantization, &finding)?;
        }
        Ok(())
    }

    /// `max_tokens` is the longest context that the server at `url` accepts.
    fn check_context_length(&self, url: &str, max_tokens: usize) -> Result<()> {
        // A server does not report whether it uses YaRN. But only with YaRN does it accept more tokens
        // than the model has positions.
        let model = &self.job.model;
        let unscaled = model.own_positions;
        let server_has_yarn = max_tokens > unscaled;
        let trainer_has_yarn = model.shape.positions() > unscaled;
        if !self.were_launched() && server_has_yarn != trainer_has_yarn {
            let mismatch = if server_has_yarn {
                "has YaRN and the trainer has not"
            } else {
                "seems to lack the trainer's YaRN"
            };
            let finding =
                format!("{url} {mismatch}: it takes {max_tokens} tokens, and the model {unscaled}");
            self.tolerate(BaseDifference::Yarn, &finding)?;
        }

        let episode_tokens = self.job.budget.max_tokens;
        if max_tokens < episode_tokens {
            let message = format!(
                "{url} takes {max_tokens} tokens, and an episode may have {episode_tokens}"
            );
            return Err(bad_input(message, "start it with more, or lower `episode.max_tokens`"));
        }
        Ok(())
    }
}

/// The last part of a hub id or a path, in lower case.
fn short_name(name: impl AsRef<Path>) -> Option<OsString> {
    name.as_ref().file_name().map(|part| part.to_ascii_lowercase())
}
