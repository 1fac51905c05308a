//! Log-probabilities, gradients and optimiser steps against transformers, peft, TRL and torch.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use arc_model::{
    ADAPTER_WEIGHTS, Adapter, Backprop, Decoder, Footprint, LoraSettings, MemoryBudget, MemoryPlan,
    ModelConfig, Precision, Quantization, Row, Runtime, SavedTensors, TensorFiles, Workload, Yarn,
};
use arc_testkit::{max_difference, python, smollm2, training_reference};
use arc_trainer::{
    Loss, LossConfig, OptimizerSettings, Passes, Reinforcement, Sample, Trainer, TrainerSettings,
    Update,
};
use serde_json::Value;
use tch::Tensor;

const TOLERANCE: f64 = 1e-4;

struct Reference {
    folder: PathBuf,
    values: Value,
}

static QWEN3: LazyLock<Reference> = LazyLock::new(|| Reference::make(None, "qwen3"));
static SMOLLM2: LazyLock<Reference> = LazyLock::new(|| Reference::make(Some(smollm2()), "smollm2"));
/// The losses of `variants.py`, which also writes their gradients.
static VARIANTS: LazyLock<Value> =
    LazyLock::new(|| python(&["tests/reference/variants.py", QWEN3.folder.to_str().unwrap()]));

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
            reinforcement: (loss != "sft").then(|| Reinforcement {
                advantage: sample["advantage"].as_f64().unwrap() as f32,
                sampler_logprobs: list(&sample["sampler_logprobs"]),
                old_logprobs: Some(list(&sample["old_logprobs"])),
                reference_logprobs: loss.ends_with("kl").then(|| list(&sample["base_logprobs"])),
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

    /// The relative error of the worst matrix.
    fn gradient_error(&self, name: &str, trainer: &Trainer) -> f64 {
        let adapter = trainer.adapter();
        let theirs = self.flat(&format!("{name}_gradient.safetensors"), adapter);
        let pairs = adapter.matrices(trainer.gradient()).into_iter().zip(adapter.matrices(&theirs));
        let errors = pairs.map(|((_, ours), (_, theirs))| relative_error(&ours, &theirs));
        errors.max_by(f64::total_cmp).unwrap()
    }
}

fn relative_error(ours: &Tensor, theirs: &Tensor) -> f64 {
    ((ours - theirs).norm() / theirs.norm()).double_value(&[])
}

fn step(trainer: &mut Trainer, samples: &[Sample], rate: f64) -> Update {
    trainer.update(samples, LossConfig::default(), rate).unwrap()
}

fn packed_logprobs(decoder: &Decoder, adapter: Option<&Adapter>, samples: &[Sample]) -> Vec<f32> {
    let targets =
        |sample: &Sample| (1..sample.ids.len()).filter(|&i| sample.weights[i] > 0.0).collect();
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
                let mut trainer = reference.trainer(
                    &decoder,
                    TrainerSettings { micro_batch_tokens, recompute, offload: shuffled },
                );
                let mut samples = reference.samples(loss);
                if shuffled {
                    samples.sort_by_key(|sample| sample.ids.len() % 3);
                }
                let update = step(&mut trainer, &samples, 0.0);
                let expected = reference.values[format!("{loss}_loss")].as_f64().unwrap();
                assert!((update.loss - expected).abs() < 1e-4, "{} and {expected}", update.loss);
                assert_eq!(update.clipped > 0.0, loss == "grpo");

                let worst = reference.gradient_error(loss, &trainer);
                eprintln!("{}: {loss} gradients differ by {worst:.1e}", reference.model());
                assert!(worst < TOLERANCE);
            }
        }
    }
}

#[test]
fn no_memory_budget_changes_a_bit_of_the_gradient() {
    assert_no_budget_changes_the_gradient(Precision::Fp32);
}

#[test]
#[ignore = "takes over a minute without AVX-512 with bf16"]
fn nor_of_the_gradient_in_bf16() {
    assert_no_budget_changes_the_gradient(Precision::Bf16);
}

