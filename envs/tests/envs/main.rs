//! The episode loop with the real tokenizer and sandbox, and an agent that follows a script.
#![allow(clippy::unwrap_used)]

mod families;
mod options;
mod own_env;
mod segments;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};

use anyhow::{Result, ensure};
use arc_data::puzzles::{Grid, Pair, Puzzle, Task};
use arc_data::traces::{Message, ToolCall, Turn};
use arc_envs::puzzles::{Harness, PuzzleRunner, attempt_of};
use arc_masking::ChatFormat;
use arc_rollout::{
    Agent, Budget, CancellationToken, Ending, EpisodeList, EpisodePool, EpisodeSpec, EpisodeStart,
    FailureShare, Policy, Reply, Segment, Trajectory,
};
use arc_sandbox::{Sandbox, SandboxSettings};
use serde_json::Map;

const FLIP: &str = "```python\ndef transform(g): return [row[::-1] for row in g]\n```";

static SANDBOX: LazyLock<Sandbox> =
    LazyLock::new(|| Sandbox::start(&SandboxSettings::default(), Default::default()).unwrap());

static CANCELLATION: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::default);

fn runner(max_tokens: usize) -> Option<PuzzleRunner<'static>> {
    static FORMAT: OnceLock<ChatFormat> = OnceLock::new();
    let folder = arc_testkit::shared("qwen3")?;
    let format = FORMAT.get_or_init(|| ChatFormat::load(&folder).unwrap());
    let budget = Budget { max_tokens, answer_tokens: 60, max_calls: None };
    Some(PuzzleRunner {
        harness: Harness::default(),
        budget,
        format,
        sandbox: &SANDBOX,
        halt: &CANCELLATION,
    })
}

fn task() -> Task {
    let row = |cells: &[u8]| Grid::from_fn(1, cells.len(), |_, column| cells[column]);
    let train = vec![Pair { input: row(&[1, 2]), output: row(&[2, 1]) }];
    let puzzle = Puzzle { train, test_inputs: vec![row(&[3, 4, 5])] };
    Task { id: "flip".into(), puzzle, answers: vec![row(&[5, 4, 3])] }
}

/// Samples these turns in order. Its first `outages` episodes fail to begin.
#[derive(Default)]
struct Script {
    turns: Vec<Vec<u32>>,
    outages: usize,
    begun: AtomicUsize,
}

impl Policy for Script {
    fn concurrency(&self) -> usize {
        1
    }

    fn start(&self, _: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        ensure!(self.begun.fetch_add(1, Ordering::Relaxed) >= self.outages, "the server is down");
        Ok(Box::new(Reading(self.turns.iter())))
    }
}

struct Reading<'a>(std::slice::Iter<'a, Vec<u32>>);

impl Agent for Reading<'_> {
    fn reply(&mut self, _: &Segment, max_tokens: usize) -> Result<Reply> {
        let ids: Vec<u32> = self.0.next().unwrap().iter().copied().take(max_tokens).collect();
        Ok(Reply::Sampled { logprobs: vec![-1.0; ids.len()], ids })
    }
}

fn ids(runner: &PuzzleRunner, reasoning: &str, content: &str, cells: &[&str]) -> Vec<u32> {
    let call = |code: &&str| ToolCall {
        name: "python".into(),
        arguments: Map::from_iter([("code".to_owned(), (*code).into())]),
    };
    let turn = Turn {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: cells.iter().map(call).collect(),
    };
    runner.format.turn(&turn).unwrap().ids().to_vec()
}

fn play_with(runner: &PuzzleRunner, policy: &dyn Policy) -> Trajectory {
    runner.episodes().play(policy, EpisodeSpec::new(&runner.task(&task()), &[])).unwrap()
}

fn play(runner: &PuzzleRunner, turns: &[Vec<u32>]) -> Trajectory {
    play_with(runner, &Script { turns: turns.into(), ..Script::default() })
}

fn reward(episode: &Trajectory) -> f64 {
    episode.outcome.reward.unwrap()
}

fn results(episode: &Trajectory) -> Vec<&str> {
    let messages = episode.last().conversation.messages.iter();
    messages
        .filter_map(
            |m| if let Message::Tool(result) = m { Some(&result.content[..]) } else { None },
        )
        .collect()
}

