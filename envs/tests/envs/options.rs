//! The harness's options.

use arc_envs::puzzles::harness_difference;
use arc_envs::puzzles::{Answer, PythonTool};
use arc_rollout::Escalation;
use serde_json::{Value, json};

use super::*;

fn with(change: impl FnOnce(&mut Harness)) -> Option<PuzzleRunner<'static>> {
    let mut runner = runner(3000)?;
    change(&mut runner.harness);
    Some(runner)
}

fn calling(runner: &PuzzleRunner, calls: &[(&str, Value)]) -> Vec<u32> {
    let call = |(name, arguments): &(&str, Value)| ToolCall {
        name: (*name).into(),
        arguments: arguments.as_object().unwrap().clone(),
    };
    let turn = Turn { calls: calls.iter().map(call).collect(), ..Turn::default() };
    runner.format.turn(&turn).unwrap().ids().to_vec()
}

fn offered(episode: &Trajectory) -> Vec<&str> {
    episode
        .last()
        .conversation
        .tools
        .iter()
        .map(|tool| tool["function"]["name"].as_str().unwrap())
        .collect()
}

#[test]
fn a_tool_that_is_off_is_neither_offered_nor_run() {
    let Some(runner) = with(|harness| harness.python = PythonTool::None) else { return };
    let calls = ["python", "think", "lookup_util", "submit_grid"]
        .map(|name| (name, json!({"code": "1", "grid": [[5, 4, 3]]})));
    let episode = play(&runner, &[calling(&runner, &calls), ids(&runner, "", FLIP, &[])]);
    assert!(results(&episode).iter().all(|result| result.starts_with("Error: there is no tool")));
    assert!(offered(&episode).is_empty() && reward(&episode) == 1.0);
    let Message::User(prompt) = &episode.last().conversation.messages[0] else { panic!() };
    assert!(!prompt.contains("tool"));
}

#[test]
fn a_stateless_interpreter_has_the_puzzle_and_nothing_else() {
    let Some(runner) = with(|harness| harness.python = PythonTool::Stateless) else { return };
    let cells = ids(&runner, "", "", &["x = train0_inp.pop()", "'x' in dir(), train0_inp"]);
    let episode = play(&runner, &[cells, ids(&runner, "", FLIP, &[])]);
    assert_eq!(results(&episode)[1], "(False, [[1, 2]])");
}

#[test]
fn the_library_can_be_browsed_and_used_in_the_answer() {
    let Some(runner) = with(|harness| (harness.utils, harness.think) = (true, true)) else {
        return;
    };
    let calls =
        [("think", json!({"thought": "Hm."})), ("lookup_util", json!({"query": "flip_lr"}))];
    let answer =
        "```python\nfrom arc_utils import flip_lr\ndef transform(g): return flip_lr(g)\n```";
    let episode = play(&runner, &[calling(&runner, &calls), ids(&runner, "", answer, &[])]);
    assert_eq!(offered(&episode), ["python", "lookup_util", "think"]);
    assert_eq!(results(&episode), ["Noted.", "flip_lr(grid): Mirrors from left to right."]);
    assert_eq!(reward(&episode), 1.0);
}

#[test]
fn a_submitted_grid_is_the_answer_also_after_the_last_call() {
    let Some(mut runner) = with(|harness| harness.answer = Answer::Grid) else { return };
    runner.budget.max_calls = Some(1);
    let submit = |grid: Value| calling(&runner, &[("submit_grid", json!({"grid": grid}))]);
    let turns =
        [ids(&runner, "", "", &["1"]), submit(json!([[5, 4], [3]])), submit(json!([[5, 4, 3]]))];
    let episode = play(&runner, &turns);
    assert!(results(&episode)[0].ends_with("Call nothing but `submit_grid`, and do that now."));
    assert!(results(&episode)[1].starts_with("Error: ragged grid"));
    assert_eq!((episode.ending, reward(&episode)), (Ending::Answered, 1.0));
    // Neither a second guess nor a program counts.
    assert_eq!(
        reward(&play(&runner, &[submit(json!([[3, 4, 5]])), submit(json!([[5, 4, 3]]))])),
        0.0
    );
    assert_eq!(reward(&play(&runner, &[ids(&runner, "", FLIP, &[])])), 0.0);
}

#[test]
fn a_program_that_misses_a_training_pair_is_sent_back_even_if_it_is_right_on_the_test() {
    let Some(mut runner) = with(|harness| harness.check = true) else { return };
    let lucky = ids(&runner, "", "```python\ndef transform(g): return [[5, 4, 3]]\n```", &[]);
    let episode = play(&runner, &[lucky.clone(), ids(&runner, "", FLIP, &[])]);
    let complaint =
        "Your program is not accepted: on train0_inp it gives 1x3 cells in place of 1x2";
    assert_eq!(episode.last().conversation.messages[2], Message::User(complaint.into()));
    assert_eq!(reward(&episode), 1.0);

    runner.budget.max_calls = Some(1);
    let stubborn = play(&runner, &[lucky.clone(), lucky]);
    assert_eq!((stubborn.ending, reward(&stubborn)), (Ending::OutOfCalls, 0.0));
}

#[test]
fn only_a_forced_answer_is_escalated() {
    let Some(mut runner) = runner(3000) else { return };
    let first = Script {
        turns: vec![ids(&runner, "", "", &["1"]), ids(&runner, "", "No idea.", &[])],
        ..Script::default()
    };
    let second = Script { turns: vec![ids(&runner, "", FLIP, &[])], ..Script::default() };
    for (max_calls, expected) in [(1, 1.0), (2, 0.0)] {
        runner.budget.max_calls = Some(max_calls);
        let policy = Escalation { first: &first, second: &second };
        let episode = play_with(&runner, &policy);
        assert_eq!((reward(&episode), episode.last().is_forced), (expected, max_calls == 1));
    }
}

#[test]
fn a_record_names_each_option_that_differs() {
    let changed = Harness { legend: true, python: PythonTool::Stateless, ..Harness::default() };
    let expected =
        r#"legend is true there and false here; python is "stateless" there and "stateful" here"#;
    assert_eq!(
        harness_difference(&changed.record(), &Harness::default().record()).unwrap(),
        expected
    );
    assert_eq!(harness_difference(&changed.record(), &changed.record()), None);
}
