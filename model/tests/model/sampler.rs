//! Compares `Decoder::serve` with the training pass, which the trainer's tests compare with
//! transformers.
#![allow(clippy::unwrap_used)]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::mpsc::channel;
use std::time::Duration;

use arc_model::{
    Adapter, Completion, Decoder, LoraSettings, Precision, Request, Row, Runtime, Sampler, Sampling,
};
use arc_testkit::{max_difference, smollm2, training_reference};
use tch::{Kind, Tensor};

use crate::rollout::{Rollout, filler};

/// A folder with a tiny Qwen3 in `model`, and an adapter for it in `adapter`.
static QWEN3: LazyLock<PathBuf> =
    LazyLock::new(|| training_reference(None, env!("CARGO_TARGET_TMPDIR"), "sampler").0);
const QWEN3_VOCABULARY: usize = 311;

const SLOTS: usize = 5;
const SAMPLING: Sampling = Sampling {
    slots: SLOTS,
    max_tokens: 1400,
    temperature: 1.0,
    stop_id: u32::MAX,
    spare_bytes: 0,
    lockstep: false,
};
/// With memory to spare, a CPU samples from a copy of the weights with the adapter merged in.
const FROM_A_COPY: Sampling = Sampling { spare_bytes: u64::MAX, ..SAMPLING };

fn load_fp32(folder: &Path) -> Decoder {
    Decoder::load(folder, Runtime::detect(Precision::Fp32)).unwrap()
}

fn complete(sampler: &Sampler, seed: usize, ids: &[u32], max_tokens: usize) -> Completion {
    let (reply, replied) = channel();
    let request =
        Request { slot: seed % SLOTS, seed: seed as u64, ids: ids.into(), max_tokens, priority: 0 };
    sampler.submit(request, reply).unwrap();
    replied.recv().unwrap()
}

/// Samples three turns, with context of uneven length between them.
fn roll_out(sampler: &Sampler, prompt: Vec<u32>, seed: usize) -> Rollout {
    let mut rollout = Rollout::new(prompt);
    for turn in 0..3 {
        let max_tokens = 2 + (seed + 3 * turn) % 7;
        rollout.add_turn(complete(sampler, seed, &rollout.ids, max_tokens));
        rollout.ids.extend(filler(seed * turn * 5 % 23, seed));
    }
    rollout
}

/// Samples two rollouts in each slot, so that slots are reused. The prompts are equal, overlap or
/// differ, and have up to `longest` tokens.
fn roll_out_together(sampler: &Sampler, longest: usize) -> anyhow::Result<Vec<Rollout>> {
    let prompts = [
        filler(longest, 1),
        filler(longest, 1),
        filler(longest / 2, 1),
        filler(1, 2),
        filler(40, 3),
    ];
    let two_rollouts = |seed: usize| {
        [seed, (seed + 2) % SLOTS].map(|index| roll_out(sampler, prompts[index].clone(), seed))
    };

    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..SLOTS).map(|seed| scope.spawn(move || two_rollouts(seed))).collect();
        Ok(threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect())
    })
}

#[test]
fn batched_cached_turns_have_the_logprobs_of_the_training_pass() {
    let qwen3 = load_fp32(&QWEN3.join("model"));
    let adapter = Adapter::load(&QWEN3.join("adapter"), &qwen3).unwrap();
    let as_on_a_gpu = Runtime::detect(Precision::Fp32).without_kernels();
    let plain = Decoder::load(&QWEN3.join("model"), as_on_a_gpu).unwrap();
    let smol = load_fp32(smollm2());

    let cases = [(&qwen3, Some(&adapter), 1200), (&plain, Some(&adapter), 1200), (&smol, None, 80)];
    for (decoder, adapter, longest) in cases {
        let work = |sampler: &Sampler| roll_out_together(sampler, longest);
        for rollout in decoder.serve(adapter, SAMPLING, work).unwrap() {
            let trained: Vec<f32> = decoder.logprobs(adapter, &[rollout.row()]).try_into().unwrap();
            let difference = max_difference(&rollout.logprobs, &trained);
            eprintln!("the sampler differs by {difference:.1e}");
            assert!(difference < 1e-3);
        }
    }
}

