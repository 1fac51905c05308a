//! Watches the metrics of an RL run, step by step, and names what is going wrong. The terminal and
//! the HTML report show the same findings.

use std::collections::HashMap;
use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::reward_range::{RewardRange, is_rl_step};
use crate::trend::{Change, Series, Worse};

/// For how many steps a symptom must have lasted before it is reported.
const MIN_STEPS: usize = 3;
/// For how many checks the held-out reward must have been low before its fall is reported.
const MIN_HELD_OUT_CHECKS: usize = 2;
/// Over how many steps the share of mixed groups is averaged. A group is mixed if its rewards
/// differ, and only mixed groups give a gradient.
const MIXED_SHARE_STEPS: usize = 5;
const MIN_MIXED_SHARE: f64 = 0.1;
/// A reward has fallen once it has dropped by this share of its distance to the lowest reward.
const FALL_SHARE: f64 = 0.25;
/// A reward has collapsed once it has dropped by this share of its distance to the lowest reward.
const COLLAPSE_SHARE: f64 = 2.0 / 3.0;
/// A smaller fall of the held-out reward, as a share of the range of rewards, is taken to be noise.
const MIN_HELD_OUT_FALL: f64 = 0.1;

/// A symptom, with the figures that show it and advice on what to try.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) symptom: &'static str,
    /// The step at which the symptom began.
    pub(crate) since: u64,
    pub(crate) evidence: String,
    pub(crate) remedy: &'static str,
}

impl Finding {
    /// A finding whose evidence is a change in the metric `key`.
    fn from_change(
        symptom: &'static str,
        key: &str,
        change: &Change,
        remedy: &'static str,
    ) -> Self {
        let Change { since, before, now } = *change;
        let evidence = format!("`{key}` went from {before:.3} to {now:.3}");
        Self { symptom, since, evidence, remedy }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { symptom, since, evidence, remedy } = self;
        write!(out, "{symptom} since step {since}: {evidence}; {remedy}")
    }
}

/// A metric that rises when something is wrong. A rise is reported if it exceeds both thresholds.
struct RiseCheck {
    key: &'static str,
    symptom: &'static str,
    min_factor: f64,
    min_increase: f64,
    remedy: &'static str,
}

const RISE_CHECKS: [RiseCheck; 5] = [
    RiseCheck {
        key: "turn_tokens",
        symptom: "longer turns",
        min_factor: 1.5,
        min_increase: 0.0,
        remedy: "read some for repetition, and if the entropy is falling set `rl.entropy.target_share`",
    },
    RiseCheck {
        key: "tool_errors/malformed",
        symptom: "more malformed calls",
        min_factor: 2.0,
        min_increase: 0.1,
        remedy: "lower `rl.learning_rate`, or lengthen the cold start",
    },
    RiseCheck {
        key: "tool_errors/syntax",
        symptom: "more syntax errors",
        min_factor: 2.0,
        min_increase: 0.1,
        remedy: "lower `rl.learning_rate`, or lengthen the cold start",
    },
    RiseCheck {
        key: "tool_errors/timeout",
        symptom: "more timeouts",
        min_factor: 2.0,
        min_increase: 0.1,
        remedy: "look for endless loops in the episodes, or raise `sandbox.timeout_seconds`",
    },
    RiseCheck {
        key: "sampler_gap",
        symptom: "a growing sampler gap",
        min_factor: 2.0,
        min_increase: 0.01,
        remedy: "lower the sampler's `staleness` or `rl.learning_rate`",
    },
];

#[derive(Default)]
pub(crate) struct Diagnosis {
    /// The history of each watched metric, and of the derived `solve_rate` and `mixed_share`.
    series: HashMap<&'static str, Series>,
    reward_range: RewardRange,
    /// The latest step at which each symptom was present.
    last_seen: HashMap<&'static str, u64>,
}

