//! Compares the paged engine with the training pass, which the trainer's tests compare with
//! transformers. tests/test_sampler.py does the same for the Triton kernels and the CUDA graphs.
#![allow(clippy::unwrap_used)]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::mpsc::channel;

use arc_model::{Adapter, Decoder, Engine, EngineSettings, Precision, Request, Runtime, Sampler};
use arc_testkit::{max_difference, smollm2, training_reference};

use crate::rollout::{Rollout, filler};

/// A folder with a tiny Qwen3 in `model`, and an adapter for it in `adapter`.
static QWEN3: LazyLock<PathBuf> =
    LazyLock::new(|| training_reference(None, env!("CARGO_TARGET_TMPDIR"), "engine").0);

const NO_STOP: u32 = u32::MAX;

fn tiny_qwen3(runtime: Runtime) -> Decoder {
    Decoder::load(&QWEN3.join("model"), runtime).unwrap()
}

/// With lockstep, the engine does the same in every run.
fn lockstep_settings(slots: usize, max_tokens: usize) -> EngineSettings {
    let mut settings = EngineSettings::new(slots, max_tokens, NO_STOP);
    settings.lockstep = true;
    settings
}

/// Samples turns of `turn_lengths`. After each turn, the prompt's start stands in for a tool
/// result.
fn roll_out(sampler: &Sampler, slot: usize, prompt: &[u32], turn_lengths: &[usize]) -> Rollout {
    let mut rollout = Rollout::new(prompt.to_vec());
    for &max_tokens in turn_lengths {
        let (reply, replied) = channel();
        let request =
            Request { slot, seed: slot as u64, ids: rollout.ids.clone(), max_tokens, priority: 0 };
        sampler.submit(request, reply).unwrap();

        rollout.add_turn(replied.recv().unwrap());
        rollout.ids.extend(prompt.iter().take(5 + 3 * slot));
    }
    sampler.close(slot);
    rollout
}

/// Samples one rollout for each prompt, all at once.
fn roll_out_all(engine: &mut Engine, prompts: &[Vec<u32>], turn_lengths: &[usize]) -> Vec<Rollout> {
    let work = |sampler: &Sampler| {
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (slot, prompt) in prompts.iter().enumerate() {
                threads.push(scope.spawn(move || roll_out(sampler, slot, prompt, turn_lengths)));
            }
            Ok(threads.into_iter().map(|thread| thread.join().unwrap()).collect())
        })
    };
    engine.serve(prompts.len(), work).unwrap()
}

/// The largest difference between a sampled log-probability and that of the training pass.
fn worst_error(decoder: &Decoder, adapter: Option<&Adapter>, rollouts: &[Rollout]) -> f32 {
    let error = |rollout: &Rollout| {
        let trained: Vec<f32> = decoder.logprobs(adapter, &[rollout.row()]).try_into().unwrap();
        max_difference(&rollout.logprobs, &trained)
    };
    rollouts.iter().map(error).max_by(f32::total_cmp).unwrap()
}

#[test]
fn logprobs_match_the_training_pass_under_sharing_eviction_chunks_drafts_and_a_new_adapter() {
    let runtime = Runtime::detect(Precision::Fp32);
    for runtime in [runtime, runtime.without_kernels()] {
        for temperature in [1.0, 0.0] {
            assert_crowded_engine_matches_the_training_pass(runtime, temperature);
        }
    }
}

fn assert_crowded_engine_matches_the_training_pass(runtime: Runtime, temperature: f64) {
    // Groups of four, two and one. The second group's prompt is a prefix of the first group's.
    let prompts = [vec![filler(700, 1); 4], vec![filler(310, 1); 2], vec![filler(90, 2)]].concat();
    let decoder = tiny_qwen3(runtime);
    let adapter = Adapter::load(&QWEN3.join("adapter"), &decoder).unwrap();

    let mut settings = lockstep_settings(prompts.len(), 900);
    settings.cache_tokens = 1100;
    settings.draft_tokens = 4;
    settings.temperature = temperature;
    let mut engine = Engine::new(&decoder, settings, &|warning| panic!("{warning}"));

    for (published, other) in [(None, Some(&adapter)), (Some(&adapter), None)] {
        engine.publish(published);
        let rollouts = roll_out_all(&mut engine, &prompts, &[40, 1, 70]);

        let error = worst_error(&decoder, published, &rollouts);
        let stats = engine.stats();
        eprintln!("the engine differs by {error:.1e} after {stats:?}");
        assert!(error < 1e-4);
        assert!(worst_error(&decoder, other, &rollouts) > 1e-2);
        assert!(stats.evicted_tokens > 0);
        assert!(stats.drafted_tokens > stats.accepted_tokens);
        assert!(temperature > 0.0 || stats.accepted_tokens > 0);
        assert!(stats.prefilled_tokens < prompts.concat().len() / 2 + stats.evicted_tokens);
    }
}