#[test]
fn a_sequence_depends_on_its_seed_and_not_on_its_neighbours() {
    let decoder = load_fp32(&QWEN3.join("model"));

    let together =
        decoder.serve(None, SAMPLING, |sampler| roll_out_together(sampler, 100)).unwrap();
    let alone =
        decoder.serve(None, SAMPLING, |sampler| Ok(roll_out(sampler, filler(100, 1), 0))).unwrap();

    assert_eq!(alone.ids, together[0].ids);
    // The third rollout has the same prompt, and another seed.
    assert_ne!(alone.ids[100..102], together[2].ids[100..102]);
}

#[test]
fn tokens_are_drawn_with_their_probabilities_at_the_temperature() {
    const DRAWS: usize = 3000;
    const PROMPT: u32 = 7;
    let decoder = load_fp32(&QWEN3.join("model"));

    // The training pass gives the distribution after the prompt, with one row for each token.
    let continued: Vec<[u32; 2]> = (0..QWEN3_VOCABULARY).map(|id| [PROMPT, id as u32]).collect();
    let rows: Vec<Row> = continued.iter().map(|ids| Row { ids, targets: vec![1] }).collect();
    let logprobs: Vec<f32> = decoder.logprobs(None, &rows).try_into().unwrap();
    let weights: Vec<f32> = logprobs.iter().map(|logprob| (logprob / 0.4).exp()).collect();
    let total_weight: f32 = weights.iter().sum();
    let probabilities: Vec<f32> = weights.iter().map(|weight| weight / total_weight).collect();

    let sample = |temperature: f64, count: usize| -> Vec<Completion> {
        let work = |sampler: &Sampler| {
            Ok((0..count).map(|seed| complete(sampler, seed, &[PROMPT], 1)).collect())
        };
        decoder.serve(None, Sampling { temperature, ..SAMPLING }, work).unwrap()
    };

    let draws = sample(0.4, DRAWS);
    for (id, &probability) in probabilities.iter().enumerate() {
        let count = draws.iter().filter(|draw| draw.ids == [id as u32]).count() as f32;
        let expected_count = DRAWS as f32 * probability;
        let deviation = (expected_count * (1.0 - probability)).sqrt();
        assert!((count - expected_count).abs() < 4.0 * deviation + 2.0, "token {id}");
    }
    let first = &draws[0];
    assert!((first.logprobs[0] - probabilities[first.ids[0] as usize].ln()).abs() < 1e-3);

    let likeliest =
        (0..QWEN3_VOCABULARY).max_by(|&a, &b| logprobs[a].total_cmp(&logprobs[b])).unwrap();
    assert_eq!(sample(0.0, 1)[0].ids, [likeliest as u32]);
}

#[test]
fn the_stop_token_ends_a_completion_and_is_its_last() {
    let decoder = load_fp32(&QWEN3.join("model"));
    let sample_until = |stop_id| {
        let work = |sampler: &Sampler| Ok(complete(sampler, 1, &[1, 2, 3], 10));
        decoder.serve(None, Sampling { stop_id, ..SAMPLING }, work).unwrap().ids
    };

    let unstopped = sample_until(u32::MAX);

    assert_eq!(unstopped.len(), 10);
    assert_eq!(sample_until(unstopped[3]), unstopped[..4]);
}

#[test]
fn in_lockstep_the_bits_do_not_depend_on_when_requests_come() {
    let decoder = Decoder::load(smollm2(), Runtime::detect(Precision::Auto)).unwrap();
    let sample_with_delays = |milliseconds: [u64; 3]| {
        let work = |sampler: &Sampler| {
            let delayed_rollout = |slot: usize| {
                std::thread::sleep(Duration::from_millis(milliseconds[slot]));
                let rollout = roll_out(sampler, filler(40 + slot, 1), slot);
                sampler.close(slot);
                rollout
            };
            std::thread::scope(|scope| {
                let threads = [0, 1, 2].map(|slot| scope.spawn(move || delayed_rollout(slot)));
                Ok(threads.map(|thread| thread.join().unwrap()))
            })
        };
        decoder.serve(None, Sampling { slots: 3, lockstep: true, ..SAMPLING }, work).unwrap()
    };

    assert_eq!(sample_with_delays([0, 300, 600]), sample_with_delays([600, 0, 0]));
}

