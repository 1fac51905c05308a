//! Fills in the settings that a config leaves out, from the adapter that a command is about.
//!
//! This happens before the model is opened. A setting that the config does give, and that conflicts
//! with the adapter, is refused later, when the adapter is opened.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, read_text};
use arc_envs::EnvKind;
use arc_model::{LoraSettings, partial_targets};
use arc_rollout::servers::ServerSettings;
use arc_settings::{Config, DeviceSettings};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::configs::{config_at_step, read_table};
use crate::identity::Identity;
use crate::layout::{BEST, existing_adapter, has_begun};

/// A config, with a note for the user about each setting that it has adopted.
pub struct Adoption {
    pub config: Config,
    pub notes: Vec<String>,
}

impl Adoption {
    pub fn new(config: Config) -> Self {
        Self { config, notes: Vec::new() }
    }

    /// For a command that runs or exports checkpoints: adopts from the first of `names` that has an
    /// adapter. If none has one, the run's last stage is used, provided that the config names the
    /// model which that stage trained.
    pub fn for_checkpoints(mut self, names: &[&str]) -> Result<Self> {
        let named_adapter = self.first_adapter(names);
        let is_named = named_adapter.is_some();
        let Some(adapter) = named_adapter.or_else(|| self.first_adapter(&["rl", "sft"])) else {
            return Ok(self);
        };

        let identity = Identity::read(&adapter)?;
        if is_named || self.names_model_of(&identity) {
            self.adopt_model(&adapter, &identity);
            self.adopt_targets(&adapter, &identity)?;
            self.adopt_harness(&adapter, &identity.harness);
        }
        Ok(self)
    }

    /// For training: adopts from the stage's own adapter. If the stage has none yet, or if it
    /// restarts, the adapter of its `start_from` is used.
    pub fn for_stage(mut self, stage: &str, restarts: bool) -> Result<Self> {
        self.keep_sft_balance();
        let start_from = self.config.start_of(stage).to_owned();
        let adapter = if restarts {
            self.first_adapter(&[&start_from])
        } else {
            self.first_adapter(&[stage, &start_from])
        };
        let Some(adapter) = adapter else { return Ok(self) };

        let identity = Identity::read(&adapter)?;
        self.adopt_model(&adapter, &identity);
        self.adopt_targets(&adapter, &identity)?;
        // SFT gets its harness from its traces, and not from the config.
        if stage == "rl" {
            self.adopt_harness(&adapter, &identity.harness);
        }
        if start_from != "base" {
            self.adopt_rank_and_alpha(&adapter)?;
        }
        Ok(self)
    }

    /// For a config that lists no GPUs: adopts the lists of the run's stages that have begun, as far
    /// as a node with `gpus` GPUs has them.
    pub fn for_division(mut self, gpus: usize) -> Self {
        let run = self.config.run.dir.clone();
        let recorded = json!(read_table(&run.join("config.toml")));
        let Ok(stored) = DeviceSettings::deserialize(&recorded["devices"]) else { return self };
        let fits = |list: &[usize]| list.iter().all(|&gpu| gpu < gpus);
        // An empty list means the first GPU, and a missing list that none was chosen.
        let trainers = |stage: &str, list: &[usize]| {
            let is_kept = has_begun(&run, stage) && recorded["devices"].get(stage).is_some();
            (is_kept && fits(list)).then(|| if list.is_empty() { vec![0] } else { list.to_vec() })
        };

        if let Some(list) = trainers("sft", &stored.sft) {
            self.config.devices.sft = list;
        }
        if let Some(list) = trainers("rl", &stored.rl)
            && fits(&stored.servers)
            && self.keep_servers(&recorded["servers"], &stored.servers)
        {
            self.config.devices.rl = list;
            self.config.devices.servers = stored.servers;
        }
        let has_begun_any = has_begun(&run, "sft") || has_begun(&run, "rl");
        if self.config.left_to_plan.eval_gpus && has_begun_any && fits(&stored.eval) {
            self.config.devices.eval = stored.eval;
        }

        let lists = self.config.devices.lists().into_iter();
        let adopted = lists.filter(|(key, list)| {
            !list.is_empty() && list.len() < gpus && !self.config.source.gives(key)
        });
        for (key, list) in adopted {
            self.notes.push(format!("`{key}` is {list:?}, as it was in {}", run.display()));
        }
        self
    }

