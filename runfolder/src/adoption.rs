//! Where a config is silent, it takes the settings of the adapter that the command is about.
//! This happens before the model is opened. Conflicts are refused when the adapter is.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, read_text};
use arc_envs::EnvKind;
use arc_model::{LoraSettings, partial_targets};
use arc_settings::Config;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::identity::Identity;
use crate::layout::{BEST, STAGES, adapter_named};

/// A config, and a note of each setting that it has taken.
pub struct Adoption {
    pub config: Config,
    pub notes: Vec<String>,
}

impl Adoption {
    pub fn new(config: Config) -> Self {
        Self { config, notes: Vec::new() }
    }

    /// For a command that runs or exports those checkpoints. If none of them has an adapter, it is
    /// the run's last stage that counts, as long as the config names the run's model.
    pub fn for_checkpoints(mut self, names: &[&str]) -> Result<Self> {
        let named = self.first_adapter(names);
        let is_named = named.is_some();
        let Some(adapter) = named.or_else(|| self.first_adapter(&[STAGES[1], STAGES[0]])) else {
            return Ok(self);
        };
        let identity = Identity::read(&adapter)?;
        if is_named || self.names_model_of(&identity) {
            self.take_model(&adapter, &identity)?;
            self.take_harness(&adapter, &identity.harness);
        }
        Ok(self)
    }

    /// For training: from the stage's own adapter, or if it starts anew, from that of `start_from`.
    pub fn for_stage(mut self, stage: &str, restarts: bool) -> Result<Self> {
        let start = self.config.start_of(stage).to_owned();
        let names = [stage, &start];
        let Some(adapter) = self.first_adapter(&names[usize::from(restarts)..]) else {
            return Ok(self);
        };
        let identity = Identity::read(&adapter)?;
        self.take_model(&adapter, &identity)?;
        // SFT's harness is that of its traces.
        if stage == "rl" {
            self.take_harness(&adapter, &identity.harness);
        }
        if start != "base" {
            self.take_rank(&adapter)?;
        }
        Ok(self)
    }

    fn first_adapter(&self, names: &[&str]) -> Option<PathBuf> {
        let mut names = names.iter().map(|&name| if name == BEST { "rl" } else { name });
        names.find_map(|name| adapter_named(&self.config.run.dir, name))
    }

    fn names_model_of(&self, identity: &Identity) -> bool {
        let name = &self.config.model.name;
        let folder = Path::new(name).canonicalize().unwrap_or_else(|_| name.into());
        identity.model.as_ref().is_some_and(|model| Path::new(&model.name) == folder)
    }

    fn take_model(&mut self, adapter: &Path, identity: &Identity) -> Result<()> {
        let mut model = self.config.model.clone();
        if let Some(base) = identity.base {
            self.take("model.quantization", &mut model.quantization, base.quantization, adapter);
            match model.yarn.as_mut().zip(base.yarn) {
                // A table that gives only the factor is silent on the positions.
                Some((own, stored)) => {
                    own.original_positions = own.original_positions.or(stored.original_positions);
                }
                None => self.take("model.yarn", &mut model.yarn, base.yarn, adapter),
            }
        }
        model.chat_format = model.chat_format.or(identity.chat_format);
        if model.revision.is_none() && self.names_model_of(identity) {
            model.revision = identity.model.as_ref().and_then(|model| model.revision.clone());
        }
        self.config.model = model;

        let stored =
            identity.targets.clone().map_or_else(|| partial_targets(adapter), |own| Ok(Some(own)));
        if let Some(stored) = stored? {
            let mut targets = self.config.lora.targets.clone();
            self.take("lora.targets", &mut targets, stored, adapter);
            self.config.lora.targets = targets;
        }
        Ok(())
    }

    /// The harness's options and texts. Tools and classes are recorded without their files.
    fn take_harness(&mut self, adapter: &Path, recorded: &Value) {
        let present = self.config.harness_record();
        if !recorded.is_object() || !present.is_object() || recorded["kind"] != present["kind"] {
            return;
        }
        let mut harness = self.config.harness.clone();
        self.take_keys(&mut harness, adapter, recorded, &present);
        // Rows have the `python` tool only if the config names it.
        harness.names_python = self.config.harness.names_python
            || (self.config.env.kind != EnvKind::PUZZLES
                && recorded["python"] != present["python"]);
        self.config.harness = harness;
    }

    fn take_keys<T: Serialize + DeserializeOwned>(
        &mut self,
        section: &mut T,
        adapter: &Path,
        recorded: &Value,
        present: &Value,
    ) {
        let mut keys = json!(section);
        for (key, value) in keys.as_object_mut().into_iter().flatten() {
            // The record's `tools` are the built-in ones, which follow from other keys.
            let stored =
                recorded.get(key).filter(|stored| key != "tools" && **stored != present[key]);
            if let Some(stored) =
                stored.filter(|_| !self.config.source.gives(&format!("env.{key}")))
            {
                self.take(&format!("harness.{key}"), value, stored.clone(), adapter);
            }
        }
        // A later release's value leaves the harness as it is, and is then reported as a difference.
        if let Ok(taken) = serde_json::from_value(keys) {
            *section = taken;
        }
    }

    /// A stage that continues an adapter has that one's rank and alpha.
    fn take_rank(&mut self, adapter: &Path) -> Result<()> {
        let stored = LoraSettings::of_adapter(adapter)?;
        let own = self.config.lora.size();
        // Earlier releases ignored a conflict, and the runs that they began with one go on.
        let earlier = read_text(&self.config.run.dir.join("config.toml")).unwrap_or_default();
        let earlier = json!(earlier.parse::<toml::Table>().unwrap_or_default());
        for (key, here, there) in
            [("rank", own.rank, stored.rank), ("alpha", own.alpha, stored.alpha)]
        {
            if here == there {
                continue;
            }
            if self.config.source.gives(&format!("lora.{key}")) && earlier["lora"][key] != here {
                let message = format!(
                    "`lora.{key}` is {here}, and the adapter to continue, {}, has {there}",
                    adapter.display()
                );
                return Err(bad_input(message, "leave it out, or start from \"base\""));
            }
            self.note(&format!("lora.{key}"), &there, adapter);
        }
        self.config.lora.set_size(stored);
        Ok(())
    }

    fn take<T: PartialEq + Serialize>(
        &mut self,
        key: &str,
        own: &mut T,
        stored: T,
        adapter: &Path,
    ) {
        if !self.config.source.gives(key) && *own != stored {
            self.note(key, &stored, adapter);
            *own = stored;
        }
    }

    fn note(&mut self, key: &str, value: &impl Serialize, adapter: &Path) {
        let value = json!(value).to_string();
        self.notes.push(format!("`{key}` is {value:.160}, as for {}", adapter.display()));
    }
}
