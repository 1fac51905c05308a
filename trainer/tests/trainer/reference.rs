//! The expected values of the tests. The scripts in `tests/reference` compute them with
//! transformers, peft, TRL and torch, and write an adapter, samples, losses and gradients into a
//! folder.
#![allow(clippy::unwrap_used)]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use arc_model::{
    Adapter, Decoder, ModelConfig, Precision, Quantization, Row, Runtime, TensorFiles, Yarn,
};
use arc_testkit::{python, smollm2, training_reference};
use arc_trainer::{
    LossConfig, OptimizerSettings, Reinforcement, Sample, Trainer, TrainerSettings, Update,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tch::Tensor;

/// The largest accepted error in fp32.
pub(crate) const TOLERANCE: f64 = 1e-4;

pub(crate) static QWEN3: LazyLock<Reference> = LazyLock::new(|| Reference::compute(None, "qwen3"));
pub(crate) static SMOLLM2: LazyLock<Reference> =
    LazyLock::new(|| Reference::compute(Some(smollm2()), "smollm2"));

/// The losses of `variants.py`, by name. The script also writes the gradients into the folder of
/// [`QWEN3`], so a test must use this value before it reads a variant's gradient.
pub(crate) static VARIANTS: LazyLock<Value> =
    LazyLock::new(|| python(&["tests/reference/variants.py", QWEN3.folder.to_str().unwrap()]));

/// The reference results for one model.
pub(crate) struct Reference {
    folder: PathBuf,
    pub(crate) values: Value,
}

impl Reference {
    fn compute(model: Option<&Path>, name: &str) -> Self {
        let (folder, values) = training_reference(model, env!("CARGO_TARGET_TMPDIR"), name);
        Self { folder, values }
    }

    /// The path of the model's folder.
    pub(crate) fn model(&self) -> &str {
        self.values["model"].as_str().unwrap()
    }

    pub(crate) fn decoder(&self, precision: Precision) -> Decoder {
        Decoder::load(Path::new(self.model()), Runtime::detect(precision)).unwrap()
    }

    /// The model with quantized weights or with YaRN.
    pub(crate) fn varied_decoder(
        &self,
        precision: Precision,
        quantization: Quantization,
        yarn: Option<Yarn>,
    ) -> Decoder {
        let folder = Path::new(self.model());
        let config = ModelConfig::load(folder).unwrap().varied(quantization, yarn);
        Decoder::load_with_config(folder, config, Runtime::detect(precision)).unwrap()
    }

    /// The adapter from which the reference starts.
    pub(crate) fn adapter(&self, decoder: &Decoder) -> Adapter {
        Adapter::load(&self.folder.join("adapter"), decoder).unwrap()
    }

    /// A trainer with the reference's adapter and optimiser settings.
    pub(crate) fn trainer<'a>(
        &self,
        decoder: &'a Decoder,
        settings: TrainerSettings,
    ) -> Trainer<'a> {
        let optimizer =
            OptimizerSettings { weight_decay: 0.1, max_grad_norm: 0.5, ..Default::default() };
        Trainer::new(decoder, self.adapter(decoder), settings, optimizer)
    }

    /// The samples for the named loss. Every loss but `sft` gets RL's fields, and a loss whose name
    /// ends in `kl` gets reference log-probabilities too.
    pub(crate) fn samples(&self, loss_name: &str) -> Vec<Sample> {
        let mut samples = Vec::new();
        for sample in self.values["samples"].as_array().unwrap() {
            let reinforcement = (loss_name != "sft").then(|| Reinforcement {
                advantages: vec![
                    sample["advantage"].as_f64().unwrap() as f32;
                    sample["old_logprobs"].as_array().unwrap().len()
                ],
                sampler_logprobs: list(&sample["sampler_logprobs"]),
                old_logprobs: Some(list(&sample["old_logprobs"])),
                reference_logprobs: loss_name
                    .ends_with("kl")
                    .then(|| list(&sample["base_logprobs"])),
            });
            samples.push(Sample {
                ids: list(&sample["ids"]),
                weights: list(&sample["weights"]),
                reinforcement,
            });
        }
        samples
    }

    /// The lists under `key` of all samples, end to end.
    pub(crate) fn concatenated(&self, key: &str) -> Vec<f32> {
        let samples = self.values["samples"].as_array().unwrap();
        samples.iter().flat_map(|sample| list(&sample[key])).collect()
    }

    /// Reads a file of matrices under peft's names into one tensor with the adapter's flat layout.
    pub(crate) fn read_flat(&self, file_name: &str, adapter: &Adapter) -> Tensor {
        let file = TensorFiles::open(&self.folder.join(file_name)).unwrap();
        let flat = adapter.values().zeros_like();
        for (name, mut matrix) in adapter.matrices(&flat) {
            file.read_into(&name, &mut matrix).unwrap();
        }
        flat
    }

    /// The relative error of the trainer's whole gradient, against the gradient of the named loss.
    pub(crate) fn gradient_error(&self, loss_name: &str, trainer: &Trainer) -> f64 {
        relative_error(trainer.gradient(), &self.gradient(loss_name, trainer.adapter()))
    }

    /// The largest relative error in the gradient of any one of the adapter's matrices.
    pub(crate) fn worst_matrix_error(&self, loss_name: &str, trainer: &Trainer) -> f64 {
        let adapter = trainer.adapter();
        let expected_gradient = self.gradient(loss_name, adapter);
        let actual_matrices = adapter.matrices(trainer.gradient());
        let expected_matrices = adapter.matrices(&expected_gradient);

        let pairs = actual_matrices.into_iter().zip(expected_matrices);
        let errors = pairs.map(|((_, actual), (_, expected))| relative_error(&actual, &expected));
        errors.max_by(f64::total_cmp).unwrap()
    }

    fn gradient(&self, loss_name: &str, adapter: &Adapter) -> Tensor {
        self.read_flat(&format!("{loss_name}_gradient.safetensors"), adapter)
    }
}

/// The loss that `variants.py` computed under `name`.
pub(crate) fn variant_loss(name: &str) -> f64 {
    VARIANTS[name].as_f64().unwrap()
}

/// Converts a JSON array.
pub(crate) fn list<T: DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

pub(crate) fn relative_error(actual: &Tensor, expected: &Tensor) -> f64 {
    ((actual - expected).norm() / expected.norm()).double_value(&[])
}

pub(crate) fn micro_batches_of(micro_batch_tokens: usize) -> TrainerSettings {
    TrainerSettings { micro_batch_tokens, ..Default::default() }
}

/// One update with the default loss. A learning rate of 0 only computes the gradient.
pub(crate) fn step(trainer: &mut Trainer, samples: &[Sample], learning_rate: f64) -> Update {
    trainer.update(samples, LossConfig::default(), learning_rate).unwrap()
}

/// The log-probabilities of all samples' targets, from a single packed forward pass.
pub(crate) fn packed_logprobs(
    decoder: &Decoder,
    adapter: Option<&Adapter>,
    samples: &[Sample],
) -> Vec<f32> {
    let mut rows = Vec::new();
    for sample in samples {
        let targets = (1..sample.ids.len()).filter(|&position| sample.weights[position] > 0.0);
        rows.push(Row { ids: &sample.ids, targets: targets.collect() });
    }
    decoder.logprobs(adapter, &rows).try_into().unwrap()
}
