//! The `tool_calls` workload: one episode that calls a Python environment many times. The policy
//! takes no time, so the episode's time is the overhead of the calls.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use arc_data::traces::{ToolCall, Turn};
use arc_envs::puzzles::Harness;
use arc_envs::{EnvConfig, EnvSettings, LoadedEnv, Row};
use arc_masking::ChatFormat;
use arc_rollout::{
    Agent, Budget, CancellationToken, EpisodeLoop, EpisodeSpec, EpisodeStart, Policy, Reply,
    Segment,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

#[derive(Deserialize)]
pub(crate) struct Work {
    python: PathBuf,
    env: EnvSettings,
    calls: usize,
}

/// Repeats one tool call until `calls_left` is 0, and then ends the episode.
#[derive(Clone)]
struct ScriptedPolicy {
    call_turn: Vec<u32>,
    final_turn: Vec<u32>,
    calls_left: usize,
}

impl Policy for ScriptedPolicy {
    fn concurrency(&self) -> usize {
        1
    }

    fn start(&self, _: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(self.clone()))
    }
}

impl Agent for ScriptedPolicy {
    fn reply(&mut self, segment: &Segment, _: usize) -> Result<Reply> {
        // A real sampler is sent the whole context in every turn, so that copy is timed too.
        std::hint::black_box(segment.tokens.ids().to_vec());

        let ids =
            if self.calls_left > 0 { self.call_turn.clone() } else { self.final_turn.clone() };
        self.calls_left = self.calls_left.saturating_sub(1);
        Ok(Reply::Sampled { logprobs: vec![0.0; ids.len()], ids })
    }
}

/// Answers with the episode's reward, which is the number of calls that arrived, and with its time
/// from `reset` to the reward.
pub(crate) fn run(model: &Path, work: Work) -> Result<Value> {
    let format = ChatFormat::load(model)?;
    let cancellation = CancellationToken::default();
    let config = EnvConfig::new(None, work.env, &Harness::default());
    let env = LoadedEnv::load(config, &work.python, &cancellation, Arc::new(drop))?;
    let row = Row::new("count".to_owned(), json!({"prompt": "Count."}))
        .map_err(|cause| anyhow!(cause))?;

    let call = ToolCall {
        name: "add".to_owned(),
        arguments: Map::from_iter([("n".to_owned(), 1.into())]),
    };
    let policy = ScriptedPolicy {
        call_turn: turn_ids(&format, vec![call])?,
        final_turn: turn_ids(&format, Vec::new())?,
        calls_left: work.calls,
    };
    let budget = Budget { max_tokens: 1 << 30, answer_tokens: 1, max_calls: None };
    let builder = env.builder(Arc::new(row), None, None)?;

    let started = Instant::now();
    let episode = EpisodeLoop::new(&format, budget, &cancellation)
        .play(&policy, EpisodeSpec::new(&*builder, &[]))?;
    let seconds = started.elapsed().as_secs_f64();
    Ok(json!({"episode_seconds": seconds, "reward": episode.outcome.reward}))
}

/// The token ids of an assistant turn that makes `calls` and says nothing.
fn turn_ids(format: &ChatFormat, calls: Vec<ToolCall>) -> Result<Vec<u32>> {
    let turn = Turn { calls, ..Turn::default() };
    Ok(format.turn(&turn)?.ids().to_vec())
}
