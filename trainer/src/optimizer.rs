//! AdamW with gradient clipping, over one flat fp32 buffer of parameters. The optimisers of tch are
//! not used because they cannot save their state.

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
    /// AdamW's decay rate for the running mean of the gradient.
    #[default = 0.9]
    pub beta1: f64,
    /// AdamW's decay rate for the running mean of the squared gradient.
    #[default = 0.999]
    pub beta2: f64,
    /// Added to the denominator of AdamW's step, for numerical stability.
    #[default = 1e-8]
    pub epsilon: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Gradient clipping: a gradient with a larger norm is scaled down to this norm.
    #[default = 1.0]
    pub max_grad_norm: f64,
}

pub(crate) struct AdamW {
    settings: OptimizerSettings,
    /// `[parameters]`: the first moment.
    mean: Tensor,
    /// `[parameters]`: the second moment.
    mean_square: Tensor,
    /// The number of updates so far, on which the bias correction depends.
    pub(crate) updates: u64,
}

impl AdamW {
    pub(crate) fn new(settings: OptimizerSettings, parameters: &Tensor) -> Self {
        Self {
            settings,
            mean: parameters.zeros_like(),
            mean_square: parameters.zeros_like(),
            updates: 0,
        }
    }

    /// Updates `parameters` in place. `grad_norm` is the norm of `gradient`, before clipping.
    pub(crate) fn update(
        &mut self,
        ops: &dyn Ops,
        parameters: &Tensor,
        gradient: &Tensor,
        grad_norm: f64,
        learning_rate: f64,
    ) {
        let OptimizerSettings { beta1, beta2, epsilon, weight_decay, max_grad_norm } =
            self.settings;
        self.updates += 1;

        let bias_correction = |beta: f64| 1.0 - beta.powf(self.updates as f64);
        let step = AdamWStep {
            clip: (max_grad_norm / (grad_norm + 1e-6)).min(1.0),
            mean_rate: 1.0 - beta1,
            square_rate: 1.0 - beta2,
            square_correction: bias_correction(beta2),
            eps: epsilon,
            decay: 1.0 - learning_rate * weight_decay,
            step_size: learning_rate / bias_correction(beta1),
        };
        ops.adamw(parameters, gradient, self.moments(), step);
    }

    /// The first and the second moment.
    pub(crate) fn moments(&self) -> [&Tensor; 2] {
        [&self.mean, &self.mean_square]
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        let state = [
            ("mean".to_owned(), self.mean.shallow_clone()),
            ("mean_square".to_owned(), self.mean_square.shallow_clone()),
            ("updates".to_owned(), Tensor::from_slice(&[self.updates as f32])),
        ];
        save_tensors(path, &state)
    }

    pub(crate) fn load(&mut self, path: &Path) -> Result<()> {
        let file = TensorFiles::open(path)?;
        file.read_into("mean", &mut self.mean)?;
        file.read_into("mean_square", &mut self.mean_square)?;

        let mut updates = Tensor::from_slice(&[0.0f32]);
        file.read_into("updates", &mut updates)?;
        self.updates = updates.double_value(&[0]) as u64;
        Ok(())
    }
}
