//! The cached sampler against the training pass, which the trainer's tests hold to transformers.
#![allow(clippy::unwrap_used)]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::mpsc::channel;
use std::time::Duration;

use arc_model::{
    Adapter, Completion, Decoder, LoraSettings, Precision, Request, Row, Runtime, Sampler, Sampling,
};
use arc_testkit::{max_difference, smollm2, training_reference};

static QWEN3: LazyLock<PathBuf> =
    LazyLock::new(|| training_reference(None, env!("CARGO_TARGET_TMPDIR"), "sampler").0);

const SAMPLING: Sampling = Sampling {
    slots: 5,
    max_tokens: 1400,
    temperature: 1.0,
    stop_id: u32::MAX,
    spare_bytes: 0,
    lockstep: false,
};

fn load(folder: &Path) -> Decoder {
    Decoder::load(folder, Runtime::detect(Precision::Fp32)).unwrap()
}

fn complete(sampler: &Sampler, seed: usize, ids: &[u32], max_tokens: usize) -> Completion {
    let (reply, replied) = channel();
    let request = Request { slot: seed % 5, seed: seed as u64, ids: ids.into(), max_tokens };
    sampler.submit(request, reply).unwrap();
    replied.recv().unwrap()
}

fn filler(length: usize, salt: usize) -> Vec<u32> {
    (0..length).map(|i| ((i * i * 7 + i * salt + salt) % 300) as u32).collect()
}

#[derive(Default, PartialEq, Debug)]
struct Played {
    ids: Vec<u32>,
    sampled_at: Vec<usize>,
    logprobs: Vec<f32>,
}

/// Three turns, with context of uneven length between them.
fn play(sampler: &Sampler, prompt: Vec<u32>, seed: usize) -> Played {
    let mut played = Played { ids: prompt, ..Played::default() };
    for turn in 0..3 {
        let completion = complete(sampler, seed, &played.ids, 2 + (seed + 3 * turn) % 7);
        played.sampled_at.extend(played.ids.len()..played.ids.len() + completion.ids.len());
        played.ids.extend(completion.ids);
        played.logprobs.extend(completion.logprobs);
        played.ids.extend(filler(seed * turn * 5 % 23, seed));
    }
    played
}

/// Each thread plays twice, so slots are reused. Prompts are equal, overlap, or differ.
fn play_together(sampler: &Sampler, longest: usize) -> anyhow::Result<Vec<Played>> {
    let prompts = [(longest, 1), (longest, 1), (longest / 2, 1), (1, 2), (40, 3)];
    std::thread::scope(|scope| {
        let twice = |seed: usize| {
            let turns = [seed, (seed + 2) % 5].map(|i| prompts[i]);
            scope.spawn(move || {
                turns.map(|(length, salt)| play(sampler, filler(length, salt), seed))
            })
        };
        let threads: Vec<_> = (0..5).map(twice).collect();
        Ok(threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect())
    })
}

#[test]
fn batched_cached_turns_have_the_logprobs_of_the_training_pass() {
    let (qwen3, smol) = (load(&QWEN3.join("model")), load(smollm2()));
    let adapter = Adapter::load(&QWEN3.join("adapter"), &qwen3).unwrap();
    let as_on_a_gpu = Runtime::detect(Precision::Fp32).without_kernels();
    let plain = Decoder::load(&QWEN3.join("model"), as_on_a_gpu).unwrap();
    let cases = [(&qwen3, Some(&adapter), 1200), (&plain, Some(&adapter), 1200), (&smol, None, 80)];
    for (decoder, adapter, longest) in cases {
        for played in decoder.serve(adapter, SAMPLING, |s| play_together(s, longest)).unwrap() {
            let row = Row { ids: &played.ids, targets: played.sampled_at };
            let trained: Vec<f32> = decoder.logprobs(adapter, &[row]).try_into().unwrap();
            let difference = max_difference(&played.logprobs, &trained);
            eprintln!("the sampler differs by {difference:.1e}");
            assert!(difference < 1e-3);
        }
    }
}

#[test]
fn a_sequence_depends_on_its_seed_and_not_on_its_neighbours() {
    let decoder = load(&QWEN3.join("model"));
    let together = decoder.serve(None, SAMPLING, |sampler| play_together(sampler, 100)).unwrap();
    let alone =
        decoder.serve(None, SAMPLING, |sampler| Ok(play(sampler, filler(100, 1), 0))).unwrap();
    assert_eq!(alone.ids, together[0].ids);
    assert_ne!(alone.ids[100..102], together[2].ids[100..102]);
}

#[test]
fn tokens_are_drawn_with_their_probabilities_at_the_temperature() {
    const DRAWS: usize = 3000;
    let decoder = load(&QWEN3.join("model"));
    let continued: Vec<[u32; 2]> = (0..311).map(|id| [7, id]).collect();
    let rows: Vec<Row> = continued.iter().map(|ids| Row { ids, targets: vec![1] }).collect();
    let logprobs: Vec<f32> = decoder.logprobs(None, &rows).try_into().unwrap();
    let weights: Vec<f32> = logprobs.iter().map(|logprob| (logprob / 0.4).exp()).collect();
    let expected: Vec<f32> = weights.iter().map(|w| w / weights.iter().sum::<f32>()).collect();

    let draw = |temperature, count: usize| {
        let draws = |sampler: &Sampler| {
            Ok((0..count).map(|seed| complete(sampler, seed, &[7], 1)).collect())
        };
        decoder.serve::<Vec<_>>(None, Sampling { temperature, ..SAMPLING }, draws).unwrap()
    };
    let draws = draw(0.4, DRAWS);
    for (id, &p) in expected.iter().enumerate() {
        let count = draws.iter().filter(|draw| draw.ids == [id as u32]).count() as f32;
        let deviation = (DRAWS as f32 * p * (1.0 - p)).sqrt();
        assert!((count - DRAWS as f32 * p).abs() < 4.0 * deviation + 2.0, "token {id}");
    }
    assert!((draws[0].logprobs[0] - expected[draws[0].ids[0] as usize].ln()).abs() < 1e-3);
    let likeliest = (0..311).max_by(|&a, &b| logprobs[a].total_cmp(&logprobs[b])).unwrap();
    assert_eq!(draw(0.0, 1)[0].ids, [likeliest as u32]);
}

