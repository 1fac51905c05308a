//! Which layers an adapter is on, and the order of its matrices.

use anyhow::Result;
use arc_data::files::{bad_input, suggest};
use serde_json::{Map, Value};

use crate::adapter::{LORA_A, LORA_B};
use crate::config::ModelConfig;
use crate::projections::ProjectionGroup;
use crate::transformers::outline::NamedShape;

impl ModelConfig {
    /// Restricts a native model's adapters to the named layers. An empty list stands for all
    /// layers.
    pub fn with_targets(self, targets: &[String]) -> Result<Self> {
        for target in targets {
            if !self.projections().any(|part| names_projection(target, part.name)) {
                let message =
                    format!("`lora.targets` names `{target}`, which the model does not have");
                let choices = self.projections().map(|part| short_name(part.name));
                return Err(bad_input(message, suggest(target, choices)));
            }
        }
        Ok(Self { targets: targets.into(), ..self })
    }

    /// Whether adapters are on the projection with that name.
    pub(crate) fn is_target(&self, projection: &str) -> bool {
        self.targets.is_empty()
            || self.targets.iter().any(|target| names_projection(target, projection))
    }

    /// The keys of peft's config that choose the layers.
    pub(crate) fn peft_targets(&self) -> Map<String, Value> {
        if let Some(outline) = self.foreign_outline() {
            return outline.peft_targets.clone();
        }

        let targets = self.projections().filter(|part| self.is_target(part.name));
        let modules: Value = targets.map(|part| short_name(part.name)).collect();
        Map::from_iter([("target_modules".to_owned(), modules)])
    }

    /// The matrices of an adapter of rank 1, in the order of an adapter's buffer. Gradients and the
    /// optimiser's stored state have the same order, so the order must never change, and it is the
    /// same on both backends.
    ///
    /// Layer follows layer. Within a layer, each group of projections has its `A`s and then its
    /// `B`s.
    pub(crate) fn rank_one_matrices(&self) -> Vec<NamedShape> {
        if let Some(outline) = self.foreign_outline() {
            return outline.matrices.clone();
        }

        let groups = self.target_groups();
        let mut matrices = Vec::new();
        for index in 0..self.num_hidden_layers {
            let layer = format!("base_model.model.model.layers.{index}");
            for group in &groups {
                for part in &group.parts {
                    matrices.push((format!("{layer}.{}.{LORA_A}", part.name), [1, group.inputs]));
                }
                for part in &group.parts {
                    matrices.push((format!("{layer}.{}.{LORA_B}", part.name), [part.outputs, 1]));
                }
            }
        }
        matrices
    }

    /// The number of parameters in [`ModelConfig::rank_one_matrices`].
    pub(crate) fn adapter_parameters_per_rank(&self) -> i64 {
        if let Some(outline) = self.foreign_outline() {
            return outline.matrices.iter().map(|(_, [rows, columns])| rows * columns).sum();
        }

        let mut per_layer = 0;
        for group in self.target_groups() {
            for part in &group.parts {
                per_layer += group.inputs + part.outputs;
            }
        }
        self.num_hidden_layers * per_layer
    }

    /// A block's groups of projections, with only the parts that adapters are on.
    fn target_groups(&self) -> [ProjectionGroup; 4] {
        let mut groups = self.projection_groups();
        for group in &mut groups {
            group.parts.retain(|part| self.is_target(part.name));
        }
        groups
    }
}

/// Both `self_attn.q_proj` and `q_proj` name the projection `self_attn.q_proj`.
fn names_projection(target: &str, projection: &str) -> bool {
    target == projection || target == short_name(projection)
}

/// The part of a dotted name after its last dot.
fn short_name(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}
