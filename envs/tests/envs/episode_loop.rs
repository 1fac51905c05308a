//! The episode loop on a puzzle: its tokens, its budget, the `python` tool, and failures.

use arc_envs::puzzles::attempt_of;
use arc_rollout::{EpisodeList, EpisodePool, EpisodeRecord, FailureShare, tool_error_kind};

use super::*;

/// A turn whose one tool call lacks a token near its end, and so is not valid JSON.
fn unreadable_call(runner: &PuzzleRunner) -> Vec<u32> {
    let mut ids = python_turn(runner, &["1"]);
    ids.remove(ids.len() - 3);
    ids
}

#[test]
#[ignore = "needs ../shared"]
fn a_played_episode_has_the_ids_and_the_mask_of_its_sft_rendering() {
    let runner = runner(2000);
    let turns = [
        turn_ids(&runner, "Look.", "", &["x = train0_out", "x, test0_inp"]),
        turn_ids(&runner, "More.", "", &["puzzle['test']"]),
        turn_ids(&runner, "Done.", FLIP, &[]),
    ];
    let episode = play(&runner, &turns);

    assert_eq!(
        results(&episode),
        ["(no output)", "([[2, 1]], [[3, 4, 5]])", "[{'input': [[3, 4, 5]]}]"]
    );
    assert_eq!(episode.ending, Ending::Answered);
    assert_eq!(reward(&episode), 1.0);

    let segment = episode.last();
    assert_renders_as_played(runner.format, &segment.conversation, segment);
    let trained_tokens = segment.tokens.trained().filter(|is_trained| *is_trained).count();
    assert_eq!(segment.sampler_logprobs.len(), trained_tokens);
}

#[test]
#[ignore = "needs ../shared"]
fn a_record_keeps_the_order_of_its_keys_and_can_be_read_back() {
    let runner = runner(2000);
    let episode = play(&runner, &[python_turn(&runner, &["1"]), text_turn(&runner, FLIP)]);
    let line = json!(EpisodeRecord::new(&episode, Some(json!("the task"))));

    let keys: Vec<&str> = line.as_object().unwrap().keys().map(String::as_str).collect();
    let expected = "format_version task_id harness messages tools \
        input_ids trained_spans ending forced reward attempt task";
    assert_eq!(keys.join(" "), expected);

    let read: EpisodeRecord = serde_json::from_value(line.clone()).unwrap();
    assert_eq!(json!(read), line);
    assert_eq!(read.detail::<Value>("attempt").unwrap().unwrap(), line["attempt"]);
    assert_eq!(read.all_messages().count(), 4);
    assert_eq!(read.written_tokens(), episode.last().sampler_logprobs.len());
}

#[test]
#[ignore = "needs ../shared"]
fn odd_splits_and_ids_without_a_token_stay_as_they_were_sampled() {
    let runner = runner(2000);
    let mut odd_turn = python_turn(&runner, &["1"]);
    // "t", "h" and "e" one by one, and a row of the padded output layer.
    odd_turn.splice(1..1, [83, 71, 68, 151_700]);
    let episode = play(&runner, &[odd_turn.clone(), text_turn(&runner, FLIP)]);

    let segment = episode.last();
    assert_eq!(segment.conversation.turns().next().unwrap().reasoning, "the");
    assert!(segment.tokens.ids().windows(odd_turn.len()).any(|ids| ids == odd_turn));
    assert_eq!(reward(&episode), 1.0);
}

#[test]
#[ignore = "needs ../shared"]
fn a_call_that_cannot_be_read_gets_an_error_and_the_episode_goes_on() {
    let runner = runner(2000);
    let episode = play(&runner, &[unreadable_call(&runner), text_turn(&runner, FLIP)]);

    assert!(results(&episode)[0].starts_with("Error: the call cannot be read"));
    assert_eq!(reward(&episode), 1.0);
}

#[test]
#[ignore = "needs ../shared"]
fn each_error_of_a_tool_has_its_kind() {
    let mut runner = runner(4000);
    let settings = SandboxSettings { timeout_seconds: 0.5, ..SandboxSettings::default() };
    let impatient_sandbox = Sandbox::start(&settings, Default::default()).unwrap();
    runner.sandbox = &impatient_sandbox;
    runner.budget.max_calls = Some(6);

    let cells = ["while True: pass", "(", "import os; os._exit(3)", "1 / 0", "'SyntaxError'", "1"];
    let turns = [unreadable_call(&runner), python_turn(&runner, &cells), text_turn(&runner, FLIP)];
    let episode = play(&runner, &turns);

    let kinds: Vec<&str> =
        tool_results(&episode).map(|result| tool_error_kind(result).unwrap_or("none")).collect();
    let expected =
        ["malformed", "timeout", "syntax", "crash", "exception", "none", "no_calls_left"];
    assert_eq!(kinds, expected);
}

#[test]
#[ignore = "needs ../shared"]
fn a_call_that_is_cut_off_gets_no_closing_tag() {
    let runner = runner(2000);
    let whole = python_turn(&runner, &["1"]);
    let content = runner.format.parse(&whole[..whole.len() - 5]).turn.content;

    assert!(content.starts_with("<tool_call>"), "{content}");
    assert!(!content.contains("</tool_call>"), "{content}");
}

