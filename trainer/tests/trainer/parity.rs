//! Log-probabilities, losses, gradients and optimiser steps against transformers, peft, TRL and
//! torch.
#![allow(clippy::unwrap_used)]

use arc_model::{ADAPTER_WEIGHTS, Adapter, Decoder, LoraSettings, Precision, Quantization, Yarn};
use arc_testkit::{max_difference, python};
use arc_trainer::{Loss, LossConfig, Passes, Sample, Trainer, TrainerSettings};

use crate::reference::{
    QWEN3, SMOLLM2, TOLERANCE, VARIANTS, list, micro_batches_of, packed_logprobs, relative_error,
    step, variant_loss,
};

/// Micro-batch sizes that pack all samples together, and that run each sample alone.
const PACKED: usize = 9999;
const ALONE: usize = 1;

#[test]
fn packed_logprobs_equal_those_of_transformers_for_each_sample_alone() {
    for reference in [&*QWEN3, &*SMOLLM2] {
        let decoder = reference.decoder(Precision::Fp32);
        assert_eq!(decoder.config().parameters(), reference.values["parameters"]);
        let adapter = reference.adapter(&decoder);
        let fresh_adapter = Adapter::new(&decoder, LoraSettings::default(), 0);

        let cases = [
            (None, "base_logprobs"),
            (Some(&fresh_adapter), "base_logprobs"),
            (Some(&adapter), "logprobs"),
        ];
        for (adapter, key) in cases {
            let actual = packed_logprobs(&decoder, adapter, &reference.samples("sft"));
            let difference = f64::from(max_difference(&actual, &reference.concatenated(key)));
            eprintln!("{}: {key} differ by {difference:.1e}", reference.model());
            assert!(difference < TOLERANCE);
        }

        // The adapter has enough effect for the cases above to differ.
        let with_adapter = reference.concatenated("logprobs");
        assert!(max_difference(&with_adapter, &reference.concatenated("base_logprobs")) > 0.1);
    }
}

#[test]
fn logprobs_after_a_shared_prompt_equal_those_of_transformers() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let adapter = QWEN3.adapter(&decoder);
    let passes = Passes { decoder: &decoder, settings: micro_batches_of(150) };

    let actual = passes.logprobs(Some(&adapter), &QWEN3.samples("sft"), &|| Ok(())).unwrap();
    let difference = max_difference(&actual.concat(), &QWEN3.concatenated("logprobs"));
    assert!(f64::from(difference) < TOLERANCE);
}

#[test]
fn every_gradient_matrix_equals_pefts_however_the_batch_is_divided() {
    let packed = TrainerSettings { micro_batch_tokens: PACKED, recompute: false, offload: false };
    let alone = TrainerSettings { micro_batch_tokens: ALONE, recompute: true, offload: false };
    let offloaded = TrainerSettings { micro_batch_tokens: 150, recompute: true, offload: true };

    for reference in [&*QWEN3, &*SMOLLM2] {
        let decoder = reference.decoder(Precision::Fp32);
        for loss_name in ["sft", "grpo"] {
            for (settings, shuffle) in [(packed, false), (alone, false), (offloaded, true)] {
                let mut trainer = reference.trainer(&decoder, settings);
                let mut samples = reference.samples(loss_name);
                if shuffle {
                    // The samples of a group are then not adjacent, and share no prefix.
                    samples.sort_by_key(|sample| sample.ids.len() % 3);
                }

                let update = step(&mut trainer, &samples, 0.0);
                let expected = reference.values[format!("{loss_name}_loss")].as_f64().unwrap();
                assert!(
                    (update.loss - expected).abs() < TOLERANCE,
                    "{} and {expected}",
                    update.loss
                );
                assert_eq!(update.clipped > 0.0, loss_name == "grpo");

                let error = reference.worst_matrix_error(loss_name, &trainer);
                eprintln!("{}: {loss_name} gradients differ by {error:.1e}", reference.model());
                assert!(error < TOLERANCE);
            }
        }
    }
}

#[test]
fn three_clipped_steps_equal_those_of_torchs_adamw_also_across_a_save() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    let start = trainer.adapter().values().copy();
    let expected_norms: Vec<f64> = list(&QWEN3.values["grad_norms"]);

    for (sample, expected_norm) in QWEN3.samples("sft").into_iter().zip(expected_norms) {
        let update = step(&mut trainer, &[sample], 1e-3);
        assert!(expected_norm > 0.5, "the gradient must be large enough to be clipped");
        assert!((update.grad_norm / expected_norm - 1.0).abs() < TOLERANCE);

        // Continue with a new trainer, as after a resume.
        let folder = tempfile::tempdir().unwrap();
        trainer.save_optimizer(folder.path()).unwrap();
        let values = trainer.adapter().values().copy();
        trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
        trainer.adapter().values().shallow_clone().copy_(&values);
        trainer.load_optimizer(folder.path()).unwrap();
    }

    let expected = QWEN3.read_flat(&format!("stepped/{ADAPTER_WEIGHTS}"), trainer.adapter());
    let change = trainer.adapter().values() - &start;
    assert!(relative_error(&change, &(expected - &start)) < TOLERANCE);
}