impl Diagnosis {
    /// Adds one line of `metrics.jsonl`, and returns the symptoms that have newly appeared. A line
    /// that is not from an RL step is ignored.
    pub(crate) fn observe(&mut self, line: &Value) -> Vec<Finding> {
        let Some(step) = line["step"].as_u64().filter(|_| is_rl_step(line)) else {
            return Vec::new();
        };
        self.reward_range.widen(line);
        self.extend_series(step, line);

        let mut new_findings = Vec::new();
        for finding in self.current_findings() {
            // A symptom is reported again only if it went away and has begun anew.
            let last_seen = self.last_seen.insert(finding.symptom, step);
            if last_seen.is_none_or(|last_step| finding.since > last_step + 1) {
                new_findings.push(finding);
            }
        }
        new_findings
    }

    /// Reports a collapse if most of the held-out reward has been lost for `patience` checks. A run
    /// without held-out checks is judged by its training reward over `patience` steps.
    pub(crate) fn collapse(&self, patience: usize) -> Option<Finding> {
        if self.series.contains_key("validation_reward") {
            self.held_out_fall(COLLAPSE_SHARE, patience.max(MIN_HELD_OUT_CHECKS))
        } else {
            self.reward_fall(COLLAPSE_SHARE, patience)
        }
    }

    fn extend_series(&mut self, step: u64, line: &Value) {
        let metric = |key: &str| line[key].as_f64();

        // This check was made before the step's update, so it belongs to the previous step.
        self.add_point(
            "validation_reward",
            step.saturating_sub(1),
            metric("validation_reward_before"),
        );
        for key in ["reward", "entropy", "validation_reward", "out_of_tokens"] {
            self.add_point(key, step, metric(key));
        }
        for check in &RISE_CHECKS {
            self.add_point(check.key, step, metric(check.key));
        }
        if line["has_tools"] == true {
            self.add_point("tool_calls", step, metric("tool_calls"));
        }

        self.add_point("solve_rate", step, metric("pass_rate").or(metric("reward")));
        // With a teacher, a group need not be mixed to teach.
        if metric("teacher_kl").is_none()
            && let (Some(mixed_groups), Some(groups)) = (metric("mixed_groups"), metric("groups"))
        {
            self.add_point("mixed_share", step, Some(mixed_groups / groups.max(1.0)));
        }
    }

    fn add_point(&mut self, key: &'static str, step: u64, value: Option<f64>) {
        if let Some(value) = value {
            self.series.entry(key).or_default().push(step, value);
        }
    }

    fn current_findings(&self) -> Vec<Finding> {
        let mut findings = vec![
            self.reward_fall(FALL_SHARE, MIN_STEPS),
            self.held_out_fall(FALL_SHARE, MIN_HELD_OUT_CHECKS),
            self.entropy_fall(),
            self.too_few_mixed_groups(),
            self.no_tool_calls(),
            self.out_of_tokens(),
        ];
        findings.extend(RISE_CHECKS.iter().map(|check| self.rise(check)));
        findings.into_iter().flatten().collect()
    }

    /// Whether a reward has dropped by more than `share` of its distance to the lowest reward.
    fn has_fallen(&self, share: f64, before: f64, now: f64) -> bool {
        before - now > share * (before - self.reward_range.lowest)
            && arc_rewards::differ(&[before, now])
    }

    fn reward_fall(&self, share: f64, min_steps: usize) -> Option<Finding> {
        let change = self.series.get("reward")?.change(Worse::Lower, min_steps)?;
        let remedy = "`rl.prefer_mixed` draws harder tasks as others are learnt, so trust \
            `rl.validation`; if that falls too, lower `rl.learning_rate`";
        self.has_fallen(share, change.before, change.now)
            .then(|| Finding::from_change("a falling reward", "reward", &change, remedy))
    }

