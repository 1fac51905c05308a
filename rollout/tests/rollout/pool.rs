//! The episode pool, with a policy that answers at once and an environment that has no tools.
#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_masking::ChatFormat;
use arc_rollout::{
    Agent, Budget, CancellationToken, Ending, Env, EnvBuilder, EnvStart, EpisodeList, EpisodeLoop,
    EpisodePool, EpisodeQueue, EpisodeSpec, EpisodeStart, FailureShare, FatalError, Outcome,
    Policy, Reply, Segment, Ticket, Trajectory,
};
use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

/// Qwen3's format with a small tokenizer that is made on the spot.
static FORMAT: LazyLock<ChatFormat> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pool-tokenizers");
    arc_testkit::family_tokenizers(&folder);
    ChatFormat::load(&folder.join("qwen3")).unwrap()
});

static NEVER_CANCELLED: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::default);

fn new_pool(queue: &dyn EpisodeQueue) -> EpisodePool<'_> {
    let budget = Budget { max_tokens: 1000, answer_tokens: 100, max_calls: None };
    let episodes = EpisodeLoop::new(&FORMAT, budget, &NEVER_CANCELLED);
    EpisodePool::new(queue, episodes, FailureShare::new(100), &drop)
}

/// A task whose episodes are scored as a group. An episode's reward is its seed.
#[derive(Default)]
struct GroupedTask {
    /// The seeds of the episodes in each call of `score`.
    scored_groups: Mutex<Vec<Vec<u64>>>,
}

impl GroupedTask {
    fn spec(&self, seed: u64, group_seed: u64) -> EpisodeSpec<'_> {
        EpisodeSpec {
            task: self,
            start: EnvStart { seed, group_seed, step: 0 },
            hint: Default::default(),
        }
    }

    /// Episodes with the seeds `0..count`, of which each `group_size` in a row are a group.
    fn specs(&self, count: u64, group_size: u64) -> Vec<EpisodeSpec<'_>> {
        (0..count).map(|seed| self.spec(seed, seed / group_size)).collect()
    }

    fn scored_groups(&self) -> Vec<Vec<u64>> {
        let mut groups = self.scored_groups.lock().clone();
        groups.sort();
        groups
    }
}

impl EnvBuilder for GroupedTask {
    fn id(&self) -> &str {
        "grouped"
    }

    fn build(&self, start: EnvStart) -> Box<dyn Env + '_> {
        Box::new(UnscoredEnv { seed: start.seed })
    }

    fn score(&self, group: &[&Trajectory], _: &ChatFormat) -> Result<Vec<Result<Outcome>>> {
        let mut seeds = Vec::new();
        let mut outcomes = Vec::new();
        for episode in group {
            let seed = episode.outcome.unscored.as_ref().and_then(Value::as_u64).unwrap();
            seeds.push(seed);
            outcomes.push(Ok(Outcome { reward: Some(seed as f64), ..Outcome::default() }));
        }
        self.scored_groups.lock().push(seeds);
        Ok(outcomes)
    }

    fn to_json(&self) -> Value {
        Value::Null
    }
}

/// Leaves the reward to [`GroupedTask::score`].
struct UnscoredEnv {
    seed: u64,
}

impl Env for UnscoredEnv {
    fn reset(&mut self) -> Result<Conversation> {
        Ok(Conversation { messages: vec![Message::User("Go.".into())], ..Conversation::default() })
    }

    fn call(&mut self, _: &ToolCall) -> Result<ToolResult> {
        unreachable!("the policy calls no tools")
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(Outcome { unscored: Some(json!(self.seed)), ..Outcome::default() })
    }
}

/// A policy that answers in its first turn. `on_turn` is given each episode's seed, and can delay
/// the episode or make it fail.
struct Answering<F> {
    concurrency: usize,
    on_turn: F,
}

fn answering(concurrency: usize) -> impl Policy {
    Answering { concurrency, on_turn: |_| Ok(()) }
}

impl<F: Fn(u64) -> Result<()> + Sync> Policy for Answering<F> {
    fn concurrency(&self) -> usize {
        self.concurrency
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(AnsweringAgent { on_turn: &self.on_turn, seed: episode.seed }))
    }
}

struct AnsweringAgent<'a> {
    on_turn: &'a dyn Fn(u64) -> Result<()>,
    seed: u64,
}

impl Agent for AnsweringAgent<'_> {
    fn reply(&mut self, _: &Segment, _: usize) -> Result<Reply> {
        (self.on_turn)(self.seed)?;
        let turn = Turn { content: "Done.".into(), ..Turn::default() };
        Ok(Reply::Written { turn, was_cut: false })
    }
}

/// The episodes that a pool has handed back to an [`EpisodeList`].
#[derive(Default)]
struct HandedBack(Mutex<Vec<usize>>);

impl HandedBack {
    /// A list that records its episodes here. An episode's seed must be its index in `specs`.
    fn list<'a>(&'a self, specs: &'a [EpisodeSpec<'a>]) -> EpisodeList<'a> {
        EpisodeList::new(specs, |index, episode| {
            assert_eq!(episode.unwrap().outcome.reward, Some(index as f64));
            self.0.lock().push(index);
            Ok(())
        })
    }

    fn indices(&self) -> Vec<usize> {
        let mut indices = self.0.lock().clone();
        indices.sort();
        indices
    }
}

fn fatal_error() -> anyhow::Error {
    FatalError("the key was refused".to_owned()).into()
}

