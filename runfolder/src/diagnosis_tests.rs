use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Diagnosis, Finding};

/// A healthy run's steps, each with the noise of 8 groups, after `alter` has had its say.
fn run(seed: u64, steps: u64, alter: impl Fn(u64, &mut Value)) -> (Vec<Finding>, Diagnosis) {
    let (mut random, mut diagnosis) = (ChaCha8Rng::seed_from_u64(seed), Diagnosis::default());
    let mut found = Vec::new();
    for step in 1..=steps {
        let mut share = |p: f64| (0..8).filter(|_| random.random_bool(p)).count() as f64 / 8.0;
        let mut line = json!({
            "step": step, "reward": 0.3 + 0.4 * share(0.5), "groups": 8, "mixed_groups": 8.0 * share(0.6),
            "entropy": 0.3 + 0.2 * share(0.5), "turn_tokens": 400.0 + 200.0 * share(0.5),
            "sampler_gap": 0.01 + 0.01 * share(0.5), "tool_errors/malformed": share(0.1) / 4.0,
            "tool_errors/timeout": share(0.02) / 4.0, "tool_errors/syntax": share(0.3) / 4.0,
        });
        alter(step, &mut line);
        found.extend(diagnosis.observe(&line));
    }
    (found, diagnosis)
}

#[test]
fn noise_alone_is_no_symptom() {
    for seed in 0..10 {
        let (found, diagnosis) = run(seed, 300, |_, _| {});
        assert!(found.is_empty() && diagnosis.collapse(3).is_none(), "{found:?}");
    }
}

#[test]
fn each_symptom_is_named_once_with_the_step_where_it_began() {
    for (key, factor, added, symptom) in [
        ("reward", 0.4, 0.0, "a falling reward"),
        ("entropy", 0.3, 0.0, "a falling entropy"),
        ("turn_tokens", 2.0, 0.0, "longer turns"),
        ("sampler_gap", 4.0, 0.0, "a growing sampler gap"),
        ("tool_errors/malformed", 1.0, 0.5, "more malformed calls"),
        ("tool_errors/syntax", 1.0, 0.5, "more syntax errors"),
        ("tool_errors/timeout", 1.0, 0.5, "more timeouts"),
        ("mixed_groups", 0.0, 0.0, "tasks that are always or never solved"),
    ] {
        for seed in 0..5 {
            let (found, diagnosis) = run(seed, 120, |step, line| {
                if step >= 80 {
                    line[key] = json!(line[key].as_f64().unwrap() * factor + added);
                }
            });
            assert_eq!(found.iter().map(|each| each.symptom).collect::<Vec<_>>(), [symptom]);
            assert!(found[0].since.abs_diff(80) <= 2, "{found:?}");
            assert!(key == "reward" || diagnosis.collapse(3).is_none());
        }
    }
}

#[test]
fn a_gradual_fall_is_dated_near_its_start() {
    let (found, _) = run(0, 140, |step, line| {
        let left = 1.0 - step.saturating_sub(80) as f64 / 70.0;
        line["entropy"] = json!(line["entropy"].as_f64().unwrap() * left);
    });
    assert!(found.len() == 1 && (80..105).contains(&found[0].since), "{found:?}");
}

#[test]
fn flat_groups_are_too_easy_or_too_hard_by_their_pass_rate() {
    for (reward, symptom) in [(1.0, "tasks that are too easy"), (0.0, "tasks that are too hard")] {
        let (found, _) =
            run(0, 9, |_, line| (line["reward"], line["mixed_groups"]) = (json!(reward), json!(0)));
        assert_eq!(
            found.iter().map(|each| (each.symptom, each.since)).collect::<Vec<_>>(),
            [(symptom, 1)]
        );
    }
}

#[test]
fn a_collapse_loses_two_thirds_of_the_reward_for_as_long_as_the_patience_and_need_not_reach_0() {
    let after = |steps, reward: f64| {
        let alter =
            |step, line: &mut Value| line["reward"] = json!(if step > 30 { reward } else { 0.9 });
        run(0, steps, alter).1.collapse(3).map(|finding| finding.since)
    };
    assert_eq!([after(32, 0.1), after(33, 0.1), after(99, 0.5)], [None, Some(31), None]);
}

#[test]
fn three_bad_checks_in_a_row_are_a_collapse_and_two_are_not() {
    let with = |checks: &'static [f64]| {
        let alter = |step: u64, line: &mut Value| {
            line["validation_reward"] = json!(checks[step as usize - 1]);
        };
        run(0, checks.len() as u64, alter).1.collapse(3).map(|finding| finding.since)
    };
    assert_eq!(with(&[0.5, 0.6, 0.1, 0.1, 0.1]), Some(3));
    assert_eq!(
        [with(&[0.5, 0.6, 0.5, 0.1, 0.1]), with(&[0.06, 0.04, 0.0, 0.0, 0.0])],
        [None, None]
    );
}
