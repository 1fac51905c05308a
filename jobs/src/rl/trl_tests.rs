//! Checks the sequence mask and the entropy floor against the values that TRL computes.

use std::sync::LazyLock;

use arc_settings::EntropySettings;
use arc_trainer::{Reinforcement, Sample};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::entropy_floor::EntropyFloor;
use super::groups::{Batch, EpisodeIndex};
use super::learner::mask_episodes;

static TRL: LazyLock<Value> =
    LazyLock::new(|| arc_testkit::python(&["tests/reference/trl_controls.py"]));

fn trl_list<T: DeserializeOwned>(key: &str) -> Vec<T> {
    serde_json::from_value(TRL[key].clone()).unwrap()
}

/// TRL's episodes as one group, each cut into segments of `segment_tokens`.
fn trl_batch(segment_tokens: usize) -> Batch {
    let trainer_logprobs = trl_list::<Vec<f32>>("trainer");
    let sampler_logprobs = trl_list::<Vec<f32>>("sampler");

    let mut batch = Batch::default();
    for (position, (trainer, sampler)) in trainer_logprobs.iter().zip(&sampler_logprobs).enumerate()
    {
        let segments = trainer.chunks(segment_tokens).zip(sampler.chunks(segment_tokens));
        for (trainer, sampler) in segments {
            let reinforcement = Some(Reinforcement {
                advantages: vec![1.0; sampler.len()],
                sampler_logprobs: sampler.to_vec(),
                old_logprobs: Some(trainer.to_vec()),
                reference_logprobs: None,
            });
            batch.samples.push(Sample { ids: Vec::new(), weights: Vec::new(), reinforcement });
            batch.episodes.push(EpisodeIndex { group: 0, position });
        }
    }
    batch
}

#[test]
fn the_sequence_mask_takes_trls_episodes_however_they_are_cut_into_segments() {
    let masked_by_trl = trl_list::<bool>("masked");
    for segment_tokens in [12, 5] {
        let mut batch = trl_batch(segment_tokens);

        let count = mask_episodes(&mut batch, 3.0);

        assert!(count > 3);
        assert_eq!(count, masked_by_trl.iter().filter(|is_masked| **is_masked).count());
        for (sample, episode) in batch.samples.iter().zip(batch.episodes) {
            let is_masked =
                sample.reinforcement.as_ref().unwrap().advantages.iter().all(|value| *value == 0.0);
            assert_eq!(is_masked, masked_by_trl[episode.position]);
        }
    }
}

#[test]
fn the_entropy_floor_has_trls_coefficient_in_every_update() {
    let settings = EntropySettings { target: Some(0.5), coef_max: 0.012, ..Default::default() };
    let trl_coefs = trl_list::<f64>("coefs");

    let mut floor = EntropyFloor::default();
    for (entropy, expected) in trl_list("entropies").into_iter().zip(&trl_coefs) {
        assert!((floor.coef() - expected).abs() < 1e-8);
        floor.observe(entropy, &settings);
    }
    assert!(trl_coefs.iter().any(|coef| *coef > 0.011));
}

#[test]
fn the_target_share_is_relative_to_the_entropy_of_the_first_five_updates() {
    let settings = EntropySettings { target_share: Some(0.5), ..Default::default() };

    let mut floor = EntropyFloor::default();
    let mut coefs = Vec::new();
    for entropy in [1.0, 3.0, 2.0, 2.0, 2.0, 1.1, 0.9, 0.9, 1.1] {
        floor.observe(entropy, &settings);
        coefs.push(floor.coef());
    }
    assert_eq!(coefs[5..], [0.0, 0.005, 0.01, 0.0]);
}
