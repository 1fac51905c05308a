//! AdamW over one flat fp32 buffer. tch's own cannot save its state.

use std::path::Path;

use anyhow::Result;
use arc_model::{TensorFiles, save_tensors};
use arc_ops::{AdamWStep, Ops};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::Tensor;

/// The `[optimizer]` section of a config, which SFT and RL share.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OptimizerSettings {
    /// The decay of the gradient's running mean.
    #[default = 0.9]
    pub beta1: f64,
    /// The decay of its running mean square.
    #[default = 0.999]
    pub beta2: f64,
    /// Added to the denominator.
    #[default = 1e-8]
    pub epsilon: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// A longer gradient is scaled down to this norm.
    #[default = 1.0]
    pub max_grad_norm: f64,
}

pub(crate) struct AdamW {
    settings: OptimizerSettings,
    mean: Tensor,
    mean_square: Tensor,
    pub(crate) updates: u64,
}

impl AdamW {
    pub(crate) fn new(settings: OptimizerSettings, values: &Tensor) -> Self {
        Self { settings, mean: values.zeros_like(), mean_square: values.zeros_like(), updates: 0 }
    }

    /// Updates `values` in place from a gradient whose norm is `norm`.
    pub(crate) fn update(
        &mut self,
        ops: &dyn Ops,
        values: &Tensor,
        gradient: &Tensor,
        norm: f64,
        rate: f64,
    ) {
        let OptimizerSettings { beta1, beta2, epsilon, weight_decay, max_grad_norm } =
            self.settings;
        self.updates += 1;
        let unbias = |beta: f64| 1.0 - beta.powf(self.updates as f64);
        let step = AdamWStep {
            clip: (max_grad_norm / (norm + 1e-6)).min(1.0),
            mean_rate: 1.0 - beta1,
            square_rate: 1.0 - beta2,
            square_correction: unbias(beta2),
            eps: epsilon,
            decay: 1.0 - rate * weight_decay,
            step_size: rate / unbias(beta1),
        };
        ops.adamw(values, gradient, [&self.mean, &self.mean_square], step);
    }

    pub(crate) fn moments(&self) -> [&Tensor; 2] {
        [&self.mean, &self.mean_square]
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        save_tensors(path, &self.state())
    }

    pub(crate) fn load(&mut self, path: &Path) -> Result<()> {
        let (file, mut state) = (TensorFiles::open(path)?, self.state());
        state.iter_mut().try_for_each(|(name, tensor)| file.read_into(name, tensor))?;
        self.updates = state[2].1.double_value(&[0]) as u64;
        Ok(())
    }

    fn state(&self) -> [(String, Tensor); 3] {
        [
            ("mean".to_owned(), self.mean.shallow_clone()),
            ("mean_square".to_owned(), self.mean_square.shallow_clone()),
            ("updates".to_owned(), Tensor::from_slice(&[self.updates as f32])),
        ]
    }
}