    /// Whether RL starts servers on `server_gpus` as it did before, or starts none as before. A config
    /// that names no `servers.api` adopts the kind and the size of the `recorded` servers for that.
    /// It never adopts their command or flags, so that a run folder cannot name a program to run.
    fn keep_servers(&mut self, recorded: &Value, server_gpus: &[usize]) -> bool {
        let stored = ServerSettings::deserialize(recorded).unwrap_or_default();
        let started_servers = stored.are_launched() && !server_gpus.is_empty();

        let may_adopt =
            !self.config.source.gives("servers.api") && !self.config.sampler.deterministic;
        if started_servers && may_adopt {
            let run = &self.config.run.dir.clone();
            let mut servers = self.config.servers.clone();
            self.adopt("servers.api", &mut servers.api, stored.api, run);
            self.adopt("servers.gpus_each", &mut servers.gpus_each, stored.gpus_each, run);
            self.adopt(
                "servers.episodes_each",
                &mut servers.episodes_each,
                stored.episodes_each,
                run,
            );
            self.adopt("servers.staleness", &mut servers.staleness, stored.staleness, run);
            self.config.servers = servers;
        }
        started_servers == self.config.servers.are_launched()
    }

    /// SFT that has begun keeps its `sft.balance_ranks`, which decides the samples of each step.
    fn keep_sft_balance(&mut self) {
        let run = &self.config.run.dir;
        let Some(recorded) = config_at_step(run, "sft", u64::MAX).filter(|_| has_begun(run, "sft"))
        else {
            return;
        };
        let stored = json!(recorded)["sft"]["balance_ranks"].as_u64().map(|ranks| ranks as usize);
        if self.config.sft.balance_ranks != stored {
            let value = stored.map_or("unset".to_owned(), |ranks| ranks.to_string());
            self.notes.push(format!("`sft.balance_ranks` is {value}, as when sft began"));
            self.config.sft.balance_ranks = stored;
        }
    }

    fn first_adapter(&self, names: &[&str]) -> Option<PathBuf> {
        names.iter().find_map(|&name| {
            // RL's own adapter stands in for `best`, which cannot be resolved yet.
            let name = if name == BEST { "rl" } else { name };
            existing_adapter(&self.config.run.dir, name)
        })
    }

    /// Whether `model.name` is the model that an adapter was trained on.
    fn names_model_of(&self, identity: &Identity) -> bool {
        let name = &self.config.model.name;
        let full_name = Path::new(name).canonicalize().unwrap_or_else(|_| name.into());
        identity.model.as_ref().is_some_and(|model| Path::new(&model.name) == full_name)
    }

    fn adopt_model(&mut self, adapter: &Path, identity: &Identity) {
        let mut model = self.config.model.clone();
        if let Some(base) = identity.base {
            self.adopt("model.quantization", &mut model.quantization, base.quantization, adapter);
            if let Some(yarn) = &mut model.yarn
                && let Some(stored) = base.yarn
            {
                // The config's table may give only the factor.
                yarn.original_positions = yarn.original_positions.or(stored.original_positions);
            } else {
                self.adopt("model.yarn", &mut model.yarn, base.yarn, adapter);
            }
        }

        model.chat_format = model.chat_format.or(identity.chat_format);
        if model.revision.is_none() && self.names_model_of(identity) {
            model.revision = identity.model.as_ref().and_then(|stored| stored.revision.clone());
        }
        self.config.model = model;
    }

