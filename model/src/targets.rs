//! Which layers an adapter is on, and the order of its matrices.

use anyhow::Result;
use arc_data::files::{bad_input, suggest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::ModelConfig;

/// The other key of `[lora]`. [`crate::LoraSettings`] is `Copy`, and so holds no text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LoraTargets {
    /// The layers that are adapted, by the ends of their names, such as `q_proj`. `experts` stands
    /// for a mixture's experts. By default every linear layer of the blocks, but for routers.
    pub targets: Vec<String>,
}

impl ModelConfig {
    /// The same native model, whose adapters are on those layers alone. No names stand for all.
    pub fn with_targets(self, targets: &[String]) -> Result<Self> {
        let all = self.projection_names();
        if let Some(unknown) = targets.iter().find(|it| !all.iter().any(|name| is_end(it, name))) {
            let message =
                format!("`lora.targets` names `{unknown}`, which the model does not have");
            return Err(bad_input(message, suggest(unknown, all.into_iter().map(last_part))));
        }
        Ok(Self { targets: targets.into(), ..self })
    }

    pub(crate) fn is_target(&self, projection: &str) -> bool {
        self.targets.is_empty() || self.targets.iter().any(|target| is_end(target, projection))
    }

    /// The keys of peft's config that choose the layers.
    pub(crate) fn peft_targets(&self) -> Map<String, Value> {
        if let Some(outline) = self.foreign_outline() {
            return outline.peft_targets.clone();
        }
        let names = self.projection_names().into_iter().filter(|name| self.is_target(name));
        Map::from_iter([("target_modules".to_owned(), names.map(last_part).collect())])
    }

    /// An adapter's matrices at rank 1, in the order of its buffer. Gradients and the optimiser's
    /// stored state have the same order, so it cannot change, and is the same on both back ends.
    ///
    /// Layer follows layer. Within one, each group of projections has its `A`s and then its `B`s.
    pub(crate) fn adapter_matrices(&self) -> Vec<(String, [i64; 2])> {
        if let Some(outline) = self.foreign_outline() {
            return outline.matrices.clone();
        }
        let mut matrices = Vec::new();
        for layer in 0..self.num_hidden_layers {
            let name = |part, half| format!("base_model.model.model.layers.{layer}.{part}.{half}");
            for (inputs, mut parts) in self.projections() {
                parts.retain(|(part, _)| self.is_target(part));
                matrices.extend(parts.iter().map(|it| (name(it.0, "lora_A.weight"), [1, inputs])));
                matrices.extend(parts.iter().map(|it| (name(it.0, "lora_B.weight"), [it.1, 1])));
            }
        }
        matrices
    }

    /// The numbers in those matrices.
    pub(crate) fn adapter_size(&self) -> i64 {
        if let Some(outline) = self.foreign_outline() {
            return outline.matrices.iter().map(|(_, [rows, columns])| rows * columns).sum();
        }
        let mut size = 0;
        for (inputs, parts) in self.projections() {
            let targets = parts.iter().filter(|(part, _)| self.is_target(part));
            size += targets.map(|(_, outputs)| inputs + outputs).sum::<i64>();
        }
        self.num_hidden_layers * size
    }

    fn projection_names(&self) -> Vec<&'static str> {
        self.projections().into_iter().flat_map(|(_, parts)| parts).map(|(name, _)| name).collect()
    }
}

fn is_end(target: &str, name: &str) -> bool {
    target == name || target == last_part(name)
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}
