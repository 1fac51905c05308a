//! Reads RL's metrics as they come, and names what is going wrong. The terminal and the report
//! show the same findings.

use std::collections::HashMap;
use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::reward_range::RewardRange;
use crate::trend::{Change, Series, Worse};

/// The steps that a symptom must have lasted.
const LASTING: usize = 3;
/// The steps over which the share of mixed groups is judged, and the least that is healthy.
const MIXED_STEPS: usize = 5;
const LEAST_MIXED: f64 = 0.1;
/// Shares of the way down to the lowest reward.
const FALL: f64 = 0.25;
const COLLAPSE: f64 = 2.0 / 3.0;
/// The least fall of a held-out reward that is not noise, as a share of the range of rewards.
const LEAST_HELD_OUT_FALL: f64 = 0.1;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) symptom: &'static str,
    /// The step where it began.
    pub(crate) since: u64,
    pub(crate) evidence: String,
    pub(crate) remedy: &'static str,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { symptom, since, evidence, remedy } = self;
        write!(out, "{symptom} since step {since}: {evidence}; {remedy}")
    }
}

/// A metric that rises when something is wrong.
struct Rise {
    key: &'static str,
    symptom: &'static str,
    /// It must have grown by this factor, and by this much.
    least: (f64, f64),
    remedy: &'static str,
}

const RISES: [Rise; 5] = [
    Rise {
        key: "turn_tokens",
        symptom: "longer turns",
        least: (1.5, 0.0),
        remedy: "read some for repetition, and if the entropy is falling set `rl.entropy.target_share`",
    },
    Rise {
        key: "tool_errors/malformed",
        symptom: "more malformed calls",
        least: (2.0, 0.1),
        remedy: "lower `rl.learning_rate`, or lengthen the cold start",
    },
    Rise {
        key: "tool_errors/syntax",
        symptom: "more syntax errors",
        least: (2.0, 0.1),
        remedy: "lower `rl.learning_rate`, or lengthen the cold start",
    },
    Rise {
        key: "tool_errors/timeout",
        symptom: "more timeouts",
        least: (2.0, 0.1),
        remedy: "look for endless loops in the episodes, or raise `sandbox.timeout_seconds`",
    },
    Rise {
        key: "sampler_gap",
        symptom: "a growing sampler gap",
        least: (2.0, 0.01),
        remedy: "lower the sampler's `staleness` or `rl.learning_rate`",
    },
];

#[derive(Default)]
pub(crate) struct Diagnosis {
    series: HashMap<String, Series>,
    range: RewardRange,
    /// The last step at which each symptom showed.
    seen: HashMap<&'static str, u64>,
}

impl Diagnosis {
    /// Takes in a step's metrics, and returns the symptoms that are new.
    pub(crate) fn observe(&mut self, line: &Value) -> Vec<Finding> {
        let Some(step) = line["step"].as_u64().filter(|_| line["reward"].is_number()) else {
            return Vec::new();
        };
        self.range.widen(line);
        let mut add = |key: &str, step, value: Option<f64>| {
            let point = value.map(|value| (step, value));
            self.series.entry(key.to_owned()).or_default().0.extend(point);
        };
        let of = |key: &str| line[key].as_f64();
        add("validation_reward", step.saturating_sub(1), of("validation_reward_before"));
        for key in
            RISES.iter().map(|rise| rise.key).chain(["reward", "entropy", "validation_reward"])
        {
            add(key, step, of(key));
        }
        add("out_of_tokens", step, of("out_of_tokens"));
        add("tool_calls", step, of("tool_calls").filter(|_| line["has_tools"] == true));
        add("solved", step, of("pass_rate").or(of("reward")));
        add("mixed", step, of("mixed_groups").zip(of("groups")).map(|(n, all)| n / all.max(1.0)));

        let falls = [self.reward_fall(FALL, LASTING), self.held_out_fall(FALL, 2)];
        let others = [self.entropy_fall(), self.few_mixed(), self.no_calls(), self.cut_off()];
        let rises = RISES.iter().map(|rise| self.rise(rise));
        let mut found: Vec<_> = falls.into_iter().chain(others).chain(rises).flatten().collect();
        found.retain(|finding| {
            self.seen.insert(finding.symptom, step).is_none_or(|last| finding.since > last + 1)
        });
        found
    }

    /// A loss of most of the reward for `patience` held-out checks, or without any for as many steps.
    pub(crate) fn collapse(&self, patience: usize) -> Option<Finding> {
        if self.series.get("validation_reward").is_some_and(|checks| !checks.0.is_empty()) {
            self.held_out_fall(COLLAPSE, patience.max(2))
        } else {
            self.reward_fall(COLLAPSE, patience)
        }
    }

