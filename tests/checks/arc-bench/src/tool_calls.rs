//! One episode of many calls of a user's class, by a policy that takes no time.

use std::path::{Path, PathBuf};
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
pub(crate) struct ToolCalls {
    python: PathBuf,
    env: EnvSettings,
    calls: usize,
}

#[derive(Clone)]
struct Caller {
    /// The ids of a call, and of the last turn.
    turns: [Vec<u32>; 2],
    calls_left: usize,
}

impl Policy for Caller {
    fn concurrency(&self) -> usize {
        1
    }

    fn start(&self, _: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(self.clone()))
    }
}

impl Agent for Caller {
    fn reply(&mut self, segment: &Segment, _: usize) -> Result<Reply> {
        // A sampler is sent the whole context.
        std::hint::black_box(segment.tokens.ids().to_vec());
        let ids = self.turns[usize::from(self.calls_left == 0)].clone();
        self.calls_left = self.calls_left.saturating_sub(1);
        Ok(Reply::Sampled { logprobs: vec![0.0; ids.len()], ids })
    }
}

/// The episode's time runs from `reset` to its reward, which is the number of calls that arrived.
pub(crate) fn play(model: &Path, ToolCalls { python, env, calls }: ToolCalls) -> Result<Value> {
    let (format, cancellation) = (ChatFormat::load(model)?, CancellationToken::default());
    let config = EnvConfig::new(None, env, &Harness::default());
    let env = LoadedEnv::load(config, &python, &cancellation, std::sync::Arc::new(drop))?;
    let row = Row::new("count".to_owned(), json!({"prompt": "Count."}))
        .map_err(|cause| anyhow!(cause))?;

    let call = ToolCall {
        name: "add".to_owned(),
        arguments: Map::from_iter([("n".to_owned(), 1.into())]),
    };
    let ids = |calls| {
        Ok::<_, anyhow::Error>(format.turn(&Turn { calls, ..Turn::default() })?.ids().to_vec())
    };
    let policy = Caller { turns: [ids(vec![call])?, ids(Vec::new())?], calls_left: calls };

    let budget = Budget { max_tokens: 1 << 30, answer_tokens: 1, max_calls: None };
    let (builder, started) = (env.builder(std::sync::Arc::new(row), None, None)?, Instant::now());
    let episode = EpisodeLoop::new(&format, budget, &cancellation)
        .play(&policy, EpisodeSpec::new(&*builder, &[]))?;
    Ok(
        json!({"episode_seconds": started.elapsed().as_secs_f64(), "reward": episode.outcome.reward}),
    )
}
