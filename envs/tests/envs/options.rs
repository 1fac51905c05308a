//! What each option of the harness changes in a puzzle's episode, and in the harness's record.

use arc_envs::puzzles::{Answer, PythonTool, harness_difference};
use arc_rollout::{Escalation, tool_name};

use super::*;

fn runner_with(harness: Harness) -> PuzzleRunner<'static> {
    PuzzleRunner { harness, ..runner(3000) }
}

/// The names of the tools that the episode's prompt shows.
fn offered_tools(episode: &Trajectory) -> Vec<&str> {
    episode.last().conversation.tools.iter().map(tool_name).collect()
}

#[test]
#[ignore = "needs ../shared"]
fn a_tool_that_is_off_is_neither_offered_nor_run() {
    let harness = Harness { python: PythonTool::None, ..Harness::default() };
    let runner = runner_with(harness);
    let calls = ["python", "think", "lookup_util", "submit_grid"]
        .map(|name| tool_call(name, json!({"code": "1", "grid": [[5, 4, 3]]})));
    let episode = play(&runner, &[calling_turn(&runner, &calls), text_turn(&runner, FLIP)]);

    assert!(results(&episode).iter().all(|result| result.starts_with("Error: there is no tool")));
    assert!(offered_tools(&episode).is_empty());
    assert_eq!(reward(&episode), 1.0);
    let Message::User(prompt) = &episode.last().conversation.messages[0] else {
        panic!("the first message is not the user's");
    };
    assert!(!prompt.contains("tool"));
}

#[test]
#[ignore = "needs ../shared"]
fn a_stateless_interpreter_has_the_puzzle_and_nothing_else() {
    let harness = Harness { python: PythonTool::Stateless, ..Harness::default() };
    let runner = runner_with(harness);
    let cells = ["x = train0_inp.pop()", "'x' in dir(), train0_inp"];
    let episode = play(&runner, &[python_turn(&runner, &cells), text_turn(&runner, FLIP)]);

    assert_eq!(results(&episode)[1], "(False, [[1, 2]])");
}

#[test]
#[ignore = "needs ../shared"]
fn the_library_can_be_browsed_and_used_in_the_answer() {
    let harness = Harness { utils: true, think: true, ..Harness::default() };
    let runner = runner_with(harness);
    let calls = [
        tool_call("think", json!({"thought": "Hm."})),
        tool_call("lookup_util", json!({"query": "flip_lr"})),
    ];
    let answer =
        "```python\nfrom arc_utils import flip_lr\ndef transform(g): return flip_lr(g)\n```";
    let episode = play(&runner, &[calling_turn(&runner, &calls), text_turn(&runner, answer)]);

    assert_eq!(offered_tools(&episode), ["python", "lookup_util", "think"]);
    assert_eq!(results(&episode), ["Noted.", "flip_lr(grid): Mirrors from left to right."]);
    assert_eq!(reward(&episode), 1.0);
}

#[test]
#[ignore = "needs ../shared"]
fn a_submitted_grid_is_the_answer_also_after_the_last_call() {
    let harness = Harness { answer: Answer::Grid, ..Harness::default() };
    let mut runner = runner_with(harness);
    runner.budget.max_calls = Some(1);
    let submit = |grid| calling_turn(&runner, &[tool_call("submit_grid", json!({"grid": grid}))]);
    let ragged = submit(json!([[5, 4], [3]]));
    let wrong = submit(json!([[3, 4, 5]]));
    let right = submit(json!([[5, 4, 3]]));

    let episode = play(&runner, &[python_turn(&runner, &["1"]), ragged, right.clone()]);
    assert!(results(&episode)[0].ends_with("Call nothing but `submit_grid`, and do that now."));
    assert!(results(&episode)[1].starts_with("Error: ragged grid"));
    assert_eq!(episode.ending, Ending::Answered);
    assert_eq!(reward(&episode), 1.0);

    // Neither a second guess nor a program counts.
    assert_eq!(reward(&play(&runner, &[wrong, right])), 0.0);
    assert_eq!(reward(&play(&runner, &[text_turn(&runner, FLIP)])), 0.0);
}

#[test]
#[ignore = "needs ../shared"]
fn a_program_that_misses_a_training_pair_is_sent_back_even_if_it_is_right_on_the_test() {
    let harness = Harness { check: true, ..Harness::default() };
    let mut runner = runner_with(harness);
    let lucky = text_turn(&runner, "```python\ndef transform(g): return [[5, 4, 3]]\n```");

    let corrected = play(&runner, &[lucky.clone(), text_turn(&runner, FLIP)]);
    let complaint =
        "Your program is not accepted: on train0_inp it gives 1x3 cells in place of 1x2";
    assert_eq!(corrected.last().conversation.messages[2], Message::User(complaint.into()));
    assert_eq!(reward(&corrected), 1.0);

    runner.budget.max_calls = Some(1);
    let stubborn = play(&runner, &[lucky.clone(), lucky]);
    assert_eq!(stubborn.ending, Ending::OutOfCalls);
    assert_eq!(reward(&stubborn), 0.0);
}

#[test]
#[ignore = "needs ../shared"]
fn only_a_forced_answer_is_escalated() {
    let mut runner = runner(3000);
    let weak = Script::new(&[python_turn(&runner, &["1"]), text_turn(&runner, "No idea.")]);
    let strong = Script::new(&[text_turn(&runner, FLIP)]);
    let policy = Escalation { first: &weak, second: &strong };

    runner.budget.max_calls = Some(1);
    let forced = play_with(&runner, &policy);
    assert!(forced.last().is_forced);
    assert_eq!(reward(&forced), 1.0);

    runner.budget.max_calls = Some(2);
    let unforced = play_with(&runner, &policy);
    assert!(!unforced.last().is_forced);
    assert_eq!(reward(&unforced), 0.0);
}

#[test]
fn a_record_names_each_option_that_differs() {
    let default = Harness::default().record();
    let changed =
        Harness { legend: true, python: PythonTool::Stateless, ..Harness::default() }.record();

    let expected =
        r#"legend is true there and false here; python is "stateless" there and "stateful" here"#;
    assert_eq!(harness_difference(&changed, &default).unwrap(), expected);
    assert_eq!(harness_difference(&changed, &changed), None);
}
