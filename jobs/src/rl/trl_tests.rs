//! Holds the sequence mask and the entropy floor to TRL's.

use std::sync::LazyLock;

use arc_settings::EntropySettings;
use arc_trainer::{Reinforcement, Sample};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::entropy_floor::EntropyFloor;
use super::groups::Batch;
use super::learner::mask_episodes;

static TRL: LazyLock<Value> =
    LazyLock::new(|| arc_testkit::python(&["tests/reference/trl_controls.py"]));

fn list<T: DeserializeOwned>(key: &str) -> Vec<T> {
    serde_json::from_value(TRL[key].clone()).unwrap()
}

#[test]
fn the_sequence_mask_takes_trls_episodes_however_they_are_cut_into_segments() {
    let (expected, ours, theirs) =
        (list::<bool>("masked"), list::<Vec<f32>>("trainer"), list::<Vec<f32>>("sampler"));
    for segment_tokens in [12, 5] {
        let mut batch = Batch::default();
        for (episode, (ours, theirs)) in ours.iter().zip(&theirs).enumerate() {
            for (ours, theirs) in ours.chunks(segment_tokens).zip(theirs.chunks(segment_tokens)) {
                let reinforcement = Some(Reinforcement {
                    advantage: 1.0,
                    sampler_logprobs: theirs.to_vec(),
                    old_logprobs: Some(ours.to_vec()),
                    reference_logprobs: None,
                });
                batch.samples.push(Sample { ids: Vec::new(), weights: Vec::new(), reinforcement });
                batch.episodes.push((0, episode));
            }
        }
        let count = mask_episodes(&mut batch, 3.0);
        assert!(count > 3 && count == expected.iter().filter(|masked| **masked).count());
        for (sample, (_, episode)) in batch.samples.iter().zip(batch.episodes) {
            assert_eq!(sample.reinforcement.as_ref().unwrap().advantage == 0.0, expected[episode]);
        }
    }
}

#[test]
fn the_entropy_floor_has_trls_coefficient_in_every_update() {
    let (mut floor, mut settings) = (EntropyFloor::default(), EntropySettings::default());
    (settings.target, settings.coef_max) = (Some(0.5), 0.012);
    let coefs = list::<f64>("coefs");
    for (entropy, expected) in list("entropies").into_iter().zip(&coefs) {
        assert!((floor.coef() - expected).abs() < 1e-8);
        floor.observe(entropy, &settings);
    }
    assert!(coefs.iter().any(|coef| *coef > 0.011));
}

#[test]
fn a_share_is_of_the_first_five_updates() {
    let (mut floor, mut settings) = (EntropyFloor::default(), EntropySettings::default());
    settings.target_share = Some(0.5);
    let coefs = [1.0, 3.0, 2.0, 2.0, 2.0, 1.1, 0.9, 0.9, 1.1].map(|entropy| {
        floor.observe(entropy, &settings);
        floor.coef()
    });
    assert_eq!(coefs[5..], [0.0, 0.005, 0.01, 0.0]);
}