#[test]
fn a_played_episode_has_the_ids_and_the_mask_of_its_sft_rendering() {
    let Some(runner) = runner(2000) else { return };
    let episode = play(
        &runner,
        &[
            ids(&runner, "Look.", "", &["x = train0_out", "x, test0_inp"]),
            ids(&runner, "More.", "", &["puzzle['test']"]),
            ids(&runner, "Done.", FLIP, &[]),
        ],
    );
    assert_eq!(
        results(&episode),
        ["(no output)", "([[2, 1]], [[3, 4, 5]])", "[{'input': [[3, 4, 5]]}]"]
    );
    assert_eq!((episode.ending, reward(&episode)), (Ending::Answered, 1.0));

    let (played, mut rendered) =
        (&episode.last().tokens, runner.format.render(&episode.last().conversation).unwrap());
    rendered.truncate(rendered.len() - 1);
    assert_eq!(played.ids(), rendered.ids());
    assert!(played.trained().eq(rendered.trained()));
    assert_eq!(
        episode.last().sampler_logprobs.len(),
        played.trained().filter(|trained| *trained).count()
    );
}

#[test]
fn odd_splits_and_ids_without_a_token_stay_as_they_were_sampled() {
    let Some(runner) = runner(2000) else { return };
    let mut first = ids(&runner, "", "", &["1"]);
    // "t", "h" and "e" one by one, and a row of the padded output layer.
    first.splice(1..1, [83, 71, 68, 151_700]);
    let episode = play(&runner, &[first.clone(), ids(&runner, "", FLIP, &[])]);
    assert_eq!(episode.last().conversation.turns().next().unwrap().reasoning, "the");
    assert!(episode.last().tokens.ids().windows(first.len()).any(|ids| ids == first));
    assert_eq!(reward(&episode), 1.0);
}

#[test]
fn a_call_that_cannot_be_read_gets_an_error_and_the_episode_goes_on() {
    let Some(runner) = runner(2000) else { return };
    let mut broken = ids(&runner, "", "", &["1"]);
    broken.remove(broken.len() - 3);
    let episode = play(&runner, &[broken, ids(&runner, "", FLIP, &[])]);
    assert!(results(&episode)[0].starts_with("Error: the call cannot be read"));
    assert_eq!(reward(&episode), 1.0);
}

#[test]
fn each_error_of_a_tool_has_its_kind() {
    let Some(mut runner) = runner(4000) else { return };
    let settings = SandboxSettings { timeout_seconds: 0.5, ..SandboxSettings::default() };
    let hasty = Sandbox::start(&settings, Default::default()).unwrap();
    (runner.sandbox, runner.budget.max_calls) = (&hasty, Some(6));
    let mut broken = ids(&runner, "", "", &["1"]);
    broken.remove(broken.len() - 3);
    let cells = ["while True: pass", "(", "import os; os._exit(3)", "1 / 0", "'SyntaxError'", "1"];
    let turns = [broken, ids(&runner, "", "", &cells), ids(&runner, "", FLIP, &[])];
    let episode = play(&runner, &turns);
    let kinds = episode.last().conversation.messages.iter().filter_map(|message| match message {
        Message::Tool(result) => Some(arc_rollout::tool_error_kind(result).unwrap_or("none")),
        _ => None,
    });
    let expected =
        ["malformed", "timeout", "syntax", "crash", "exception", "none", "no_calls_left"];
    assert_eq!(kinds.collect::<Vec<_>>(), expected);
}

#[test]
fn a_call_that_is_cut_off_gets_no_closing_tag() {
    let Some(runner) = runner(2000) else { return };
    let whole = ids(&runner, "", "", &["1"]);
    let content = runner.format.parse(&whole[..whole.len() - 5]).turn.content;
    assert!(content.starts_with("<tool_call>") && !content.contains("</tool_call>"), "{content}");
}

#[test]
fn a_long_result_gives_way_to_the_answer_and_asks_for_it() {
    let Some(runner) = runner(800) else { return };
    let flood = ids(&runner, "", "", &["print('7' * 3000)"]);
    let episode = play(&runner, &[flood.clone(), ids(&runner, "", FLIP, &[])]);
    assert!(results(&episode)[0].contains("bytes left out"));
    assert!(results(&episode)[0].ends_with("give your final program now."));
    assert!(reward(&episode) == 1.0 && episode.last().tokens.len() <= 800);

    let stubborn = play(&runner, &[flood, ids(&runner, "", FLIP, &["1"])]);
    assert_eq!((stubborn.ending, reward(&stubborn)), (Ending::OutOfTokens, 0.0));
}

