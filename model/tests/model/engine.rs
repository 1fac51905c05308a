//! The paged engine against the training pass, which the trainer's tests hold to transformers.
//! tests/test_sampler.py does the same for the Triton kernels and the graphs.
#![allow(clippy::unwrap_used)]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::mpsc::channel;

use arc_model::{
    Adapter, Decoder, Engine, EngineSettings, EngineStats, Precision, Request, Row, Runtime,
    Sampler,
};
use arc_testkit::{max_difference, smollm2, training_reference};

static QWEN3: LazyLock<PathBuf> =
    LazyLock::new(|| training_reference(None, env!("CARGO_TARGET_TMPDIR"), "engine").0);

const NO_STOP: u32 = u32::MAX;

#[derive(Clone, Debug, Default, PartialEq)]
struct Played {
    ids: Vec<u32>,
    sampled_at: Vec<usize>,
    logprobs: Vec<f32>,
}

fn filler(length: usize, salt: usize) -> Vec<u32> {
    (0..length).map(|i| ((i * i * 7 + i * salt + salt) % 300) as u32).collect()
}

/// In lockstep, so that what the engine does is the same in every run.
fn settings(slots: usize, max_tokens: usize) -> EngineSettings {
    let mut settings = EngineSettings::new(slots, max_tokens, NO_STOP);
    settings.lockstep = true;
    settings
}

/// An episode for each prompt, with turns of those lengths. Each turn's reply repeats the prompt's start.
fn play(engine: &mut Engine, prompts: &[Vec<u32>], turns: &[usize]) -> Vec<Played> {
    let episode = |sampler: &Sampler, slot: usize| {
        let mut played = Played { ids: prompts[slot].clone(), ..Played::default() };
        for &max_tokens in turns {
            let ((reply, replied), ids) = (channel(), played.ids.clone());
            sampler.submit(Request { slot, seed: slot as u64, ids, max_tokens }, reply).unwrap();
            let completion = replied.recv().unwrap();
            played.sampled_at.extend(played.ids.len()..played.ids.len() + completion.ids.len());
            played.ids.extend(completion.ids.iter().chain(prompts[slot].iter().take(5 + 3 * slot)));
            played.logprobs.extend(completion.logprobs);
        }
        sampler.close(slot);
        played
    };
    let all = |sampler: &Sampler| {
        std::thread::scope(|scope| {
            let threads =
                (0..prompts.len()).map(|slot| scope.spawn(move || episode(sampler, slot)));
            Ok(threads
                .collect::<Vec<_>>()
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .collect())
        })
    };
    engine.serve(prompts.len(), all).unwrap()
}

fn worst_error(decoder: &Decoder, adapter: Option<&Adapter>, all: &[Played]) -> f32 {
    let error = |played: &Played| {
        let row = Row { ids: &played.ids, targets: played.sampled_at.clone() };
        let trained: Vec<f32> = decoder.logprobs(adapter, &[row]).try_into().unwrap();
        max_difference(&played.logprobs, &trained)
    };
    all.iter().map(error).max_by(f32::total_cmp).unwrap()
}

fn tiny(runtime: Runtime) -> Decoder {
    Decoder::load(&QWEN3.join("model"), runtime).unwrap()
}

#[test]
fn logprobs_are_the_training_passs_under_sharing_eviction_chunks_drafts_and_a_new_adapter() {
    // Groups of four, two and one, of which the first two begin alike.
    let prompts = [(700, 1), (700, 1), (700, 1), (700, 1), (310, 1), (310, 1), (90, 2)];
    let prompts = prompts.map(|(length, salt)| filler(length, salt));
    let runtime = Runtime::detect(Precision::Fp32);
    for (runtime, temperature) in
        [runtime, runtime.without_kernels()].into_iter().flat_map(|r| [(r, 1.0), (r, 0.0)])
    {
        let decoder = tiny(runtime);
        let adapter = Adapter::load(&QWEN3.join("adapter"), &decoder).unwrap();
        let mut settings = settings(prompts.len(), 900);
        (settings.cache_tokens, settings.draft_tokens, settings.temperature) =
            (1100, 4, temperature);
        let mut engine = Engine::new(&decoder, settings, &|warning| panic!("{warning}"));
        for (adapter, other) in [(None, Some(&adapter)), (Some(&adapter), None)] {
            engine.publish(adapter);
            let all = play(&mut engine, &prompts, &[40, 1, 70]);
            let (error, stats) = (worst_error(&decoder, adapter, &all), engine.stats());
            eprintln!("the engine differs by {error:.1e} after {stats:?}");
            assert!(error < 1e-4 && worst_error(&decoder, other, &all) > 1e-2);
            let EngineStats { evicted_tokens, drafted_tokens, accepted_tokens, .. } = stats;
            assert!(evicted_tokens > 0 && drafted_tokens > accepted_tokens);
            assert!(temperature > 0.0 || accepted_tokens > 0);
            assert!(stats.prefilled_tokens < prompts.concat().len() / 2 + evicted_tokens);
        }
    }
}

