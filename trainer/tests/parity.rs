//! Log-probabilities, gradients and optimiser steps against transformers, peft and torch.
#![allow(clippy::unwrap_used)]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use arc_model::{
    ADAPTER_WEIGHTS, Adapter, Decoder, LoraSettings, Precision, Row, Runtime, TensorFiles,
};
use arc_testkit::{max_difference, python, smollm2, training_reference};
use arc_trainer::{
    Clipping, OptimizerSettings, Reinforcement, Sample, Trainer, TrainerSettings, Update,
};
use serde_json::Value;
use tch::Tensor;

const TOLERANCE: f64 = 1e-3;

struct Reference {
    folder: PathBuf,
    values: Value,
}

static QWEN3: LazyLock<Reference> = LazyLock::new(|| Reference::make(None, "qwen3"));
static SMOLLM2: LazyLock<Reference> = LazyLock::new(|| Reference::make(Some(smollm2()), "smollm2"));

fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

impl Reference {
    fn make(model: Option<&Path>, name: &str) -> Self {
        let (folder, values) = training_reference(model, env!("CARGO_TARGET_TMPDIR"), name);
        Self { folder, values }
    }

    fn model(&self) -> &str {
        self.values["model"].as_str().unwrap()
    }

    fn decoder(&self, precision: Precision) -> Decoder {
        Decoder::load(Path::new(self.model()), Runtime::detect(precision)).unwrap()
    }

    fn trainer<'a>(&self, decoder: &'a Decoder, settings: TrainerSettings) -> Trainer<'a> {
        let adapter = Adapter::load(&self.folder.join("adapter"), decoder).unwrap();
        let optimizer =
            OptimizerSettings { weight_decay: 0.1, max_grad_norm: 0.5, ..Default::default() };
        Trainer::new(decoder, adapter, settings, optimizer)
    }

    fn samples(&self, loss: &str) -> Vec<Sample> {
        let sample = |sample: &Value| Sample {
            ids: list(&sample["ids"]),
            weights: list(&sample["weights"]),
            reinforcement: (loss == "grpo").then(|| Reinforcement {
                advantage: sample["advantage"].as_f64().unwrap() as f32,
                sampler_logprobs: list(&sample["sampler_logprobs"]),
                old_logprobs: Some(list(&sample["old_logprobs"])),
            }),
        };
        self.values["samples"].as_array().unwrap().iter().map(sample).collect()
    }

    fn all(&self, key: &str) -> Vec<f32> {
        self.values["samples"].as_array().unwrap().iter().flat_map(|s| list(&s[key])).collect()
    }

    /// A file of matrices under peft's names, in the adapter's flat order.
    fn flat(&self, file: &str, adapter: &Adapter) -> Tensor {
        let (file, flat) =
            (TensorFiles::open(&self.folder.join(file)).unwrap(), adapter.values().zeros_like());
        for (name, mut matrix) in adapter.matrices(&flat) {
            file.read_into(&name, &mut matrix).unwrap();
        }
        flat
    }
}

fn relative_error(ours: &Tensor, theirs: &Tensor) -> f64 {
    ((ours - theirs).norm() / theirs.norm()).double_value(&[])
}

fn step(trainer: &mut Trainer, samples: &[Sample], rate: f64) -> Update {
    trainer.update(samples, &Clipping::default(), rate).unwrap()
}

fn packed_logprobs(decoder: &Decoder, adapter: Option<&Adapter>, samples: &[Sample]) -> Vec<f32> {
    let targets =
        |sample: &Sample| (0..sample.ids.len()).filter(|&i| sample.weights[i] > 0.0).collect();
    let rows: Vec<Row> = samples.iter().map(|s| Row { ids: &s.ids, targets: targets(s) }).collect();
    decoder.logprobs(adapter, &rows).try_into().unwrap()
}

#[test]
fn packed_logprobs_equal_those_of_transformers_for_each_sample_alone() {
    for reference in [&*QWEN3, &*SMOLLM2] {
        let decoder = reference.decoder(Precision::Fp32);
        assert_eq!(decoder.config().parameters(), reference.values["parameters"]);
        let adapter = Adapter::load(&reference.folder.join("adapter"), &decoder).unwrap();
        let fresh = Adapter::new(&decoder, LoraSettings::default(), 0);
        let cases = [
            (None, "base_logprobs"),
            (Some(&fresh), "base_logprobs"),
            (Some(&adapter), "logprobs"),
        ];
        for (adapter, key) in cases {
            let ours = packed_logprobs(&decoder, adapter, &reference.samples("sft"));
            let difference = f64::from(max_difference(&ours, &reference.all(key)));
            eprintln!("{}: {key} differ by {difference:.1e}", reference.model());
            assert!(difference < TOLERANCE);
        }
        assert!(max_difference(&reference.all("logprobs"), &reference.all("base_logprobs")) > 0.1);
    }
}