    fn change(&self, key: &str, worse: Worse, lasting: usize) -> Option<Change> {
        self.series.get(key)?.change(worse, lasting)
    }

    /// Whether `share` of the way down to the lowest reward is lost.
    fn has_lost(&self, share: f64, before: f64, now: f64) -> bool {
        before - now > share * (before - self.range.lowest) && arc_rewards::differ(&[before, now])
    }

    fn reward_fall(&self, share: f64, lasting: usize) -> Option<Finding> {
        let change = self.change("reward", Worse::Lower, lasting)?;
        let remedy = "`rl.prefer_mixed` draws harder tasks as others are learnt, so trust \
            `rl.validation`; if that falls too, lower `rl.learning_rate`";
        self.has_lost(share, change.before, change.now)
            .then(|| finding("a falling reward", "reward", &change, remedy))
    }

    /// Checks are few, so each is compared with the mean of the best two in a row.
    fn held_out_fall(&self, share: f64, lasting: usize) -> Option<Finding> {
        let checks = &self.series.get("validation_reward")?.0;
        let (earlier, [first, second]) = checks.split_last_chunk()?;
        let means = earlier.windows(2).map(|pair| pair[0].1.midpoint(pair[1].1));
        let before = means.reduce(f64::max).or(earlier.first().map(|(_, value)| *value))?;
        // Noise alone takes a reward near the lowest down by any share.
        let least = LEAST_HELD_OUT_FALL * self.range.width();
        let is_lost =
            |(_, now): &&(u64, f64)| self.has_lost(share, before, *now) && before - now > least;
        let lost: Vec<_> = checks.iter().rev().take_while(is_lost).collect();
        let change = Change { since: lost.last()?.0, before, now: first.1.midpoint(second.1) };
        let remedy = "go back to the best checkpoint with a lower `rl.learning_rate`, or add tasks";
        (lost.len() >= lasting)
            .then(|| finding("a falling held-out reward", "validation_reward", &change, remedy))
    }

    /// A policy that solves nearly everything has no use for entropy.
    fn entropy_fall(&self) -> Option<Finding> {
        let change = self.change("entropy", Worse::Lower, LASTING)?;
        let remedy = "set `rl.entropy.target_share`, and go back to before the fall: a floor prevents \
            it, and does not cure it";
        (change.now < change.before / 2.0 && self.series["solved"].latest(LASTING)?.1 < 0.8)
            .then(|| finding("a falling entropy", "entropy", &change, remedy))
    }

    fn rise(
        &self,
        &Rise { key, symptom, least: (factor, amount), remedy }: &Rise,
    ) -> Option<Finding> {
        let change = self.change(key, Worse::Higher, LASTING)?;
        (change.now > factor * change.before && change.now > change.before + amount)
            .then(|| finding(symptom, key, &change, remedy))
    }

    fn no_calls(&self) -> Option<Finding> {
        let (since, calls) = self.series["tool_calls"].latest(LASTING)?;
        (calls == 0.0).then(|| Finding {
            symptom: "no use of the tools",
            since,
            evidence: "no episode has called one".to_owned(),
            remedy: "read some episodes, and run `sft` on traces that call them",
        })
    }

    fn cut_off(&self) -> Option<Finding> {
        let (since, share) = self.series["out_of_tokens"].latest(LASTING)?;
        (share > 0.5).then(|| Finding {
            symptom: "episodes that run out of tokens",
            since,
            evidence: format!("{:.0}% have ended without an answer", 100.0 * share),
            remedy: "raise `episode.max_tokens`, or run `sft` on traces that fit it",
        })
    }

    fn few_mixed(&self) -> Option<Finding> {
        let (since, mixed) = self.series["mixed"].latest(MIXED_STEPS)?;
        let (_, solved) = self.series["solved"].latest(MIXED_STEPS)?;
        let (symptom, remedy) = match solved {
            0.8.. => ("tasks that are too easy", "add harder ones to `rl.tasks`"),
            ..0.2 => ("tasks that are too hard", "add easier ones, or lengthen the cold start"),
            _ => (
                "tasks that are always or never solved",
                "raise `rl.group_size`, or set `rl.entropy.target_share`",
            ),
        };
        let evidence =
            format!("{:.0}% of groups are mixed, at a pass rate of {solved:.2}", 100.0 * mixed);
        (mixed < LEAST_MIXED).then_some(Finding { symptom, since, evidence, remedy })
    }
}

fn finding(symptom: &'static str, key: &str, change: &Change, remedy: &'static str) -> Finding {
    let Change { since, before, now } = *change;
    let evidence = format!("`{key}` went from {before:.3} to {now:.3}");
    Finding { symptom, since, evidence, remedy }
}

#[cfg(test)]
#[path = "diagnosis_tests.rs"]
mod tests;