#[test]
fn the_stop_token_ends_a_completion_and_is_its_last() {
    let decoder = load(&QWEN3.join("model"));
    let until = |stop_id| {
        let work = |sampler: &Sampler| Ok(complete(sampler, 1, &[1, 2, 3], 10));
        decoder.serve(None, Sampling { stop_id, ..SAMPLING }, work).unwrap().ids
    };
    let unstopped = until(u32::MAX);
    assert_eq!(unstopped.len(), 10);
    assert_eq!(until(unstopped[3]), unstopped[..4]);
}

#[test]
fn in_lockstep_the_bits_do_not_depend_on_when_requests_come() {
    let decoder = Decoder::load(smollm2(), Runtime::detect(Precision::Auto)).unwrap();
    let run = |delays: [u64; 3]| {
        let work = |sampler: &Sampler| {
            let one = |seed: usize| {
                std::thread::sleep(Duration::from_millis(delays[seed]));
                let played = play(sampler, filler(40 + seed, 1), seed);
                sampler.close(seed);
                played
            };
            std::thread::scope(|scope| {
                let threads = [0, 1, 2].map(|seed| scope.spawn(move || one(seed)));
                Ok(threads.map(|thread| thread.join().unwrap()))
            })
        };
        decoder.serve(None, Sampling { slots: 3, lockstep: true, ..SAMPLING }, work).unwrap()
    };
    assert_eq!(run([0, 300, 600]), run([600, 0, 0]));
}

#[test]
fn a_copy_with_the_adapter_in_it_samples_as_the_training_pass_does() {
    let qwen3 = load(&QWEN3.join("model"));
    let adapter = Adapter::load(&QWEN3.join("adapter"), &qwen3).unwrap();
    assert_copy_agrees(&qwen3, &adapter, 600, 1e-4);
}

#[test]
#[ignore = "takes many minutes without AVX-512 with bf16"]
fn so_does_a_copy_of_a_real_model_in_bf16() {
    let smol = Decoder::load(smollm2(), Runtime::detect(Precision::Bf16)).unwrap();
    let adapter = Adapter::new(&smol, LoraSettings::default(), 0);
    let places = adapter.values().ones_like().cumsum(0, tch::Kind::Double);
    let _ = adapter.values().shallow_clone().g_add_(&(places.square().sin() * 0.1));
    assert_copy_agrees(&smol, &adapter, 150, 0.08);
}

fn assert_copy_agrees(decoder: &Decoder, adapter: &Adapter, longest: usize, tolerance: f32) {
    let sampling = Sampling { spare_bytes: u64::MAX, ..SAMPLING };
    let all = decoder.serve(Some(adapter), sampling, |s| play_together(s, longest)).unwrap();
    let gap = |adapter| {
        let rows =
            all.iter().map(|played| Row { ids: &played.ids, targets: played.sampled_at.clone() });
        let trained: Vec<f32> =
            decoder.logprobs(adapter, &rows.collect::<Vec<_>>()).try_into().unwrap();
        let sampled = all.iter().flat_map(|played| &played.logprobs);
        sampled.zip(&trained).map(|(a, b)| (a - b).abs()).sum::<f32>() / trained.len() as f32
    };
    let (own, from_base) = (gap(Some(adapter)), gap(None));
    eprintln!("the copy differs by {own:.1e}, and from the base by {from_base:.1e}");
    assert!(own < tolerance && from_base > 2.0 * tolerance);
}

#[test]
fn an_adapter_that_merging_would_round_away_still_reaches_the_samples() {
    // Every weight becomes ±3/32, whose last bit in bf16 is 4.9e-4.
    let (model, folder) = (QWEN3.join("model"), tempfile::tempdir().unwrap());
    for entry in std::fs::read_dir(model).unwrap() {
        let from = entry.unwrap().path();
        let to = folder.path().join(from.file_name().unwrap());
        std::fs::copy(&from, &to).unwrap();
        if from.extension().is_some_and(|extension| extension == "safetensors") {
            let mut tensors = tch::Tensor::read_safetensors(from).unwrap();
            for (_, weight) in tensors.iter_mut().filter(|(name, _)| name.contains("_proj")) {
                *weight = weight.ge(0).to_kind(weight.kind()) * (6.0 / 32.0) - 3.0 / 32.0;
            }
            tch::Tensor::write_safetensors(&tensors, to).unwrap();
        }
    }
    let decoder = Decoder::load(folder.path(), Runtime::detect(Precision::Bf16)).unwrap();
    let sampled = |value: f64| {
        let adapter = Adapter::new(&decoder, LoraSettings { rank: 8, alpha: 8 }, 0);
        let _ = adapter.values().shallow_clone().fill_(value);
        let sampling = Sampling { spare_bytes: u64::MAX, ..SAMPLING };
        let work = |sampler: &Sampler| Ok(complete(sampler, 0, &filler(40, 1), 20).logprobs);
        decoder.serve(Some(&adapter), sampling, work).unwrap()
    };
    // The update is 8 x 0.004 x 0.004 = 1.3e-4 everywhere, which is less than half of that bit.
    let (small, none) = (sampled(0.004), sampled(0.0));
    assert!(max_difference(&small, &none) > 1e-3);
}