#[test]
fn peft_loads_an_adapter_that_we_trained_and_gives_our_logprobs() {
    for reference in [&*QWEN3, &*SMOLLM2] {
        let decoder = reference.decoder(Precision::Fp32);
        let adapter = Adapter::new(&decoder, LoraSettings { rank: 8, alpha: 4 }, 1);
        let mut trainer = Trainer::new(&decoder, adapter, Default::default(), Default::default());
        let mut sample = reference.samples("sft").swap_remove(0);
        sample.weights.fill(1.0);
        let samples = std::slice::from_ref(&sample);

        let before = packed_logprobs(&decoder, Some(trainer.adapter()), samples);
        step(&mut trainer, samples, 1e-2);
        let after = packed_logprobs(&decoder, Some(trainer.adapter()), samples);
        assert!(max_difference(&after, &before) > 0.1);

        let folder = tempfile::tempdir().unwrap();
        trainer.adapter().save(folder.path(), reference.model()).unwrap();
        let adapter_path = folder.path().to_str().unwrap();
        let ids = format!("{:?}", sample.ids);
        let peft_logprobs =
            list(&python(&["tests/reference/peft_logprobs.py", adapter_path, &ids]));
        let difference = max_difference(&after, &peft_logprobs);
        eprintln!("{}: peft differs by {difference:.1e}", reference.model());
        assert!(f64::from(difference) < TOLERANCE);
    }
}

/// Compares the loss and the gradient of [`Trainer::update`] with the named variant of
/// `variants.py`.
fn assert_update_matches_variant(
    name: &str,
    decoder: &Decoder,
    config: LossConfig,
    samples: &[Sample],
) {
    let expected_loss = variant_loss(name);
    for micro_batch_tokens in [PACKED, ALONE] {
        let mut trainer = QWEN3.trainer(decoder, micro_batches_of(micro_batch_tokens));
        let update = trainer.update(samples, config, 0.0).unwrap();

        let loss_error = update.loss - expected_loss;
        let gradient_error = QWEN3.worst_matrix_error(name, &trainer);
        eprintln!(
            "{name}: the loss differs by {loss_error:.1e}, gradients by {gradient_error:.1e}"
        );
        assert!(loss_error.abs() < TOLERANCE);
        assert!(gradient_error < TOLERANCE);
        assert_eq!(update.clipped > 0.0, samples[0].reinforcement.is_some());
    }
}

#[test]
fn each_rl_loss_and_its_gradient_equal_trls() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    for (name, loss, clip_high) in [
        ("grpo_kl", Loss::Grpo, None),
        ("cispo", Loss::Cispo, Some(0.5)),
        ("gspo", Loss::Gspo, None),
        ("gspo_kl", Loss::Gspo, Some(0.01)),
    ] {
        let mut config = LossConfig { loss, kl: 0.1, ..LossConfig::default() };
        config.clipping.high = clip_high;
        assert_update_matches_variant(name, &decoder, config, &QWEN3.samples(name));
    }
}

#[test]
fn nf4_equals_bitsandbytes_and_yarn_equals_transformers() {
    let yarn = Some(Yarn { factor: 4.0, original_positions: Some(512) });
    for (name, quantization, yarn) in
        [("nf4", Quantization::Nf4, None), ("yarn", Quantization::None, yarn)]
    {
        let decoder = QWEN3.varied_decoder(Precision::Fp32, quantization, yarn);
        assert_update_matches_variant(name, &decoder, LossConfig::default(), &QWEN3.samples("sft"));

        // The variant changes the loss by much more than the tolerance.
        let plain_loss = QWEN3.values["sft_loss"].as_f64().unwrap();
        assert!((variant_loss(name) - plain_loss).abs() > 1e-3);
    }
}

/// Compares the loss and the gradient of [`Passes::forward_backward`] with the named variant of
/// `variants.py`. Returns the number of tokens that were masked.
fn assert_passes_match_variant(name: &str, config: LossConfig, samples: &[Sample]) -> usize {
    let expected_loss = variant_loss(name);
    let decoder = QWEN3.decoder(Precision::Fp32);
    let check_and_count_masked = |micro_batch_tokens| {
        let settings = micro_batches_of(micro_batch_tokens);
        let mut trainer = QWEN3.trainer(&decoder, settings);
        let passes = Passes { decoder: &decoder, settings };
        let mut masked = 0;
        let update = trainer.forward_backward(samples, config, |adapter, loss, gradient| {
            let measured = passes.forward_backward(adapter, samples, loss, gradient, &|| Ok(()))?;
            masked = measured.targets.iter().map(|scores| scores.masked).sum();
            Ok(measured.totals)
        });

        let gradient_error = QWEN3.worst_matrix_error(name, &trainer);
        eprintln!("{name}: gradients differ by {gradient_error:.1e}");
        assert!((update.unwrap().loss - expected_loss).abs() < TOLERANCE);
        assert!(gradient_error < TOLERANCE);
        masked
    };

    let masked = check_and_count_masked(PACKED);
    assert_eq!(check_and_count_masked(ALONE), masked);
    masked
}

#[test]
fn the_entropy_bonus_equals_trls_whether_tokens_or_episodes_weigh_alike() {
    for (name, loss, clip_high) in
        [("cispo_entropy", Loss::Cispo, Some(0.5)), ("gspo_entropy", Loss::Gspo, None)]
    {
        let mut config = LossConfig { loss, entropy_coef: 0.3, ..LossConfig::default() };
        config.clipping.high = clip_high;
        let masked = assert_passes_match_variant(name, config, &QWEN3.samples(name));
        assert_eq!(masked, 0);
    }
}

#[test]
fn the_token_mask_equals_dppo_in_autograd() {
    let config = LossConfig { token_mask: Some(1e-3), ..LossConfig::default() };
    let mut samples = QWEN3.samples("dppo");
    for sample in &mut samples {
        sample.reinforcement.as_mut().unwrap().old_logprobs = None;
    }

    let expected_masked = VARIANTS["dppo_masked"].as_u64().unwrap() as usize;
    assert_eq!(assert_passes_match_variant("dppo", config, &samples), expected_masked);

    // The mask leaves out some of the targets, but not most of them.
    let targets = QWEN3.concatenated("logprobs").len();
    assert!((10..targets / 2).contains(&expected_masked), "{expected_masked}");
}