    fn adopt_targets(&mut self, adapter: &Path, identity: &Identity) -> Result<()> {
        let stored = match &identity.targets {
            Some(recorded) => Some(recorded.clone()),
            // Another trainer's adapter shows its targets only by the names of its tensors.
            None => partial_targets(adapter)?,
        };
        if let Some(stored) = stored {
            let mut targets = self.config.lora.targets.clone();
            self.adopt("lora.targets", &mut targets, stored, adapter);
            self.config.lora.targets = targets;
        }
        Ok(())
    }

    /// Adopts the harness's options and texts. The user's own tools and classes cannot be adopted,
    /// because they are recorded without their files.
    fn adopt_harness(&mut self, adapter: &Path, recorded: &Value) {
        let present = self.config.harness_record();
        if !recorded.is_object() || !present.is_object() || recorded["kind"] != present["kind"] {
            return;
        }

        // Dataset rows get the `python` tool only if the config names it, so adopting that key has
        // to count as naming it.
        let is_puzzles = self.config.env.kind == EnvKind::PUZZLES;
        let names_python = self.config.harness.names_python
            || (!is_puzzles && recorded["python"] != present["python"]);

        let mut harness = json!(self.config.harness);
        for (key, value) in harness.as_object_mut().into_iter().flatten() {
            let Some(stored) = recorded.get(key) else { continue };
            // The record's `tools` are the built-in ones, which follow from other keys.
            let differs = key != "tools" && *stored != present[key];
            // A config may also give `system` and `template` under `[env]`.
            if differs && !self.config.source.gives(&format!("env.{key}")) {
                self.adopt(&format!("harness.{key}"), value, stored.clone(), adapter);
            }
        }

        // A value that only a later release understands leaves the harness unchanged. It is then
        // reported as a difference.
        if let Ok(adopted) = serde_json::from_value(harness) {
            self.config.harness = adopted;
        }
        self.config.harness.names_python = names_python;
    }

    /// A stage that continues an adapter must have that adapter's rank and alpha.
    fn adopt_rank_and_alpha(&mut self, adapter: &Path) -> Result<()> {
        let stored = LoraSettings::of_adapter(adapter)?;
        let configured = self.config.lora.size();
        let last_config = read_text(&self.config.run.dir.join("config.toml")).unwrap_or_default();
        let last_config = json!(last_config.parse::<toml::Table>().unwrap_or_default());

        let keys =
            [("rank", configured.rank, stored.rank), ("alpha", configured.alpha, stored.alpha)];
        for (key, in_config, in_adapter) in keys {
            if in_config == in_adapter {
                continue;
            }
            let full_key = format!("lora.{key}");
            // Earlier releases ignored a conflict, so a run that already trained with it goes on.
            let is_new_conflict = last_config["lora"][key] != in_config;
            if self.config.source.gives(&full_key) && is_new_conflict {
                let message = format!(
                    "`{full_key}` is {in_config}, and the adapter to continue, {}, has \
                     {in_adapter}",
                    adapter.display()
                );
                return Err(bad_input(message, "leave it out, or start from \"base\""));
            }
            self.note(&full_key, &in_adapter, adapter);
        }

        self.config.lora.set_size(stored);
        Ok(())
    }

    /// Sets `setting` to the adapter's value, unless the config gives `key` itself.
    fn adopt<T: PartialEq + Serialize>(
        &mut self,
        key: &str,
        setting: &mut T,
        stored: T,
        adapter: &Path,
    ) {
        if !self.config.source.gives(key) && *setting != stored {
            self.note(key, &stored, adapter);
            *setting = stored;
        }
    }

    fn note(&mut self, key: &str, value: &impl Serialize, adapter: &Path) {
        let value = json!(value).to_string();
        self.notes.push(format!("`{key}` is {value:.160}, as for {}", adapter.display()));
    }
}