#[test]
fn a_copy_with_the_adapter_in_it_samples_as_the_training_pass_does() {
    let qwen3 = load_fp32(&QWEN3.join("model"));
    let adapter = Adapter::load(&QWEN3.join("adapter"), &qwen3).unwrap();

    assert_copy_agrees(&qwen3, &adapter, 600, 1e-4);
}

#[test]
#[ignore = "takes many minutes without AVX-512 with bf16"]
fn a_bf16_copy_of_a_real_model_with_the_adapter_in_it_samples_as_the_training_pass_does() {
    let smol = Decoder::load(smollm2(), Runtime::detect(Precision::Bf16)).unwrap();
    let adapter = Adapter::new(&smol, LoraSettings::default(), 0);
    // Adds pseudo-random numbers of up to 0.1 to the adapter's values.
    let counting = adapter.values().ones_like().cumsum(0, Kind::Double);
    let _ = adapter.values().shallow_clone().g_add_(&(counting.square().sin() * 0.1));

    assert_copy_agrees(&smol, &adapter, 150, 0.08);
}

/// The mean error of the sampled log-probabilities must be within `tolerance` of the training pass
/// with the adapter, and clearly beyond it for the base model.
fn assert_copy_agrees(decoder: &Decoder, adapter: &Adapter, longest: usize, tolerance: f32) {
    let work = |sampler: &Sampler| roll_out_together(sampler, longest);
    let rollouts = decoder.serve(Some(adapter), FROM_A_COPY, work).unwrap();
    let rows: Vec<Row> = rollouts.iter().map(Rollout::row).collect();

    let mean_error = |adapter| {
        let trained: Vec<f32> = decoder.logprobs(adapter, &rows).try_into().unwrap();
        let sampled = rollouts.iter().flat_map(|rollout| &rollout.logprobs);
        sampled.zip(&trained).map(|(a, b)| (a - b).abs()).sum::<f32>() / trained.len() as f32
    };
    let from_adapted = mean_error(Some(adapter));
    let from_base = mean_error(None);

    eprintln!("the copy differs by {from_adapted:.1e}, and from the base by {from_base:.1e}");
    assert!(from_adapted < tolerance);
    assert!(from_base > 2.0 * tolerance);
}

/// Copies the tiny Qwen3 into `folder`, with every weight of its projections set to ±3/32.
fn write_model_with_coarse_weights(folder: &Path) {
    for entry in std::fs::read_dir(QWEN3.join("model")).unwrap() {
        let source = entry.unwrap().path();
        let copy = folder.join(source.file_name().unwrap());
        std::fs::copy(&source, &copy).unwrap();

        if source.extension().is_some_and(|extension| extension == "safetensors") {
            let mut tensors = Tensor::read_safetensors(source).unwrap();
            for (name, weight) in &mut tensors {
                if name.contains("_proj") {
                    *weight = weight.ge(0).to_kind(weight.kind()) * (6.0 / 32.0) - 3.0 / 32.0;
                }
            }
            Tensor::write_safetensors(&tensors, copy).unwrap();
        }
    }
}

#[test]
fn an_adapter_that_merging_would_round_away_still_reaches_the_samples() {
    let folder = tempfile::tempdir().unwrap();
    write_model_with_coarse_weights(folder.path());
    let decoder = Decoder::load(folder.path(), Runtime::detect(Precision::Bf16)).unwrap();
    let logprobs_with_adapter_of = |value: f64| {
        let adapter = Adapter::new(&decoder, LoraSettings { rank: 8, alpha: 8 }, 0);
        let _ = adapter.values().shallow_clone().fill_(value);
        let work = |sampler: &Sampler| Ok(complete(sampler, 0, &filler(40, 1), 20).logprobs);
        decoder.serve(Some(&adapter), FROM_A_COPY, work).unwrap()
    };

    // The update is 8 x 0.004 x 0.004 = 1.3e-4 everywhere. That is less than half of the last bit
    // of 3/32 in bf16, which is 4.9e-4.
    let with_small_update = logprobs_with_adapter_of(0.004);
    let without_update = logprobs_with_adapter_of(0.0);

    assert!(max_difference(&with_small_update, &without_update) > 1e-3);
}
