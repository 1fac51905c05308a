//! The one way to open an adapter. It must be undamaged, and belong to the config's model.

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
    /// Reads an adapter's record. Refuses an adapter that is damaged, or that was trained with
    /// other weights or model settings than the config's.
    pub fn open_adapter(&self, folder: &Path) -> Result<Identity> {
        verify_checksums(folder)?;
        let identity = Identity::read(folder)?;
        self.check_weights(folder, &identity)?;
        self.check_settings(folder, &identity)?;
        Ok(identity)
    }

    pub fn load_adapter(&self, folder: &Path, decoder: &Decoder) -> Result<Adapter> {
        self.open_adapter(folder)?;
        Adapter::load(folder, decoder)
    }

    /// Makes those checks of [`RunFolder::load_adapter`] that need no download.
    pub fn check_adapter_for_plan(&self, folder: &Path) -> Result<()> {
        let is_local_model = self.model.folder.revision.is_none();
        if is_local_model {
            self.open_adapter(folder)?;
        } else {
            self.check_settings(folder, &Identity::read(folder)?)?;
        }

        Adapter::read(folder, &self.model.shape, Runtime::new(Precision::Fp32, None))?;
        Ok(())
    }

    /// Warns if an adapter was trained with another harness than the config's, or with other system
    /// prompts or tools than those in `present`.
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
        // The same commit on the hub has the same weights, so they need not be downloaded.
        if trained_on.revision.is_some() && trained_on.revision == self.model.folder.revision {
            return Ok(());
        }

        // Only the weights count. A copy of the model has another name, and an edit of its README
        // gives it another revision.
        let model = self.model_identity()?;
        if trained_on.weights == model.weights {
            return Ok(());
        }
        let finding = format!("{} was trained on {trained_on}, not on {model}", folder.display());
        self.refuse_unless_allowed(ModelDifference::Weights, finding, "use that model")
    }

    /// Checks another trainer's adapter, which records only the name of its base model.
    fn check_named_base(&self, folder: &Path) -> Result<()> {
        let peft_config: Value = read_json(&folder.join(ADAPTER_CONFIG))?;
        let base_name = peft_config["base_model_name_or_path"].as_str().unwrap_or_default();
        if !self.is_another_model(base_name)? {
            return Ok(());
        }

        let model_name = self.model.name();
        let finding =
            format!("{} was trained on {base_name}, not on {model_name}", folder.display());
        self.refuse_unless_allowed(ModelDifference::Weights, finding, "use that model")
    }

    /// Whether `name` is known to stand for another model than the config's. A local folder is
    /// compared by its weights. A hub id is compared without its owner, which a copy does not keep.
    fn is_another_model(&self, name: &str) -> Result<bool> {
        if !name.is_empty()
            && let Ok(files) = TensorFiles::of_model(Path::new(name))
        {
            return Ok(files.fingerprint()? != self.model_identity()?.weights);
        }

        let is_hub_id = name.matches('/').count() == 1 && !name.starts_with(['/', '.']);
        let both_are_from_hub = is_hub_id && self.model.folder.revision.is_some();
        let without_owner = |hub_id: &str| hub_id.rsplit('/').next().map(str::to_lowercase);
        Ok(both_are_from_hub && without_owner(name) != without_owner(&self.model.name()))
    }

    /// Compares the chat format, the quantization and the YaRN scaling.
    fn check_settings(&self, folder: &Path, identity: &Identity) -> Result<()> {
        let name = folder.display();
        let format = self.model.format.family();
        if let Some(trained) = identity.chat_format
            && trained != format
        {
            let finding = format!("{name} was trained in the chat format {trained}, not {format}");
            let remedy = "leave out `model.chat_format`";
            self.refuse_unless_allowed(ModelDifference::ChatFormat, finding, remedy)?;
        }

        let Some(variation) = identity.base else { return Ok(()) };
        let trained = json!(variation);
        let present = self.model.variation();
        let keys =
            [("quantization", ModelDifference::Quantization), ("yarn", ModelDifference::Yarn)];
        for (key, difference) in keys {
            if trained[key] != present[key] {
                let finding = format!(
                    "`model.{key}` is {}, and was {} for {name}",
                    present[key], trained[key]
                );
                let remedy = format!("leave out `model.{key}`");
                self.refuse_unless_allowed(difference, finding, &remedy)?;
            }
        }
        Ok(())
    }

    /// A difference is an error, or only a warning if `model.allow_different` lists it.
    fn refuse_unless_allowed(
        &self,
        difference: ModelDifference,
        finding: String,
        remedy: &str,
    ) -> Result<()> {
        if self.config.model.allow_different.contains(&difference) {
            self.progress.warn_once(finding);
            return Ok(());
        }
        let hint = format!("{remedy}, or add {} to `model.allow_different`", json!(difference));
        Err(bad_input(finding, hint))
    }
}

impl Identity {
    /// How the `present` harness differs from the adapter's, in words. `None` if it does not, or if
    /// the adapter records no harness.
    pub fn harness_difference(&self, present: &Value) -> Option<String> {
        if self.harness.is_null() {
            return None;
        }
        harness_difference(&self.harness, present)
    }

    pub(crate) fn preamble_differences(&self, present: &[Preamble]) -> Vec<String> {
        present.iter().filter_map(|preamble| preamble.difference(&self.preambles)).collect()
    }
}

/// Refuses a change to any of an adapter's files, because each one decides either what the adapter
/// computes or what is known about it.
fn verify_checksums(folder: &Path) -> Result<()> {
    let hint = format!(
        "run its stage's command again to restore it, or delete {} if you changed it yourself",
        folder.join(CHECKSUMS).display()
    );
    let changed = changed_files(folder).map_err(|error| bad_input(format!("{error:#}"), &hint))?;
    if let Some(file) = changed.first() {
        return Err(bad_input(format!("{} does not match its checksum", file.display()), hint));
    }
    Ok(())
}
