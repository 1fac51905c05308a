//! Our side of `scripts/bench`. It takes a piece of work as a line of JSON, does it with the same
//! calls as the jobs, and answers with a line. No product code depends on it.

mod tool_calls;

use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc::channel;
use std::time::Instant;

use anyhow::{Result, anyhow};
use arc_model::{Adapter, Decoder, Engine, EngineSettings, Precision, Request, Runtime, Sampler};
use arc_sandbox::{Sandbox, SandboxSettings, Start};
use arc_trainer::{LossConfig, OptimizerSettings, Reinforcement, Sample, Trainer, TrainerSettings};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Training {
    steps: Vec<Vec<Trace>>,
    recompute: bool,
    learning_rate: f64,
}

#[derive(Deserialize)]
struct Trace {
    ids: Vec<u32>,
    trained: Vec<f32>,
    advantage: Option<f32>,
}

#[derive(Deserialize)]
struct Rollout {
    prompts: Vec<Vec<u32>>,
    turns: usize,
    /// The length of each episode's turns.
    sampled: Vec<usize>,
    result: Vec<u32>,
}

fn main() -> Result<()> {
    let [model, adapter] =
        [1, 2].map(|at| PathBuf::from(std::env::args().nth(at).unwrap_or_default()));
    let decoder = Decoder::load(&model, Runtime::new(Precision::Bf16, None))?;
    let sandbox = Sandbox::start(&SandboxSettings::default(), Default::default())?;
    for line in std::io::stdin().lines() {
        let work: Value = serde_json::from_str(&line?)?;
        let adapter = Adapter::load(&adapter, &decoder)?;
        let started = Instant::now();
        let mut answer = match work["kind"].as_str() {
            Some("sft" | "update") => train(&decoder, adapter, Training::deserialize(&work)?)?,
            Some("rollout") => roll_out(&decoder, &adapter, &Rollout::deserialize(&work)?)?,
            Some("tool_calls") => tool_calls::play(&model, Deserialize::deserialize(&work)?)?,
            _ => run_cells(&sandbox, &work)?,
        };
        answer["seconds"] = started.elapsed().as_secs_f64().into();
        writeln!(std::io::stdout(), "{answer}")?;
    }
    Ok(())
}

fn train(decoder: &Decoder, adapter: Adapter, work: Training) -> Result<Value> {
    let settings =
        TrainerSettings { recompute: work.recompute, micro_batch_tokens: 2048, offload: false };
    let mut trainer = Trainer::new(decoder, adapter, settings, OptimizerSettings::default());
    let sample = |Trace { ids, trained, advantage }| {
        // With a sampler that is sure of nothing, each token's weight is its cap, which is set to 1.
        let sampler_logprobs = vec![-100.0; trained.iter().filter(|weight| **weight > 0.0).count()];
        let reinforce = |advantage| Reinforcement {
            advantage,
            sampler_logprobs,
            old_logprobs: None,
            reference_logprobs: None,
        };
        Sample { ids, weights: trained, reinforcement: advantage.map(reinforce) }
    };
    let mut objective = LossConfig::default();
    objective.clipping.sampler_weight = 1.0;
    let mut updates = Vec::new();
    for step in work.steps {
        let samples: Vec<Sample> = step.into_iter().map(sample).collect();
        updates.push(trainer.update(&samples, objective, work.learning_rate)?);
    }
    Ok(json!({"steps": updates}))
}

fn roll_out(decoder: &Decoder, adapter: &Adapter, work: &Rollout) -> Result<Value> {
    let slots = work.prompts.len();
    let mut settings = EngineSettings::new(slots, 2048, u32::MAX);
    // Without drafts: a model that writes at random repeats itself as no trained one does.
    settings.copy_weights = true;
    let mut engine = Engine::new(decoder, settings, &drop);
    engine.publish(Some(adapter));
    let episode = |sampler: &Sampler, slot: usize| -> Result<usize> {
        let (mut ids, mut sampled) = (work.prompts[slot].clone(), 0);
        for _ in 0..work.turns {
            let (reply, replied) = channel();
            sampler.submit(
                Request {
                    slot,
                    seed: slot as u64,
                    ids: ids.clone(),
                    max_tokens: work.sampled[slot],
                },
                reply,
            )?;
            let turn = replied.recv()?.ids;
            sampled += turn.len();
            ids.extend(turn.iter().chain(&work.result));
        }
        sampler.close(slot);
        Ok(sampled)
    };
    let sampled: usize = engine.serve(slots, |sampler| {
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..slots).map(|slot| scope.spawn(move || episode(sampler, slot))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().map_err(|_| anyhow!("it panicked"))?)
                .sum()
        })
    })?;
    Ok(json!({"sampled": sampled}))
}

fn run_cells(sandbox: &Sandbox, work: &Value) -> Result<Value> {
    let (cells, mut printed) = (Vec::<String>::deserialize(&work["cells"])?, String::new());
    for _ in 0..usize::deserialize(&work["sessions"])? {
        let mut session = sandbox.session(Start::default());
        for cell in &cells {
            printed = session.run(cell)?.printed;
        }
    }
    Ok(json!({"printed": printed.trim()}))
}
