//! The metrics of the episodes that an RL step has played. The field names are the keys of
//! `rl/metrics.jsonl`.

use std::collections::BTreeMap;

use arc_data::files::failure;
use arc_data::traces::{Message, ToolResult};
use arc_rollout::{Ending, Segment, TOOL_ERROR_KINDS, tool_error_kind};
use serde::Serialize;
use serde_json::Value;

use super::groups::{Groups, Rewarded};

/// Rewards that lie further apart than this are blamed for a gradient that is not finite.
const HUGE_REWARD_SPREAD: f64 = 1e10;

/// Covers all of a step's episodes, also those of groups that were skipped for their equal rewards.
/// A float is a mean per episode, unless its comment says otherwise.
///
/// A hint makes a task easier, so the means of rewards are over the episodes without one.
#[derive(Serialize)]
pub(super) struct GroupMetrics {
    /// `None` if every episode had a hint.
    pub(super) reward: Option<f64>,
    /// The lowest reward of a single episode.
    lowest_reward: Option<f64>,
    /// The highest reward of a single episode.
    highest_reward: Option<f64>,
    /// The share of episodes that solved their task. `None` unless rewards have a scale of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) pass_rate: Option<f64>,
    shaping: f64,
    pub(super) groups: usize,
    pub(super) mixed_groups: usize,
    /// The number of groups that are trained on.
    #[serde(skip)]
    pub(super) teaching_groups: usize,
    pub(super) episodes: usize,
    failed_episodes: usize,
    episode_tokens: f64,
    sampled_tokens: usize,
    /// The mean number of sampled tokens in a turn.
    turn_tokens: f64,
    /// The age of the oldest group, in steps.
    staleness: u64,
    /// The age in steps of the adapter that sampled a token, as a mean over the tokens.
    mean_staleness: f64,
    /// The mean negative log-probability of a sampled token, which estimates the policy's entropy.
    entropy: f64,
    /// Whether any prompt offers tools.
    has_tools: bool,
    tool_calls: f64,
    tool_errors: f64,
    /// The share of episodes that ran out of tokens.
    out_of_tokens: f64,
    /// The share of episodes that ran out of tool calls.
    out_of_calls: f64,
    /// `tool_errors/KIND` is a mean over all episodes. `reward/FUNCTION`, `env/NAME` and `logged/NAME`
    /// are means over the episodes that have such a value.
    #[serde(flatten)]
    named: BTreeMap<String, f64>,
    /// `None` unless the config has hints.
    #[serde(flatten)]
    pub(super) hints: Option<HintMetrics>,
}

#[derive(Serialize)]
pub(super) struct HintMetrics {
    hinted_groups: usize,
    /// The mean over the episodes with a hint, if there are any.
    pub(super) hinted_reward: Option<f64>,
    /// The share of its solution that a hinted group was given, as a mean over those groups.
    hint_share: Option<f64>,
    /// The number of hints that have begun, grown or shrunk because of this step's groups.
    pub(super) changed_hints: usize,
}

impl HintMetrics {
    pub(super) fn of(groups: &Groups, changed_hints: usize) -> Self {
        let hinted = || groups.all.iter().filter(|group| group.is_hinted());
        let episodes = hinted().flat_map(|group| &group.episodes);
        Self {
            hinted_groups: hinted().count(),
            hinted_reward: mean(episodes.map(|rewarded| rewarded.reward)),
            hint_share: mean(hinted().map(|group| group.hint_share)),
            changed_hints,
        }
    }
}

impl GroupMetrics {
    pub(super) fn of(groups: &Groups, step: u64, hints: Option<HintMetrics>) -> Self {
        let episodes: Vec<&Rewarded> =
            groups.all.iter().flat_map(|group| &group.episodes).collect();
        let unhinted_groups = groups.all.iter().filter(|group| !group.is_hinted());
        let unhinted: Vec<&Rewarded> = unhinted_groups.flat_map(|group| &group.episodes).collect();
        let segments: Vec<&Segment> =
            episodes.iter().flat_map(|rewarded| &rewarded.episode.segments).collect();
        let tool_results = tool_results(&segments);

        let per_episode = |sum: f64| sum / episodes.len().max(1) as f64;
        let rewards = || episodes.iter().map(|rewarded| rewarded.reward);
        let outcomes = || unhinted.iter().map(|rewarded| &rewarded.episode.outcome);
        let has_own_scale = outcomes().any(|outcome| outcome.passed.is_some());
        let pass_rate = mean(outcomes().map(|outcome| f64::from(outcome.is_solved())));
        let share_ending = |ending: Ending| {
            let ended = episodes.iter().filter(|rewarded| rewarded.episode.ending == ending);
            per_episode(ended.count() as f64)
        };

        let logprobs = || segments.iter().flat_map(|segment| &segment.sampler_logprobs);
        let sampled_tokens = logprobs().count();
        let per_token = |sum: f64| sum / sampled_tokens.max(1) as f64;
        let all_tokens: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
        let turns: usize = segments.iter().map(|segment| sampled_turns(segment)).sum();

        let failed_calls = tool_results.iter().filter(|result| result.is_error).count();
        let mut named = named_means(&unhinted);
        for kind in TOOL_ERROR_KINDS {
            let errors = tool_results.iter().filter(|result| tool_error_kind(result) == Some(kind));
            named.insert(format!("tool_errors/{kind}"), per_episode(errors.count() as f64));
        }

        // A step whose episodes were all lost has the reward 0.
        let is_all_hinted = unhinted.is_empty() && !episodes.is_empty();
        let reward = mean(unhinted.iter().map(|rewarded| rewarded.reward)).unwrap_or(0.0);

        Self {
            reward: (!is_all_hinted).then_some(reward),
            lowest_reward: rewards().reduce(f64::min),
            highest_reward: rewards().reduce(f64::max),
            pass_rate: pass_rate.filter(|_| has_own_scale),
            shaping: mean(unhinted.iter().map(|rewarded| rewarded.shaping)).unwrap_or(0.0),
            groups: groups.all.len(),
            mixed_groups: groups.mixed().count(),
            teaching_groups: groups.teaching().count(),
            episodes: episodes.len(),
            failed_episodes: groups.all.iter().map(|group| group.failed).sum(),
            episode_tokens: per_episode(all_tokens as f64),
            sampled_tokens,
            turn_tokens: sampled_tokens as f64 / turns.max(1) as f64,
            staleness: groups.all.iter().map(|group| step - group.start_step).max().unwrap_or(0),
            mean_staleness: per_token(total_token_age(&episodes, step)),
            entropy: per_token(logprobs().map(|logprob| -f64::from(*logprob)).sum()),
            has_tools: segments.iter().any(|segment| !segment.conversation.tools.is_empty()),
            tool_calls: per_episode(tool_results.len() as f64),
            tool_errors: per_episode(failed_calls as f64),
            out_of_tokens: share_ending(Ending::OutOfTokens),
            out_of_calls: share_ending(Ending::OutOfCalls),
            named,
            hints,
        }
    }