#[test]
fn drafts_change_no_seeded_id() {
    let decoder = Decoder::load(smollm2(), Runtime::detect(Precision::Fp32)).unwrap();
    // Any model learns to go on with a cycle.
    let prompts = [7, 11].map(|period| (0..60).map(|at| 1000 + at % period * 37).collect());
    let [(plain, _), (drafted, stats)] = [0, 8].map(|draft_tokens| {
        let mut settings = settings(2, 200);
        settings.draft_tokens = draft_tokens;
        let mut engine = Engine::new(&decoder, settings, &drop);
        engine.publish(None);
        (play(&mut engine, &prompts, &[20, 12]), engine.stats())
    });
    assert!(stats.accepted_tokens > 10, "{stats:?}");
    for (plain, drafted) in plain.iter().zip(&drafted) {
        assert_eq!(plain.ids, drafted.ids);
    }
}

#[test]
fn in_bf16_shared_pages_copied_pages_and_drafts_stay_near_the_training_pass() {
    let decoder = Decoder::load(smollm2(), Runtime::detect(Precision::Bf16)).unwrap();
    // The third leaves the others in the middle of their second page.
    let cycle =
        |turn: u32| (0..140).map(|at| 1000 + at % 7 * if at < turn { 37 } else { 41 }).collect();
    let mut settings = settings(3, 200);
    (settings.draft_tokens, settings.temperature, settings.copy_weights) = (4, 0.0, true);
    let mut engine = Engine::new(&decoder, settings, &drop);
    engine.publish(None);
    let all = play(&mut engine, &[cycle(140), cycle(140), cycle(110)], &[10, 4]);
    let (error, stats) = (worst_error(&decoder, None, &all), engine.stats());
    eprintln!("the engine differs by {error:.1e} after {stats:?}");
    assert!(error < 0.3 && stats.accepted_tokens > 0 && stats.prefilled_tokens < 240);
}

#[test]
fn a_cache_for_four_whole_episodes_runs_thirty_two_short_ones_at_once() {
    let (decoder, mut settings) = (tiny(Runtime::detect(Precision::Fp32)), settings(32, 1024));
    settings.cache_tokens = 4 * 1024;
    let mut engine = Engine::new(&decoder, settings, &drop);
    engine.publish(None);
    let prompts: Vec<_> = (0..32).map(|salt| filler(70, salt)).collect();
    assert!(worst_error(&decoder, None, &play(&mut engine, &prompts, &[50])) < 1e-4);
    assert_eq!((engine.stats().peak_episodes, engine.stats().evicted_tokens), (32, 0));
}

#[test]
fn the_cache_lasts_until_the_next_adapter_and_a_sleep_changes_no_bit() {
    let decoder = tiny(Runtime::detect(Precision::Fp32));
    let (mut engine, prompts) = (Engine::new(&decoder, settings(1, 400), &drop), [filler(300, 1)]);
    engine.publish(None);
    let first = play(&mut engine, &prompts, &[5]);
    assert_eq!(play(&mut engine, &prompts, &[5])[0].ids, first[0].ids);
    assert_eq!(engine.stats().prefilled_tokens, 300);
    engine.sleep();
    engine.publish(None);
    assert_eq!(play(&mut engine, &prompts, &[5]), first);
}

#[test]
fn a_turn_that_outlives_the_serving_comes_back_with_its_ids_so_far() {
    let decoder = tiny(Runtime::detect(Precision::Fp32));
    let mut engine = Engine::new(&decoder, settings(2, 200), &drop);
    engine.publish(None);
    let whole = play(&mut engine, &[filler(20, 0)], &[50]).remove(0);
    // In lockstep, the engine stops when the short turn has ended and its slot is silent.
    let (reply, replied) = channel();
    let work = move |sampler: &Sampler| {
        let request =
            |slot, max_tokens| Request { slot, seed: 0, ids: filler(20, slot), max_tokens };
        let (short, done) = channel();
        sampler.submit(request(0, 50), reply)?;
        sampler.submit(request(1, 7), short)?;
        Ok(done.recv()?)
    };
    engine.serve(2, work).unwrap();
    let part = replied.recv().unwrap();
    assert_eq!(part.ids, whole.ids[20..27]);
    assert!(max_difference(&part.logprobs, &whole.logprobs[..7]) < 1e-4);
}
