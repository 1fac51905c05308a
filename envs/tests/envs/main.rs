//! Plays episodes with the real tokenizer and sandbox, and an agent that follows a script.
//!
//! This file has what the tests share. They form one program, so that they are linked only once. A test
//! that needs the tokenizer from the shared data returns early if the data is missing.
#![allow(clippy::unwrap_used)]

mod episode_loop;
mod families;
mod options;
mod own_env;
mod own_kind;
mod segments;
mod shaper;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};

use anyhow::{Result, ensure};
use arc_data::puzzles::{Grid, Pair, Puzzle, PuzzleTask};
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_envs::puzzles::{Harness, PuzzleRunner};
use arc_masking::ChatFormat;
use arc_rollout::{
    Agent, Budget, CancellationToken, Ending, EpisodeSpec, EpisodeStart, Policy, Reply, Segment,
    Trajectory,
};
use arc_sandbox::{Sandbox, SandboxSettings};
use serde_json::{Map, Value, json};

/// A right answer to [`flip_task`].
const FLIP: &str = "```python\ndef transform(g): return [row[::-1] for row in g]\n```";

static SANDBOX: LazyLock<Sandbox> =
    LazyLock::new(|| Sandbox::start(&SandboxSettings::default(), Default::default()).unwrap());

static CANCELLATION: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::default);

/// Plays puzzles under the default harness.  It has Qwen3's tokenizer.
fn runner(max_tokens: usize) -> PuzzleRunner<'static> {
    static FORMAT: OnceLock<ChatFormat> = OnceLock::new();
    let folder = arc_testkit::shared("qwen3");
    PuzzleRunner {
        harness: Harness::default(),
        budget: Budget { max_tokens, answer_tokens: 60, max_calls: None },
        format: FORMAT.get_or_init(|| ChatFormat::load(&folder).unwrap()),
        sandbox: &SANDBOX,
        halt: &CANCELLATION,
    }
}

/// A puzzle whose output is its input, mirrored from left to right.
fn flip_task() -> PuzzleTask {
    let row = |cells: &[u8]| Grid::from_fn(1, cells.len(), |_, column| cells[column]);
    let train = vec![Pair { input: row(&[1, 2]), output: row(&[2, 1]) }];
    let puzzle = Puzzle { train, test_inputs: vec![row(&[3, 4, 5])] };
    PuzzleTask { id: "flip".into(), puzzle, answers: vec![row(&[5, 4, 3])] }
}

/// A policy that samples the same turns in every episode.
#[derive(Default)]
struct Script {
    /// The token ids of each turn.
    turns: Vec<Vec<u32>>,
    /// How many attempts to start an episode fail, before the first one succeeds.
    outages: usize,
    attempts: AtomicUsize,
}

impl Script {
    fn new(turns: &[Vec<u32>]) -> Self {
        Self { turns: turns.into(), ..Self::default() }
    }
}

impl Policy for Script {
    fn concurrency(&self) -> usize {
        1
    }

    fn start(&self, _: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        let earlier_attempts = self.attempts.fetch_add(1, Ordering::Relaxed);
        ensure!(earlier_attempts >= self.outages, "the server is down");
        Ok(Box::new(ScriptedAgent { turns: self.turns.iter() }))
    }
}

struct ScriptedAgent<'a> {
    turns: std::slice::Iter<'a, Vec<u32>>,
}

impl Agent for ScriptedAgent<'_> {
    fn reply(&mut self, _: &Segment, max_tokens: usize) -> Result<Reply> {
        let mut ids = self.turns.next().unwrap().clone();
        ids.truncate(max_tokens);
        Ok(Reply::Sampled { logprobs: vec![-1.0; ids.len()], ids })
    }
}

fn tool_call(name: &str, arguments: Value) -> ToolCall {
    let arguments: Map<String, Value> = serde_json::from_value(arguments).unwrap();
    ToolCall { name: name.into(), arguments }
}

/// The token ids of a turn that has some reasoning and some content, and runs each of `cells`.
fn turn_ids(runner: &PuzzleRunner, reasoning: &str, content: &str, cells: &[&str]) -> Vec<u32> {
    let calls = cells.iter().map(|code| tool_call("python", json!({"code": code}))).collect();
    let turn = Turn { reasoning: reasoning.into(), content: content.into(), calls };
    runner.format.turn(&turn).unwrap().ids().to_vec()
}

/// The token ids of a turn that only runs `cells` in the `python` tool.
fn python_turn(runner: &PuzzleRunner, cells: &[&str]) -> Vec<u32> {
    turn_ids(runner, "", "", cells)
}

/// The token ids of a turn that only says `content`.
fn text_turn(runner: &PuzzleRunner, content: &str) -> Vec<u32> {
    turn_ids(runner, "", content, &[])
}

/// The token ids of a turn that only makes `calls`.
fn calling_turn(runner: &PuzzleRunner, calls: &[ToolCall]) -> Vec<u32> {
    let turn = Turn { calls: calls.to_vec(), ..Turn::default() };
    runner.format.turn(&turn).unwrap().ids().to_vec()
}

/// Plays one episode of [`flip_task`].
fn play_with(runner: &PuzzleRunner, policy: &dyn Policy) -> Trajectory {
    let task = runner.task(&flip_task());
    runner.episodes().play(policy, EpisodeSpec::new(&task, &[])).unwrap()
}

/// Plays one episode of [`flip_task`], in which the model samples `turns`.
fn play(runner: &PuzzleRunner, turns: &[Vec<u32>]) -> Trajectory {
    play_with(runner, &Script::new(turns))
}

fn reward(episode: &Trajectory) -> f64 {
    episode.outcome.reward.unwrap()
}

/// The tool results in the episode's last segment.
fn tool_results(episode: &Trajectory) -> impl Iterator<Item = &ToolResult> {
    episode.last().conversation.messages.iter().filter_map(|message| match message {
        Message::Tool(result) => Some(result),
        _ => None,
    })
}

/// The text of each of the [`tool_results`].
fn results(episode: &Trajectory) -> Vec<&str> {
    tool_results(episode).map(|result| result.content.as_str()).collect()
}

/// Checks that SFT on `conversation` would have the same ids and the same loss mask as `played`.
fn assert_renders_as_played(format: &ChatFormat, conversation: &Conversation, played: &Segment) {
    let mut rendered = format.render(conversation).unwrap();
    // The template has a line break after the last turn, which is never sampled.
    rendered.truncate(rendered.len() - 1);
    assert_eq!(played.tokens.ids(), rendered.ids());
    assert!(played.tokens.trained().eq(rendered.trained()));
}