fn assert_no_budget_changes_the_gradient(precision: Precision) {
    let (mut gradients, mut plans) = (Vec::new(), BTreeSet::new());
    // How much it takes to keep everything depends on the CPU's kernels.
    for bytes in (0..100).map(|step| step * 300_000) {
        if plans.contains(&(0, 0)) {
            break;
        }
        let bytes = bytes * Runtime::new(precision, None).bytes_per_number() as u64 / 2;
        let budget = MemoryBudget::new(bytes, 0);
        let runtime = Runtime::new(precision, None).with_memory_budget(Some(budget));
        let decoder = Decoder::load(Path::new(QWEN3.model()), runtime).unwrap();
        let settings = TrainerSettings { micro_batch_tokens: 150, ..Default::default() };
        let mut trainer = QWEN3.trainer(&decoder, settings);
        step(&mut trainer, &QWEN3.samples("grpo"), 0.0);
        gradients.push(trainer.gradient().copy());

        let longest = QWEN3.samples("sft").pop().unwrap().ids.len();
        let work = Workload {
            tokens: longest,
            targets: 732,
            longest,
            prefix: 0,
            keep: SavedTensors::Input,
        };
        let footprint = Footprint { config: decoder.config(), runtime };
        let plan = footprint.plan(&work, trainer.adapter().settings(), None);
        plans.insert((plan.without_products, plan.without_attention));
    }
    assert!([(0, 0), (1, 0), (2, 0)].iter().all(|plan| plans.contains(plan)), "{plans:?}");
    assert!(gradients.iter().all(|gradient| gradient.equal(&gradients[0])));
}

#[test]
fn nor_does_any_division_of_the_layers_between_keeping_recomputing_and_offloading() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let adapter = Adapter::load(&QWEN3.folder.join("adapter"), &decoder).unwrap();
    let ids: Vec<u32> = (0..90).collect();
    let gradient = |[products, attention, host]: [usize; 3]| {
        let (gradient, mut plan) = (adapter.values().zeros_like(), MemoryPlan::default());
        (plan.without_products, plan.without_attention, plan.on_host) = (products, attention, host);
        let mut backprop = Backprop::new(&decoder, &adapter, &gradient, SavedTensors::Activations);
        backprop.set_plan(plan);
        let mut prefix = backprop.prefix(&ids[..50]);
        let rows = [Row { ids: &ids[50..], targets: vec![7, 39] }];
        backprop.accumulate(
            &rows,
            Some(&mut prefix),
            arc_model::EntropyUse::None,
            |logprobs, _| logprobs.sum(None),
        );
        backprop.finish(prefix);
        gradient
    };
    let expected = gradient([0, 0, 0]);
    assert!(expected.norm().double_value(&[]) > 0.0);
    for products in 1..=3 {
        for (attention, host) in (0..=products).flat_map(|n| (0..=products).map(move |m| (n, m))) {
            assert!(gradient([products, attention, host]).equal(&expected));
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
        let before = packed_logprobs(&decoder, Some(trainer.adapter()), &[sample.clone()]);
        step(&mut trainer, &[sample.clone()], 1e-2);
        let ours = packed_logprobs(&decoder, Some(trainer.adapter()), &[sample.clone()]);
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
    let error = trainer.update(&[sample], LossConfig::default(), 1.0).unwrap_err();
    assert!(error.to_string().contains("not finite"));
    assert!(trainer.adapter().values().equal(&before));
}

fn assert_agrees(name: &str, decoder: &Decoder, objective: LossConfig, samples: &[Sample]) {
    let expected = VARIANTS[name].as_f64().unwrap();
    for micro_batch_tokens in [9999, 1] {
        let settings = TrainerSettings { micro_batch_tokens, ..Default::default() };
        let mut trainer = QWEN3.trainer(decoder, settings);
        let update = trainer.update(samples, objective, 0.0).unwrap();
        let worst = QWEN3.gradient_error(name, &trainer);
        eprintln!(
            "{name}: the loss differs by {:.1e}, gradients by {worst:.1e}",
            update.loss - expected
        );
        assert!((update.loss - expected).abs() < 1e-4 && worst < TOLERANCE);
        assert_eq!(update.clipped > 0.0, samples[0].reinforcement.is_some());
    }
}

#[test]
fn each_rl_loss_and_its_gradient_equal_trls() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    for (name, loss, high) in [
        ("grpo_kl", Loss::Grpo, None),
        ("cispo", Loss::Cispo, Some(0.5)),
        ("gspo", Loss::Gspo, None),
        ("gspo_kl", Loss::Gspo, Some(0.01)),
    ] {
        let mut objective = LossConfig { loss, kl: 0.1, ..LossConfig::default() };
        objective.clipping.high = high;
        assert_agrees(name, &decoder, objective, &QWEN3.samples(name));
    }
}