#[test]
fn each_group_is_scored_once_and_whole() {
    let task = GroupedTask::default();
    let specs = task.specs(9, 3);
    let handed_back = HandedBack::default();
    let list = handed_back.list(&specs);

    new_pool(&list).play_all(&answering(4)).unwrap();

    assert_eq!(task.scored_groups(), [[0, 1, 2], [3, 4, 5], [6, 7, 8]]);
    assert_eq!(handed_back.indices(), [0, 1, 2, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn a_group_that_spans_waves_is_scored_once_after_its_last_wave() {
    let task = GroupedTask::default();
    let specs = task.specs(6, 3);
    let handed_back = HandedBack::default();
    let list = handed_back.list(&specs);
    let pool = new_pool(&list);
    let play_wave_of_two = || pool.play_wave(pool.next_wave(2).unwrap(), &answering(2)).unwrap();

    play_wave_of_two();
    assert!(task.scored_groups().is_empty());
    assert!(handed_back.indices().is_empty());

    play_wave_of_two();
    assert_eq!(task.scored_groups(), [[0, 1, 2]]);
    assert_eq!(handed_back.indices(), [0, 1, 2]);

    play_wave_of_two();
    assert_eq!(task.scored_groups(), [[0, 1, 2], [3, 4, 5]]);
    assert_eq!(handed_back.indices(), [0, 1, 2, 3, 4, 5]);
    assert!(pool.next_wave(2).unwrap().is_empty());
}

#[test]
fn a_fatal_error_does_not_cost_the_finished_episodes_of_its_group() {
    let task = GroupedTask::default();
    let specs = task.specs(6, 3);
    let handed_back = HandedBack::default();
    let list = handed_back.list(&specs);
    let on_turn = |seed| if seed == 2 { Err(fatal_error()) } else { Ok(()) };

    let error = new_pool(&list).play_all(&Answering { concurrency: 1, on_turn }).unwrap_err();

    assert!(error.is::<FatalError>());
    assert_eq!(task.scored_groups(), [[0, 1]]);
    assert_eq!(handed_back.indices(), [0, 1]);
}

/// A list of episodes that lets a thread wait until the pool has been closed by a failure.
struct WatchedList<'a> {
    list: EpisodeList<'a>,
    is_abandoned: Mutex<bool>,
    abandoned: Condvar,
}

impl WatchedList<'_> {
    fn wait_until_abandoned(&self) {
        self.abandoned.wait_while(&mut self.is_abandoned.lock(), |is_abandoned| !*is_abandoned);
    }
}

impl EpisodeQueue for WatchedList<'_> {
    fn next(&self) -> Result<Option<Box<dyn Ticket + '_>>> {
        self.list.next()
    }

    fn abandon(&self) {
        *self.is_abandoned.lock() = true;
        self.abandoned.notify_all();
    }
}

#[test]
fn a_fatal_error_starts_no_more_episodes_but_those_under_way_are_handed_back() {
    let task = GroupedTask::default();
    let specs = task.specs(6, 1);
    let handed_back = HandedBack::default();
    let queue = WatchedList {
        list: handed_back.list(&specs),
        is_abandoned: Mutex::new(false),
        abandoned: Condvar::new(),
    };

    // The first episode is still under way when the second one fails.
    let starts = AtomicUsize::new(0);
    let on_turn = |seed| {
        starts.fetch_add(1, Ordering::Relaxed);
        if seed == 1 {
            return Err(fatal_error());
        }
        queue.wait_until_abandoned();
        Ok(())
    };
    let error = new_pool(&queue).play_all(&Answering { concurrency: 2, on_turn }).unwrap_err();

    assert!(error.is::<FatalError>());
    assert_eq!(starts.load(Ordering::Relaxed), 2);
    assert_eq!(handed_back.indices(), [0]);
}

/// A queue that offers each episode only after the episode before it has been handed back.
struct Chain {
    task: GroupedTask,
    length: usize,
    started: AtomicUsize,
    rewards: Mutex<Vec<f64>>,
}

struct ChainTicket<'a> {
    chain: &'a Chain,
    seed: u64,
}

impl EpisodeQueue for Chain {
    fn next(&self) -> Result<Option<Box<dyn Ticket + '_>>> {
        let started = self.started.load(Ordering::Relaxed);
        let finished = self.rewards.lock().len();
        if finished < started || started == self.length {
            return Ok(None);
        }
        self.started.store(started + 1, Ordering::Relaxed);
        Ok(Some(Box::new(ChainTicket { chain: self, seed: started as u64 })))
    }
}

impl Ticket for ChainTicket<'_> {
    fn spec(&self) -> EpisodeSpec<'_> {
        self.chain.task.spec(self.seed, self.seed)
    }

    fn finish(self: Box<Self>, episode: Option<Trajectory>) -> Result<()> {
        self.chain.rewards.lock().push(episode.unwrap().outcome.reward.unwrap());
        Ok(())
    }
}

#[test]
fn a_queue_that_offers_work_only_after_an_episode_has_finished_is_played_to_its_end() {
    for threads in [1, 4] {
        let chain = Chain {
            task: GroupedTask::default(),
            length: 5,
            started: AtomicUsize::new(0),
            rewards: Mutex::default(),
        };

        new_pool(&chain).play_all(&answering(threads)).unwrap();

        assert_eq!(*chain.rewards.lock(), [0.0, 1.0, 2.0, 3.0, 4.0]);
    }
}
