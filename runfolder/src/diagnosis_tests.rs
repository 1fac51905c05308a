//! Tests the diagnosis on simulated runs: noisy metrics of a healthy run, into which faults are
//! injected.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Diagnosis, Finding};

struct SimulatedRun {
    findings: Vec<Finding>,
    diagnosis: Diagnosis,
}

impl SimulatedRun {
    fn symptoms(&self) -> Vec<&'static str> {
        self.findings.iter().map(|finding| finding.symptom).collect()
    }

    /// The step at which the run collapsed, with a patience of 3.
    fn collapse_step(&self) -> Option<u64> {
        self.diagnosis.collapse(3).map(|finding| finding.since)
    }
}

/// Diagnoses a healthy run whose steps have the noise of 8 groups. `alter` may edit each step's
/// metrics.
fn simulate(seed: u64, steps: u64, alter: impl Fn(u64, &mut Value)) -> SimulatedRun {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut noisy_share =
        |probability: f64| (0..8).filter(|_| rng.random_bool(probability)).count() as f64 / 8.0;

    let mut diagnosis = Diagnosis::default();
    let mut findings = Vec::new();
    for step in 1..=steps {
        let mut line = json!({
            "step": step,
            "reward": 0.3 + 0.4 * noisy_share(0.5),
            "groups": 8,
            "mixed_groups": 8.0 * noisy_share(0.6),
            "entropy": 0.3 + 0.2 * noisy_share(0.5),
            "turn_tokens": 400.0 + 200.0 * noisy_share(0.5),
            "sampler_gap": 0.01 + 0.01 * noisy_share(0.5),
            "tool_errors/malformed": noisy_share(0.1) / 4.0,
            "tool_errors/timeout": noisy_share(0.02) / 4.0,
            "tool_errors/syntax": noisy_share(0.3) / 4.0,
        });
        alter(step, &mut line);
        findings.extend(diagnosis.observe(&line));
    }
    SimulatedRun { findings, diagnosis }
}

#[test]
fn noise_alone_gives_no_findings() {
    for seed in 0..10 {
        let run = simulate(seed, 300, |_, _| {});
        assert!(run.findings.is_empty(), "{:?}", run.findings);
        assert_eq!(run.collapse_step(), None);
    }
}

#[test]
fn each_symptom_is_named_once_with_the_step_where_it_began() {
    for (key, factor, offset, symptom) in [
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
            let run = simulate(seed, 120, |step, line| {
                if step >= 80 {
                    line[key] = json!(line[key].as_f64().unwrap() * factor + offset);
                }
            });

            assert_eq!(run.symptoms(), [symptom]);
            assert!(run.findings[0].since.abs_diff(80) <= 2, "{:?}", run.findings);
            if key != "reward" {
                assert_eq!(run.collapse_step(), None);
            }
        }
    }
}

#[test]
fn a_gradual_fall_is_dated_near_its_start() {
    let run = simulate(0, 140, |step, line| {
        let remaining_share = 1.0 - step.saturating_sub(80) as f64 / 70.0;
        line["entropy"] = json!(line["entropy"].as_f64().unwrap() * remaining_share);
    });

    assert_eq!(run.findings.len(), 1, "{:?}", run.findings);
    assert!((80..105).contains(&run.findings[0].since), "{:?}", run.findings);
}

#[test]
fn without_mixed_groups_the_pass_rate_says_whether_tasks_are_too_easy_or_too_hard() {
    for (reward, symptom) in [(1.0, "tasks that are too easy"), (0.0, "tasks that are too hard")] {
        let run = simulate(0, 9, |_, line| {
            line["reward"] = json!(reward);
            line["mixed_groups"] = json!(0);
        });

        assert_eq!(run.symptoms(), [symptom]);
        assert_eq!(run.findings[0].since, 1);
    }
}

#[test]
fn losing_two_thirds_of_the_reward_for_as_many_steps_as_the_patience_is_a_collapse() {
    // The reward drops from 0.9 to `low_reward` at step 31.
    let collapse_step = |steps, low_reward: f64| {
        let run = simulate(0, steps, |step, line| {
            line["reward"] = json!(if step > 30 { low_reward } else { 0.9 });
        });
        run.collapse_step()
    };

    assert_eq!(collapse_step(32, 0.1), None);
    assert_eq!(collapse_step(33, 0.1), Some(31));
    assert_eq!(collapse_step(99, 0.5), None);
}

#[test]
fn three_bad_held_out_checks_in_a_row_are_a_collapse_and_two_are_not() {
    let collapse_step = |checks: &[f64]| {
        let run = simulate(0, checks.len() as u64, |step, line| {
            line["validation_reward"] = json!(checks[step as usize - 1]);
        });
        run.collapse_step()
    };

    assert_eq!(collapse_step(&[0.5, 0.6, 0.1, 0.1, 0.1]), Some(3));
    assert_eq!(collapse_step(&[0.5, 0.6, 0.5, 0.1, 0.1]), None);
    // A fall this small could be noise.
    assert_eq!(collapse_step(&[0.06, 0.04, 0.0, 0.0, 0.0]), None);
}