/// Holds the loss and its gradient to those of `variants.py`. Returns how many tokens were masked.
fn assert_config_agrees(name: &str, config: LossConfig, samples: &[Sample]) -> usize {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let of_division = |micro_batch_tokens| {
        let settings = TrainerSettings { micro_batch_tokens, ..Default::default() };
        let (mut trainer, mut masked) = (QWEN3.trainer(&decoder, settings), 0);
        let passes = Passes { decoder: &decoder, settings };
        let update = trainer.forward_backward(samples, config, |adapter, loss, gradient| {
            let measured = passes.forward_backward(adapter, samples, loss, gradient, &|| Ok(()))?;
            masked = measured.targets.iter().map(|own| own.masked).sum();
            Ok(measured.totals)
        });
        let worst = QWEN3.gradient_error(name, &trainer);
        eprintln!("{name}: gradients differ by {worst:.1e}");
        assert!((update.unwrap().loss - VARIANTS[name].as_f64().unwrap()).abs() < 1e-4);
        assert!(worst < TOLERANCE);
        masked
    };
    let [packed, alone] = [9999, 1].map(of_division);
    assert_eq!(packed, alone);
    packed
}

#[test]
fn the_entropy_bonus_equals_trls_whether_tokens_or_episodes_weigh_alike() {
    LazyLock::force(&VARIANTS);
    for (name, loss, high) in
        [("cispo_entropy", Loss::Cispo, Some(0.5)), ("gspo_entropy", Loss::Gspo, None)]
    {
        let mut config = LossConfig { loss, ..LossConfig::default() };
        (config.clipping.high, config.entropy_coef) = (high, 0.3);
        assert_eq!(assert_config_agrees(name, config, &QWEN3.samples(name)), 0);
    }
}

#[test]
fn the_token_mask_equals_dppo_in_autograd() {
    let expected = VARIANTS["dppo_masked"].as_u64().unwrap() as usize;
    let (mut config, mut samples) = (LossConfig::default(), QWEN3.samples("dppo"));
    samples
        .iter_mut()
        .flat_map(|sample| &mut sample.reinforcement)
        .for_each(|rl| rl.old_logprobs = None);
    config.token_mask = Some(1e-3);
    assert_eq!(assert_config_agrees("dppo", config, &samples), expected);
    assert!((10..QWEN3.all("logprobs").len() / 2).contains(&expected), "{expected}");
}

#[test]
fn nf4_equals_bitsandbytes_and_yarn_equals_transformers() {
    let yarn = Some(Yarn { factor: 4.0, original_positions: Some(512) });
    for (name, quantization, yarn) in
        [("nf4", Quantization::Nf4, None), ("yarn", Quantization::None, yarn)]
    {
        let folder = Path::new(QWEN3.model());
        let config = ModelConfig::load(folder).unwrap().varied(quantization, yarn);
        let decoder =
            Decoder::load_with_config(folder, config, Runtime::detect(Precision::Fp32)).unwrap();
        assert_agrees(name, &decoder, LossConfig::default(), &QWEN3.samples("sft"));
        assert!(
            (VARIANTS[name].as_f64().unwrap() - QWEN3.values["sft_loss"].as_f64().unwrap()).abs()
                > 1e-3
        );
    }
}

#[test]
fn nf4_in_bf16_stays_near_that_in_fp32() {
    let folder = Path::new(QWEN3.model());
    let config = ModelConfig::load(folder).unwrap().varied(Quantization::Nf4, None);
    let decoder =
        Decoder::load_with_config(folder, config, Runtime::detect(Precision::Bf16)).unwrap();
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    let update = step(&mut trainer, &QWEN3.samples("sft"), 0.0);
    assert!((update.loss - VARIANTS["nf4"].as_f64().unwrap()).abs() < 0.02);
    let theirs = QWEN3.flat("nf4_gradient.safetensors", trainer.adapter());
    assert!(relative_error(trainer.gradient(), &theirs) < 0.1);
}

/// The reference rounds as we do going forward, and not at all going backward.
#[test]
fn fp8_follows_torchs_rounding() {
    let folder = Path::new(QWEN3.model());
    let config = ModelConfig::load(folder).unwrap().varied(Quantization::Fp8, None);
    let decoder =
        Decoder::load_with_config(folder, config, Runtime::detect(Precision::Fp32)).unwrap();
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    let update = step(&mut trainer, &QWEN3.samples("sft"), 0.0);
    // First, as it writes the gradient.
    let gap = update.loss - VARIANTS["fp8"].as_f64().unwrap();
    let [rounded, exact] = ["fp8", "sft"].map(|name| {
        let theirs = QWEN3.flat(&format!("{name}_gradient.safetensors"), trainer.adapter());
        relative_error(trainer.gradient(), &theirs)
    });
    eprintln!(
        "fp8: the loss differs by {gap:.1e}, gradients by {rounded:.3}, from fp32 {exact:.3}"
    );
    assert!(gap.abs() < 1e-2 && rounded < 0.1 && rounded < exact / 2.0);
}

