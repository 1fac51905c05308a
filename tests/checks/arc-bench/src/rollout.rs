//! The `rollout` workload: multi-turn episodes on the built-in sampler, with turns of fixed lengths.

use std::sync::mpsc::channel;

use anyhow::{Result, anyhow};
use arc_model::{Adapter, Decoder, Engine, EngineSettings, Request, Sampler};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
pub(crate) struct Work {
    /// One prompt for each episode.
    prompts: Vec<Vec<u32>>,
    turns: usize,
    /// For each episode, how many tokens to sample in every turn.
    sampled: Vec<usize>,
    /// The tool result that follows every turn.
    result: Vec<u32>,
}

/// Plays all the episodes at once, a thread for each. Answers with the number of sampled tokens.
pub(crate) fn run(decoder: &Decoder, adapter: &Adapter, work: &Work) -> Result<Value> {
    let slots = work.prompts.len();
    // Draft tokens stay off. This model's random text repeats itself far more than a trained model's
    // does, so speculative decoding would look too good.
    let mut settings = EngineSettings::new(slots, 2048, u32::MAX);
    settings.copy_weights = true;
    let mut engine = Engine::new(decoder, settings, &drop);
    engine.publish(Some(adapter));

    let sampled: usize = engine.serve(slots, |sampler| {
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..slots)
                .map(|slot| scope.spawn(move || play_episode(sampler, work, slot)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().map_err(|_| anyhow!("an episode's thread panicked"))?)
                .sum()
        })
    })?;
    Ok(json!({"sampled": sampled}))
}

/// Returns the number of tokens that the episode sampled.
fn play_episode(sampler: &Sampler, work: &Work, slot: usize) -> Result<usize> {
    let mut context = work.prompts[slot].clone();
    let mut sampled = 0;
    for _ in 0..work.turns {
        let request = Request {
            slot,
            seed: slot as u64,
            ids: context.clone(),
            max_tokens: work.sampled[slot],
            priority: 0,
        };
        let (sender, receiver) = channel();
        sampler.submit(request, sender)?;

        let turn = receiver.recv()?.ids;
        sampled += turn.len();
        context.extend(turn.iter().chain(&work.result));
    }
    sampler.close(slot);
    Ok(sampled)
}