    /// The step's status, for the progress bar.
    pub(super) fn summary(&self) -> String {
        let mut summary = match (self.reward, self.pass_rate) {
            (Some(reward), Some(pass_rate)) => {
                format!("reward {reward:.2}, pass rate {pass_rate:.2}")
            }
            (Some(reward), None) => format!("pass rate {reward:.2}"),
            (None, _) => "no group without a hint".to_owned(),
        };
        if let Some(HintMetrics { hinted_groups, hinted_reward: Some(reward), .. }) = self.hints {
            summary += &format!(", reward {reward:.2} in {hinted_groups} hinted groups");
        }
        summary += &format!(", {} of {} groups mixed", self.mixed_groups, self.groups);
        if self.has_tools || self.tool_calls > 0.0 {
            summary += &format!(", {:.1} calls", self.tool_calls);
        }
        if self.out_of_tokens > 0.0 {
            summary += &format!(", {:.0}% out of tokens", 100.0 * self.out_of_tokens);
        }
        summary
    }

    /// An error that names the rewards as the cause of a gradient that is not finite. `None` if the
    /// rewards are too close together to be the cause.
    pub(super) fn overflow(&self) -> Option<anyhow::Error> {
        let spread = self.highest_reward? - self.lowest_reward?;
        (spread > HUGE_REWARD_SPREAD).then(|| {
            let message =
                format!("the gradient overflows, as this step's rewards lie {spread:.1e} apart");
            failure(message, "bound what the reward function returns")
        })
    }
}

fn tool_results<'a>(segments: &[&'a Segment]) -> Vec<&'a ToolResult> {
    let mut results = Vec::new();
    for segment in segments {
        for message in &segment.conversation.messages {
            if let Message::Tool(result) = message {
                results.push(result);
            }
        }
    }
    results
}

/// The number of turns of which the model wrote at least a part.
fn sampled_turns(segment: &Segment) -> usize {
    segment.tokens.spans().filter(|(role, _)| role.is_trained()).count()
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let values: Vec<f64> = values.collect();
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// The sum, over all sampled tokens, of how many steps old the adapter that sampled the token is.
fn total_token_age(episodes: &[&Rewarded], step: u64) -> f64 {
    let newest_version = step - 1;
    let runs = episodes.iter().flat_map(|rewarded| rewarded.episode.versions.runs());
    runs.map(|(version, tokens)| (newest_version - version) as f64 * *tokens as f64).sum()
}

/// The means of `reward/FUNCTION`, `env/NAME` and `logged/NAME`.
fn named_means(episodes: &[&Rewarded]) -> BTreeMap<String, f64> {
    let mut values_by_key: BTreeMap<String, Vec<f64>> = BTreeMap::new();
    let mut add = |key: String, value: f64| values_by_key.entry(key).or_default().push(value);

    for rewarded in episodes {
        let outcome = &rewarded.episode.outcome;
        for (function, part) in &outcome.reward_parts {
            add(format!("reward/{function}"), *part);
        }
        if let Some(name) = outcome.info.get("env").and_then(Value::as_str) {
            add(format!("env/{name}"), rewarded.reward);
        }
        let logged = outcome.info.get("logged").and_then(Value::as_object);
        for (name, value) in logged.into_iter().flatten() {
            if let Some(value) = value.as_f64() {
                add(format!("logged/{name}"), value);
            }
        }
    }

    let means =
        values_by_key.into_iter().map(|(key, values)| Some((key, mean(values.into_iter())?)));
    means.flatten().collect()
}