#[test]
fn logprobs_after_a_shared_prompt_equal_those_of_transformers() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let adapter = Adapter::load(&QWEN3.folder.join("adapter"), &decoder).unwrap();
    let settings = TrainerSettings { micro_batch_tokens: 150, ..Default::default() };
    let ours = Passes { decoder: &decoder, settings }.logprobs(
        Some(&adapter),
        &QWEN3.samples("sft"),
        &|| Ok(()),
    );
    assert!(f64::from(max_difference(&ours.unwrap().concat(), &QWEN3.all("logprobs"))) < TOLERANCE);
}

#[test]
fn changing_one_sample_of_a_pack_leaves_the_others_logprobs_as_they_are_alone() {
    let (decoder, samples) = (QWEN3.decoder(Precision::Fp32), QWEN3.samples("sft"));
    let (mut a, b) = (samples[0].clone(), samples[2].clone());
    let alone = packed_logprobs(&decoder, None, std::slice::from_ref(&b));
    for _ in 0..2 {
        let packed = packed_logprobs(&decoder, None, &[a.clone(), b.clone()]);
        assert!(max_difference(&packed[packed.len() - alone.len()..], &alone) < 1e-5);
        a.ids.reverse();
    }
}

#[test]
fn samples_that_are_masked_whole_dilute_no_loss() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let kept = &QWEN3.samples("grpo")[..2];
    let mut masked = kept.to_vec();
    for sample in &mut masked {
        sample.weights.fill(0.0);
        let rl = sample.reinforcement.as_mut().unwrap();
        (rl.sampler_logprobs, rl.old_logprobs) = (Vec::new(), None);
    }
    for loss in [Loss::Grpo, Loss::Cispo, Loss::Gspo] {
        let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
        let mut update = |samples: &[Sample]| {
            trainer.update(samples, LossConfig { loss, ..LossConfig::default() }, 0.0).unwrap()
        };
        assert_eq!(update(&[kept, &masked].concat()), update(kept));
        assert_eq!(update(&masked), Update::default());
        assert_eq!(trainer.updates(), 2);
    }
}

#[test]
fn a_sample_of_1_target_and_one_of_99_weigh_1_to_99_however_they_are_divided() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let sample = |targets: usize| Sample {
        ids: (0..3 + targets as u32).rev().collect(),
        weights: [vec![0.0; 3], vec![1.0; targets]].concat(),
        reinforcement: None,
    };
    let gradient = |samples: &[Sample], micro_batch_tokens| {
        let mut trainer =
            QWEN3.trainer(&decoder, TrainerSettings { micro_batch_tokens, ..Default::default() });
        step(&mut trainer, samples, 0.0);
        trainer.gradient().copy()
    };
    let expected = gradient(&[sample(1)], 1) * 0.01 + gradient(&[sample(99)], 1) * 0.99;
    for tokens in [1, 999] {
        assert!(relative_error(&gradient(&[sample(1), sample(99)], tokens), &expected) < 1e-5);
    }
}

#[test]
#[ignore = "needs AVX-512 with bf16"]
fn with_our_cpu_kernels_bf16_is_as_near_to_fp32_as_without_them() {
    let error = |runtime: Runtime, recompute| {
        let decoder = Decoder::load(Path::new(SMOLLM2.model()), runtime).unwrap();
        let mut trainer =
            SMOLLM2.trainer(&decoder, TrainerSettings { recompute, ..Default::default() });
        step(&mut trainer, &SMOLLM2.samples("sft"), 0.0);
        let theirs = SMOLLM2.flat("sft_gradient.safetensors", trainer.adapter());
        relative_error(trainer.gradient(), &theirs)
    };
    let runtime = Runtime::detect(Precision::Bf16);
    let without = error(runtime.without_kernels(), true);
    for recompute in [true, false] {
        let with = error(runtime, recompute);
        eprintln!("bf16 gradients differ by {with:.3} with kernels, and by {without:.3} without");
        assert!(with < 1.5 * without && with < 0.2);
    }
}