#[test]
#[ignore = "needs ../shared"]
fn a_long_result_is_shortened_to_leave_room_for_the_answer_and_demands_it() {
    let runner = runner(800);
    let flood = python_turn(&runner, &["print('7' * 3000)"]);

    let obedient = play(&runner, &[flood.clone(), text_turn(&runner, FLIP)]);
    assert!(results(&obedient)[0].contains("bytes left out"));
    assert!(results(&obedient)[0].ends_with("give your final program now."));
    assert_eq!(reward(&obedient), 1.0);
    assert!(obedient.last().tokens.len() <= 800);

    let stubborn = play(&runner, &[flood, turn_ids(&runner, "", FLIP, &["1"])]);
    assert_eq!(stubborn.ending, Ending::OutOfTokens);
    assert_eq!(reward(&stubborn), 0.0);
}

#[test]
#[ignore = "needs ../shared"]
fn an_episode_never_passes_its_budget_and_a_cut_answer_earns_nothing() {
    let runner = runner(800);
    let endless_answer = format!("{FLIP}{}", "7".repeat(900));
    let episode = play(&runner, &[text_turn(&runner, &endless_answer)]);

    assert_eq!(episode.ending, Ending::OutOfTokens);
    assert_eq!(reward(&episode), 0.0);
    assert_eq!(episode.last().tokens.len(), 800);
}

#[test]
#[ignore = "needs ../shared"]
fn a_prompt_that_leaves_no_room_for_an_answer_is_not_played() {
    let runner = runner(100);
    assert_eq!(play(&runner, &[]).ending, Ending::PromptTooLong);
}

/// Plays two episodes through a pool, where the first `outages` attempts fail. Returns the reward of
/// each episode, with `None` for an episode that was left out.
fn rewards_after_outages(runner: &PuzzleRunner, outages: usize) -> Result<Vec<Option<f64>>> {
    let task = runner.task(&flip_task());
    let specs = [EpisodeSpec::new(&task, &[]); 2];
    let script = Script { outages, ..Script::new(&[text_turn(runner, FLIP)]) };

    let mut rewards = Vec::new();
    let list = EpisodeList::new(&specs, |_, episode| {
        rewards.push(episode.map(|episode| reward(&episode)));
        Ok(())
    });
    EpisodePool::new(&list, runner.episodes(), FailureShare::new(2), &drop).play_all(&script)?;
    drop(list);
    Ok(rewards)
}

#[test]
#[ignore = "needs ../shared"]
fn a_failure_of_the_infrastructure_is_retried_and_is_never_a_reward() {
    let runner = runner(2000);
    // Each episode has three attempts.
    assert_eq!(rewards_after_outages(&runner, 2).unwrap(), [Some(1.0), Some(1.0)]);
    assert_eq!(rewards_after_outages(&runner, 3).unwrap(), [None, Some(1.0)]);
    assert!(rewards_after_outages(&runner, 6).is_err());
}

#[test]
#[ignore = "needs ../shared"]
fn after_a_crash_the_model_is_told_that_its_variables_were_lost() {
    let runner = runner(2000);
    let cells = ["x = 1", "import os; os._exit(3)", "'x' in dir(), train0_inp"];
    let episode = play(&runner, &[python_turn(&runner, &cells), text_turn(&runner, FLIP)]);

    assert!(results(&episode)[1].contains("status 3\nYour variables were lost"));
    assert_eq!(results(&episode)[2], "(False, [[1, 2]])");
    assert_eq!(reward(&episode), 1.0);
}

#[test]
#[ignore = "needs ../shared"]
fn the_answer_runs_without_what_the_tool_defined() {
    let runner = runner(2000);
    let definition = python_turn(&runner, &["flip = lambda g: [row[::-1] for row in g]"]);
    let answer = text_turn(&runner, "```python\ndef transform(g): return flip(g)\n```");
    let episode = play(&runner, &[definition, answer]);

    let error = attempt_of(&episode).unwrap().error.unwrap();
    assert!(error.contains("NameError: name 'flip' is not defined"));
}

#[test]
#[ignore = "needs ../shared"]
fn the_last_call_asks_for_the_answer_and_none_runs_after_it() {
    let mut runner = runner(2000);
    runner.budget.max_calls = Some(2);
    let one_call = python_turn(&runner, &["1"]);
    let two_calls = python_turn(&runner, &["2", "3"]);

    let obedient = play(&runner, &[one_call.clone(), two_calls.clone(), text_turn(&runner, FLIP)]);
    assert_eq!(results(&obedient)[..2], ["1", "2"]);
    assert!(results(&obedient)[2].starts_with("Error: no calls are left"));
    assert!(results(&obedient)[2].ends_with("give your final program now."));
    assert_eq!(reward(&obedient), 1.0);

    let stubborn = play(&runner, &[one_call.clone(), two_calls.clone(), one_call, two_calls]);
    assert_eq!(stubborn.ending, Ending::OutOfCalls);
    assert_eq!(results(&stubborn).len(), 3);
}

#[test]
#[ignore = "needs ../shared"]
fn a_tools_results_follow_from_the_episodes_seed() {
    let runner = runner(2000);
    let addresses = "map(int, ''), 'set at 0xff'";
    let draws = "import random, numpy as np\n\
        random.random(), np.random.rand(), np.random.default_rng().random(), set('abcdefgh')";
    let turns = [python_turn(&runner, &[addresses, draws]), text_turn(&runner, FLIP)];

    let first = play(&runner, &turns);
    let second = play(&runner, &turns);
    assert_eq!(results(&first)[0], "(<map object>, 'set at 0xff')");
    assert!(results(&first)[1].starts_with("(0."));
    assert_eq!(results(&first), results(&second));
}
