//! The one way to open an adapter: it must be whole, and belong to the config's model.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{CHECKSUMS, bad_input, changed_files, read_json};
use arc_envs::Preamble;
use arc_envs::puzzles::harness_difference;
use arc_model::{ADAPTER_CONFIG, Adapter, Decoder, Precision, Runtime, TensorFiles};
use arc_settings::ModelDifference;
use serde_json::{Value, json};

use crate::folder::RunFolder;
use crate::identity::Identity;

impl RunFolder<'_> {
    /// Refuses an adapter that would not mean here what it meant in training.
    pub fn open_adapter(&self, folder: &Path) -> Result<Identity> {
        check_unchanged(folder)?;
        let identity = Identity::read(folder)?;
        self.check_weights(folder, &identity)?;
        self.check_settings(folder, &identity)?;
        Ok(identity)
    }

    pub fn load_adapter(&self, folder: &Path, decoder: &Decoder) -> Result<Adapter> {
        self.open_adapter(folder)?;
        Adapter::load(folder, decoder)
    }

    /// Refuses what [`RunFolder::load_adapter`] would, as far as that needs no download.
    pub fn check_adapter_for_plan(&self, folder: &Path) -> Result<()> {
        if self.model.folder.revision.is_none() {
            self.open_adapter(folder)?;
        } else {
            self.check_settings(folder, &Identity::read(folder)?)?;
        }
        Adapter::read(folder, &self.model.shape, Runtime::new(Precision::Fp32, None)).map(drop)
    }

    /// Warns if an adapter was trained under another harness, system prompt or tools than these.
    pub fn compare_prompts(&self, folder: &Path, identity: &Identity, present: &[Preamble]) {
        let name = folder.display();
        if let Some(difference) = identity.harness_difference(&self.config.harness_record()) {
            self.progress.warn(format!("{name} was trained under another harness: {difference}"));
        }
        for difference in identity.preamble_differences(present) {
            self.progress.warn(format!("{name} was trained with another prompt: {difference}"));
        }
    }

    fn check_weights(&self, folder: &Path, identity: &Identity) -> Result<()> {
        let Some(trained_on) = &identity.model else { return self.check_named_base(folder) };
        if trained_on.revision.is_some() && trained_on.revision == self.model.folder.revision {
            return Ok(());
        }
        // The name may differ for a copy of the model, and the revision for an edited README.
        let model = self.model_identity()?;
        if trained_on.weights == model.weights {
            return Ok(());
        }
        let finding = format!("{} was trained on {trained_on}, not on {model}", folder.display());
        self.tolerate(ModelDifference::Weights, finding, "use that model")
    }

    /// Another trainer's adapter has only its base's name. A folder of that name is compared by its
    /// weights, and a hub id by its last part, which copies keep.
    fn check_named_base(&self, folder: &Path) -> Result<()> {
        let config: Value = read_json(&folder.join(ADAPTER_CONFIG))?;
        let name = config["base_model_name_or_path"].as_str().unwrap_or_default();
        let last_part = |name: &str| name.rsplit('/').next().map(str::to_lowercase);
        let is_hub_id = name.matches('/').count() == 1 && !name.starts_with(['/', '.']);
        let differs = match TensorFiles::of_model(Path::new(name)) {
            Ok(files) if !name.is_empty() => files.fingerprint()? != self.model_identity()?.weights,
            _ => {
                is_hub_id
                    && self.model.folder.revision.is_some()
                    && last_part(name) != last_part(&self.model.name())
            }
        };
        if !differs {
            return Ok(());
        }
        let finding =
            format!("{} was trained on {name}, not on {}", folder.display(), self.model.name());
        self.tolerate(ModelDifference::Weights, finding, "use that model")
    }

    fn check_settings(&self, folder: &Path, identity: &Identity) -> Result<()> {
        let name = folder.display();
        let format = self.model.format.family();
        if let Some(trained) = identity.chat_format.filter(|trained| *trained != format) {
            let finding = format!("{name} was trained in the chat format {trained}, not {format}");
            self.tolerate(ModelDifference::ChatFormat, finding, "leave out `model.chat_format`")?;
        }
        let Some(trained) = identity.base.map(|base| json!(base)) else { return Ok(()) };
        let present = self.model.variation();
        for (key, difference) in
            [("quantization", ModelDifference::Quantization), ("yarn", ModelDifference::Yarn)]
        {
            if trained[key] != present[key] {
                let finding = format!(
                    "`model.{key}` is {}, and was {} for {name}",
                    present[key], trained[key]
                );
                self.tolerate(difference, finding, &format!("leave out `model.{key}`"))?;
            }
        }
        Ok(())
    }

    fn tolerate(&self, difference: ModelDifference, finding: String, remedy: &str) -> Result<()> {
        if self.config.model.allow_different.contains(&difference) {
            self.progress.warn_once(finding);
            return Ok(());
        }
        let hint = format!("{remedy}, or add {} to `model.allow_different`", json!(difference));
        Err(bad_input(finding, hint))
    }
}

impl Identity {
    pub fn harness_difference(&self, present: &Value) -> Option<String> {
        harness_difference(Some(&self.harness).filter(|harness| !harness.is_null())?, present)
    }

    pub(crate) fn preamble_differences(&self, present: &[Preamble]) -> Vec<String> {
        present.iter().filter_map(|preamble| preamble.difference(&self.preambles)).collect()
    }
}

/// Each file decides what the adapter computes or is known as, so a change of any is refused.
fn check_unchanged(folder: &Path) -> Result<()> {
    let hint = format!(
        "run its stage's command again to restore it, or delete {} if you changed it yourself",
        folder.join(CHECKSUMS).display()
    );
    let changed = changed_files(folder).map_err(|error| bad_input(format!("{error:#}"), &hint))?;
    let Some(file) = changed.first() else { return Ok(()) };
    Err(bad_input(format!("{} does not match its checksum", file.display()), hint))
}
