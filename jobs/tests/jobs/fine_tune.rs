//! The update loop, without a config or a run folder.
#![allow(clippy::unwrap_used)]

use arc_jobs::fine_tune;
use arc_model::{Adapter, Decoder, LoraSettings, Precision, Runtime};
use arc_trainer::ranks::{Followers, WorkerGroup};
use arc_trainer::{Decay, OptimizerSettings, Passes, Sample, Schedule, Trainer, TrainerSettings};

#[test]
fn a_sample_is_learnt_with_nothing_but_a_model() {
    let decoder =
        Decoder::load(arc_testkit::smollm2(), Runtime::new(Precision::Fp32, None)).unwrap();
    let (settings, followers) = (TrainerSettings::default(), Followers::default());
    let adapter = Adapter::new(&decoder, LoraSettings { rank: 4, alpha: 4 }, 0);
    let mut trainer = Trainer::new(&decoder, adapter, settings, OptimizerSettings::default());
    let workers =
        WorkerGroup { passes: Passes { decoder: &decoder, settings }, followers: &followers };
    let weights = [[0.0; 4], [1.0; 4]].concat();
    let sample = Sample { ids: (1000..1008).collect(), weights, reinforcement: None };
    let schedule = Schedule { learning_rate: 1e-3, warmup: 0.0, decay: Decay::None, steps: 6 };

    let (batches, mut steps) = ((1..=6).map(|step| (step, vec![sample.clone()])), Vec::new());
    fine_tune(workers, &mut trainer, schedule, batches, |trainer, done| {
        assert_eq!((trainer.updates(), done.update.trained_tokens), (done.step, 4));
        steps.push(done.update.loss);
        Ok(())
    })
    .unwrap();
    assert!(steps.len() == 6 && steps[5] < steps[0] - 1.0, "{steps:?}");
}