#[test]
fn drafts_change_no_seeded_id() {
    let decoder = Decoder::load(smollm2(), Runtime::detect(Precision::Fp32)).unwrap();
    // Any trained model continues a cycle, so drafts are often right.
    let prompts = [7, 11].map(|period| (0..60).map(|index| 1000 + index % period * 37).collect());
    let sample = |draft_tokens: usize| {
        let mut settings = lockstep_settings(2, 200);
        settings.draft_tokens = draft_tokens;
        let mut engine = Engine::new(&decoder, settings, &drop);
        engine.publish(None);
        let rollouts = roll_out_all(&mut engine, &prompts, &[20, 12]);
        (rollouts, engine.stats())
    };

    let (without_drafts, _) = sample(0);
    let (with_drafts, stats) = sample(8);

    assert!(stats.accepted_tokens > 10, "{stats:?}");
    for (plain, drafted) in without_drafts.iter().zip(&with_drafts) {
        assert_eq!(plain.ids, drafted.ids);
    }
}

#[test]
fn in_bf16_shared_pages_copied_pages_and_drafts_stay_near_the_training_pass() {
    let decoder = Decoder::load(smollm2(), Runtime::detect(Precision::Bf16)).unwrap();
    let cycle_that_changes_at = |change: u32| {
        let token = |index: u32| 1000 + index % 7 * if index < change { 37 } else { 41 };
        (0..140).map(token).collect()
    };
    // The third prompt parts from the others in the middle of their second page.
    let prompts = [140, 140, 110].map(cycle_that_changes_at);

    let mut settings = lockstep_settings(3, 200);
    settings.draft_tokens = 4;
    settings.temperature = 0.0;
    settings.copy_weights = true;
    let mut engine = Engine::new(&decoder, settings, &drop);
    engine.publish(None);
    let rollouts = roll_out_all(&mut engine, &prompts, &[10, 4]);

    let error = worst_error(&decoder, None, &rollouts);
    let stats = engine.stats();
    eprintln!("the engine differs by {error:.1e} after {stats:?}");
    assert!(error < 0.3);
    assert!(stats.accepted_tokens > 0);
    assert!(stats.prefilled_tokens < 240);
}

#[test]
fn a_cache_for_four_whole_episodes_runs_thirty_two_short_ones_at_once() {
    let decoder = tiny_qwen3(Runtime::detect(Precision::Fp32));
    let mut settings = lockstep_settings(32, 1024);
    settings.cache_tokens = 4 * 1024;
    let mut engine = Engine::new(&decoder, settings, &drop);
    engine.publish(None);

    let prompts: Vec<_> = (0..32).map(|salt| filler(70, salt)).collect();
    let rollouts = roll_out_all(&mut engine, &prompts, &[50]);

    assert!(worst_error(&decoder, None, &rollouts) < 1e-4);
    assert_eq!(engine.stats().peak_episodes, 32);
    assert_eq!(engine.stats().evicted_tokens, 0);
}

#[test]
fn the_cache_lasts_until_the_next_adapter_and_a_sleep_changes_no_bit() {
    let decoder = tiny_qwen3(Runtime::detect(Precision::Fp32));
    let mut engine = Engine::new(&decoder, lockstep_settings(1, 400), &drop);
    let prompts = [filler(300, 1)];

    engine.publish(None);
    let first = roll_out_all(&mut engine, &prompts, &[5]);
    let from_cache = roll_out_all(&mut engine, &prompts, &[5]);
    assert_eq!(from_cache[0].ids, first[0].ids);
    assert_eq!(engine.stats().prefilled_tokens, 300);

    engine.sleep();
    engine.publish(None);
    assert_eq!(roll_out_all(&mut engine, &prompts, &[5]), first);
}

#[test]
fn a_turn_that_outlives_the_serving_comes_back_with_its_ids_so_far() {
    let decoder = tiny_qwen3(Runtime::detect(Precision::Fp32));
    let mut engine = Engine::new(&decoder, lockstep_settings(2, 200), &drop);
    engine.publish(None);
    let whole = roll_out_all(&mut engine, &[filler(20, 0)], &[50]).remove(0);

    // In lockstep, the engine stops when the short turn has ended and its slot sends nothing more.
    let (long_reply, long_replied) = channel();
    let work = move |sampler: &Sampler| {
        let request = |slot, max_tokens| Request {
            slot,
            seed: 0,
            ids: filler(20, slot),
            max_tokens,
            priority: 0,
        };
        let (short_reply, short_replied) = channel();
        sampler.submit(request(0, 50), long_reply)?;
        sampler.submit(request(1, 7), short_reply)?;
        Ok(short_replied.recv()?)
    };
    engine.serve(2, work).unwrap();

    let interrupted = long_replied.recv().unwrap();
    assert_eq!(interrupted.ids, whole.ids[20..27]);
    assert!(max_difference(&interrupted.logprobs, &whole.logprobs[..7]) < 1e-4);
}