#[test]
fn every_gradient_matrix_equals_pefts_however_the_batch_is_divided() {
    for reference in [&*QWEN3, &*SMOLLM2] {
        let decoder = reference.decoder(Precision::Fp32);
        for loss in ["sft", "grpo"] {
            // Shuffled, the samples of a group are no neighbours and share no prefix.
            for (micro_batch_tokens, recompute, shuffled) in
                [(9999, false, false), (1, true, false), (150, true, true)]
            {
                let mut trainer =
                    reference.trainer(&decoder, TrainerSettings { micro_batch_tokens, recompute });
                let mut samples = reference.samples(loss);
                if shuffled {
                    samples.sort_by_key(|sample| sample.ids.len() % 3);
                }
                let update = step(&mut trainer, &samples, 0.0);
                let expected = reference.values[format!("{loss}_loss")].as_f64().unwrap();
                assert!((update.loss - expected).abs() < 1e-4, "{} and {expected}", update.loss);
                assert_eq!(update.clipped > 0.0, loss == "grpo");

                let adapter = trainer.adapter();
                let theirs = reference.flat(&format!("{loss}_gradient.safetensors"), adapter);
                let pairs =
                    adapter.matrices(trainer.gradient()).into_iter().zip(adapter.matrices(&theirs));
                let errors = pairs.map(|((_, ours), (_, theirs))| relative_error(&ours, &theirs));
                let worst = errors.max_by(f64::total_cmp).unwrap();
                eprintln!("{}: {loss} gradients differ by {worst:.1e}", reference.model());
                assert!(worst < TOLERANCE);
            }
        }
    }
}

#[test]
fn bf16_gradients_stay_near_those_of_fp32() {
    let decoder = QWEN3.decoder(Precision::Bf16);
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    step(&mut trainer, &QWEN3.samples("sft"), 0.0);
    let theirs = QWEN3.flat("sft_gradient.safetensors", trainer.adapter());
    assert!(relative_error(trainer.gradient(), &theirs) < 0.1);
}

#[test]
fn three_clipped_steps_equal_those_of_torchs_adamw_also_across_a_save() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    let start = trainer.adapter().values().copy();
    for (sample, norm) in
        QWEN3.samples("sft").into_iter().zip(list::<f64>(&QWEN3.values["grad_norms"]))
    {
        let update = step(&mut trainer, &[sample], 1e-3);
        assert!(norm > 0.5 && (update.grad_norm / norm - 1.0).abs() < TOLERANCE);

        let folder = tempfile::tempdir().unwrap();
        trainer.save_optimizer(folder.path()).unwrap();
        let values = trainer.adapter().values().copy();
        trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
        trainer.adapter().values().shallow_clone().copy_(&values);
        trainer.load_optimizer(folder.path()).unwrap();
    }
    let theirs = QWEN3.flat(&format!("stepped/{ADAPTER_WEIGHTS}"), trainer.adapter());
    assert!(relative_error(&(trainer.adapter().values() - &start), &(theirs - &start)) < TOLERANCE);
}

#[test]
fn peft_loads_an_adapter_that_we_trained_and_gives_our_logprobs() {
    for reference in [&*QWEN3, &*SMOLLM2] {
        let decoder = reference.decoder(Precision::Fp32);
        let adapter = Adapter::new(&decoder, LoraSettings { rank: 8, alpha: 4 }, 1);
        let mut trainer = Trainer::new(&decoder, adapter, Default::default(), Default::default());
        let mut sample = reference.samples("sft").swap_remove(0);
        sample.weights.fill(1.0);
        let before = trainer.logprobs(&sample).unwrap();
        step(&mut trainer, &[sample.clone()], 1e-2);
        let ours = trainer.logprobs(&sample).unwrap();
        assert!(max_difference(&ours, &before) > 0.1);

        let folder = tempfile::tempdir().unwrap();
        trainer.adapter().save(folder.path(), reference.model()).unwrap();
        let (folder, ids) = (folder.path().to_str().unwrap(), format!("{:?}", sample.ids));
        let theirs = list(&python(&["tests/reference/peft_logprobs.py", folder, &ids]));
        eprintln!("{}: peft differs by {:.1e}", reference.model(), max_difference(&ours, &theirs));
        assert!(f64::from(max_difference(&ours, &theirs)) < TOLERANCE);
    }
}

#[test]
fn a_step_without_targets_or_with_a_loss_that_is_no_number_changes_nothing() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    let before = trainer.adapter().values().copy();
    let mut sample = QWEN3.samples("sft").swap_remove(0);
    sample.weights.fill(0.0);
    assert_eq!(step(&mut trainer, &[sample.clone()], 1.0), Update::default());
    sample.weights[3] = f32::NAN;
    let error = trainer.update(&[sample], &Clipping::default(), 1.0).unwrap_err();
    assert!(error.to_string().contains("not finite"));
    assert!(trainer.adapter().values().equal(&before));
}
