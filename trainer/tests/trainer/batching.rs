//! How the samples of a batch combine into one update, and which batches must change nothing.
#![allow(clippy::unwrap_used)]

use arc_model::Precision;
use arc_testkit::max_difference;
use arc_trainer::{Loss, LossConfig, NotFinite, Sample, TrainerSettings, Update};

use crate::reference::{QWEN3, micro_batches_of, packed_logprobs, relative_error, step};

#[test]
fn a_step_without_targets_or_with_a_nan_loss_changes_nothing() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    let before = trainer.adapter().values().copy();
    let mut sample = QWEN3.samples("sft").swap_remove(0);

    sample.weights.fill(0.0);
    assert_eq!(step(&mut trainer, &[sample.clone()], 1.0), Update::default());

    sample.weights[3] = f32::NAN;
    let error = trainer.update(&[sample], LossConfig::default(), 1.0).unwrap_err();
    assert!(error.is::<NotFinite>());
    assert!(format!("{error:#}").contains("not finite"));
    assert!(trainer.adapter().values().equal(&before));
}

#[test]
fn changing_one_sample_of_a_pack_leaves_the_others_logprobs_as_they_are_alone() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let samples = QWEN3.samples("sft");
    let mut first = samples[0].clone();
    let second = samples[2].clone();
    let alone = packed_logprobs(&decoder, None, std::slice::from_ref(&second));

    for _ in 0..2 {
        let packed = packed_logprobs(&decoder, None, &[first.clone(), second.clone()]);
        assert!(max_difference(&packed[packed.len() - alone.len()..], &alone) < 1e-5);
        first.ids.reverse();
    }
}

#[test]
fn fully_masked_samples_do_not_dilute_any_loss() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let kept = &QWEN3.samples("grpo")[..2];
    let mut masked = kept.to_vec();
    for sample in &mut masked {
        sample.weights.fill(0.0);
        let reinforcement = sample.reinforcement.as_mut().unwrap();
        reinforcement.advantages = Vec::new();
        reinforcement.sampler_logprobs = Vec::new();
        reinforcement.old_logprobs = None;
    }

    for loss in [Loss::Grpo, Loss::Cispo, Loss::Gspo] {
        let config = LossConfig { loss, ..LossConfig::default() };
        let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
        let mut update = |samples: &[Sample]| trainer.update(samples, config, 0.0).unwrap();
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
        let mut trainer = QWEN3.trainer(&decoder, micro_batches_of(micro_batch_tokens));
        step(&mut trainer, samples, 0.0);
        trainer.gradient().copy()
    };

    let expected = gradient(&[sample(1)], 1) * 0.01 + gradient(&[sample(99)], 1) * 0.99;
    for micro_batch_tokens in [1, 999] {
        let actual = gradient(&[sample(1), sample(99)], micro_batch_tokens);
        assert!(relative_error(&actual, &expected) < 1e-5);
    }
}