#[test]
fn an_episode_never_passes_its_budget_and_a_cut_answer_earns_nothing() {
    let (Some(runner), Some(small)) = (runner(800), runner(100)) else { return };
    let endless = play(&runner, &[ids(&runner, "", &format!("{FLIP}{}", "7".repeat(900)), &[])]);
    assert_eq!((endless.ending, reward(&endless)), (Ending::OutOfTokens, 0.0));
    assert_eq!(endless.last().tokens.len(), 800);
    assert_eq!(play(&small, &[]).ending, Ending::PromptTooLong);
}

#[test]
fn a_failure_of_ours_is_retried_and_is_never_a_reward() {
    let Some(runner) = runner(2000) else { return };
    let (task, turns) = (runner.task(&task()), vec![ids(&runner, "", FLIP, &[])]);
    let episodes = [EpisodeSpec::new(&task, &[]); 2];
    let rewards = |outages| {
        let script = Script { turns: turns.clone(), outages, ..Script::default() };
        let mut rewards = Vec::new();
        let list = EpisodeList::new(&episodes, |_, episode| {
            rewards.push(episode.map(|episode| reward(&episode)));
            Ok(())
        });
        let played = EpisodePool::new(&list, runner.episodes(), FailureShare::new(2), &drop)
            .play_all(&script);
        drop(list);
        played.ok().map(|()| rewards)
    };
    assert_eq!(rewards(2), Some(vec![Some(1.0), Some(1.0)]));
    assert_eq!(rewards(3), Some(vec![None, Some(1.0)]));
    assert_eq!(rewards(6), None);
}

#[test]
fn after_a_crash_the_model_is_told_that_its_variables_were_lost() {
    let Some(runner) = runner(2000) else { return };
    let cells = ["x = 1", "import os; os._exit(3)", "'x' in dir(), train0_inp"];
    let episode = play(&runner, &[ids(&runner, "", "", &cells), ids(&runner, "", FLIP, &[])]);
    assert!(results(&episode)[1].contains("status 3\nYour variables were lost"));
    assert_eq!((results(&episode)[2], reward(&episode)), ("(False, [[1, 2]])", 1.0));
}

#[test]
fn the_answer_runs_without_what_the_tool_defined() {
    let Some(runner) = runner(2000) else { return };
    let helper = ids(&runner, "", "", &["flip = lambda g: [row[::-1] for row in g]"]);
    let answer = ids(&runner, "", "```python\ndef transform(g): return flip(g)\n```", &[]);
    let error = attempt_of(&play(&runner, &[helper, answer])).unwrap().error.unwrap();
    assert!(error.contains("NameError: name 'flip' is not defined"));
}

#[test]
fn the_last_call_asks_for_the_answer_and_none_runs_after_it() {
    let Some(mut runner) = runner(2000) else { return };
    runner.budget.max_calls = Some(2);
    let calls = [ids(&runner, "", "", &["1"]), ids(&runner, "", "", &["2", "3"])];
    let episode = play(&runner, &[&calls[..], &[ids(&runner, "", FLIP, &[])]].concat());
    assert_eq!(results(&episode)[..2], ["1", "2"]);
    assert!(results(&episode)[2].starts_with("Error: no calls are left"));
    assert!(results(&episode)[2].ends_with("give your final program now."));
    assert_eq!(reward(&episode), 1.0);

    let stubborn = play(&runner, &[&calls[..], &calls[..]].concat());
    assert_eq!((stubborn.ending, results(&stubborn).len()), (Ending::OutOfCalls, 3));
}

#[test]
fn a_tools_results_follow_from_the_episodes_seed() {
    let Some(runner) = runner(2000) else { return };
    let draws = "import random, numpy as np\n\
        random.random(), np.random.rand(), np.random.default_rng().random(), set('abcdefgh')";
    let cells = ids(&runner, "", "", &["map(int, ''), 'set at 0xff'", draws]);
    let turns = [cells, ids(&runner, "", FLIP, &[])];
    let (first, second) = (play(&runner, &turns), play(&runner, &turns));
    assert_eq!(results(&first)[0], "(<map object>, 'set at 0xff')");
    assert!(results(&first)[1].starts_with("(0."));
    assert_eq!(results(&first), results(&second));
}