    /// Held-out checks are too few for a statistical test. The latest checks are instead compared
    /// with the best mean of two consecutive earlier checks.
    fn held_out_fall(&self, share: f64, min_checks: usize) -> Option<Finding> {
        let checks = self.series.get("validation_reward")?.points();
        let (earlier, [previous, latest]) = checks.split_last_chunk()?;
        let pair_means = earlier.windows(2).map(|pair| pair[0].value.midpoint(pair[1].value));
        let best = pair_means.reduce(f64::max).or(earlier.first().map(|check| check.value))?;

        // Noise alone can take any share of a reward that is near the lowest, so the fall must also
        // be large in absolute terms.
        let min_fall = MIN_HELD_OUT_FALL * self.reward_range.width();
        let is_low = |reward: f64| self.has_fallen(share, best, reward) && best - reward > min_fall;
        let low_checks: Vec<_> =
            checks.iter().rev().take_while(|check| is_low(check.value)).collect();
        if low_checks.len() < min_checks {
            return None;
        }

        let since = low_checks.last()?.step;
        let change = Change { since, before: best, now: previous.value.midpoint(latest.value) };
        let remedy = "go back to the best checkpoint with a lower `rl.learning_rate`, or add tasks";
        Some(Finding::from_change(
            "a falling held-out reward",
            "validation_reward",
            &change,
            remedy,
        ))
    }

    /// Reports an entropy that has halved, unless the policy solves nearly every task and so has no
    /// need to explore.
    fn entropy_fall(&self) -> Option<Finding> {
        let change = self.series.get("entropy")?.change(Worse::Lower, MIN_STEPS)?;
        let solve_rate = self.series.get("solve_rate")?.recent(MIN_STEPS)?.mean;
        let remedy = "set `rl.entropy.target_share`, and go back to before the fall: a floor prevents \
            it, and does not cure it";
        (change.now < change.before / 2.0 && solve_rate < 0.8)
            .then(|| Finding::from_change("a falling entropy", "entropy", &change, remedy))
    }

    fn rise(&self, check: &RiseCheck) -> Option<Finding> {
        let change = self.series.get(check.key)?.change(Worse::Higher, MIN_STEPS)?;
        let is_large = change.now > check.min_factor * change.before
            && change.now > change.before + check.min_increase;
        is_large.then(|| Finding::from_change(check.symptom, check.key, &change, check.remedy))
    }

    fn no_tool_calls(&self) -> Option<Finding> {
        let calls = self.series.get("tool_calls")?.recent(MIN_STEPS)?;
        (calls.mean == 0.0).then(|| Finding {
            symptom: "no use of the tools",
            since: calls.since,
            evidence: "no episode has called one".to_owned(),
            remedy: "read some episodes, and run `sft` on traces that call them",
        })
    }

    fn out_of_tokens(&self) -> Option<Finding> {
        let share = self.series.get("out_of_tokens")?.recent(MIN_STEPS)?;
        (share.mean > 0.5).then(|| Finding {
            symptom: "episodes that run out of tokens",
            since: share.since,
            evidence: format!("{:.0}% have ended without an answer", 100.0 * share.mean),
            remedy: "raise `episode.max_tokens`, or run `sft` on traces that fit it",
        })
    }

    fn too_few_mixed_groups(&self) -> Option<Finding> {
        let mixed_share = self.series.get("mixed_share")?.recent(MIXED_SHARE_STEPS)?;
        let solve_rate = self.series.get("solve_rate")?.recent(MIXED_SHARE_STEPS)?.mean;
        let (symptom, remedy) = match solve_rate {
            0.8.. => ("tasks that are too easy", "add harder ones to `rl.tasks`"),
            ..0.2 => (
                "tasks that are too hard",
                "lengthen the cold start, or set `rl.distill` or `rl.hints`",
            ),
            _ => (
                "tasks that are always or never solved",
                "raise `rl.group_size`, or set `rl.entropy.target_share`",
            ),
        };
        let percent = 100.0 * mixed_share.mean;
        (mixed_share.mean < MIN_MIXED_SHARE).then(|| Finding {
            symptom,
            since: mixed_share.since,
            evidence: format!(
                "{percent:.0}% of groups are mixed, at a pass rate of {solve_rate:.2}"
            ),
            remedy,
        })
    }
}

#[cfg(test)]
#[path = "diagnosis_tests.rs"]
mod tests;
