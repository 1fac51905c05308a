//! Tests the SFT loop on its own, without a config or a run folder.
#![allow(clippy::unwrap_used)]

use arc_jobs::fine_tune;
use arc_model::{Adapter, Decoder, LoraSettings, Precision, Runtime};
use arc_trainer::ranks::{Followers, WorkerGroup};
use arc_trainer::{Decay, OptimizerSettings, Passes, Sample, Schedule, Trainer, TrainerSettings};

#[test]
fn a_sample_is_learnt_with_nothing_but_a_model() {
    let decoder =
        Decoder::load(arc_testkit::smollm2(), Runtime::new(Precision::Fp32, None)).unwrap();
    let settings = TrainerSettings::default();
    let followers = Followers::default();
    let adapter = Adapter::new(&decoder, LoraSettings { rank: 4, alpha: 4 }, 0);
    let mut trainer = Trainer::new(&decoder, adapter, settings, OptimizerSettings::default());
    let workers =
        WorkerGroup { passes: Passes { decoder: &decoder, settings }, followers: &followers };

    // Four tokens of prompt, and four that are trained on.
    let weights = [[0.0; 4], [1.0; 4]].concat();
    let sample = Sample { ids: (1000..1008).collect(), weights, reinforcement: None };
    let schedule = Schedule { learning_rate: 1e-3, warmup: 0.0, decay: Decay::None, steps: 6 };

    let batches = (1..=6).map(|step| (step, vec![sample.clone()]));
    let mut losses = Vec::new();
    fine_tune(workers, &mut trainer, schedule, batches, |trainer, done| {
        assert_eq!(trainer.updates(), done.step);
        assert_eq!(done.update.trained_tokens, 4);
        losses.push(done.update.loss);
        Ok(())
    })
    .unwrap();

    assert_eq!(losses.len(), 6);
    assert!(losses[5] < losses[0] - 1.0, "{losses:?}");
}
