use arc_data::files::failure;
use std::collections::BTreeMap;

use arc_data::traces::Message;
use arc_rollout::{Ending, TOOL_ERROR_KINDS, Trajectory, tool_error_kind};
use serde::Serialize;
use serde_json::Value;

use super::groups::{Groups, Rewarded};

/// Over all of a step's episodes, those of skipped groups too.
#[derive(Serialize)]
pub(super) struct GroupMetrics {
    pub(super) reward: f64,
    /// Of single episodes.
    lowest_reward: Option<f64>,
    highest_reward: Option<f64>,
    /// The share that was solved, where rewards have a scale of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) pass_rate: Option<f64>,
    shaping: f64,
    pub(super) groups: usize,
    pub(super) mixed_groups: usize,
    pub(super) episodes: usize,
    failed_episodes: usize,
    episode_tokens: f64,
    sampled_tokens: usize,
    turn_tokens: f64,
    /// In steps: the age of the oldest group, and the mean age of the adapter that sampled a token.
    staleness: u64,
    mean_staleness: f64,
    /// The mean surprise of a sampled token, whose expectation is the policy's entropy.
    entropy: f64,
    /// Whether any prompt offers tools.
    has_tools: bool,
    tool_calls: f64,
    tool_errors: f64,
    out_of_tokens: f64,
    out_of_calls: f64,
    /// `tool_errors/KIND`. And `reward/FUNCTION`, `env/NAME` and `logged/NAME`, each over the episodes that have it.
    #[serde(flatten)]
    named: BTreeMap<String, f64>,
}

impl GroupMetrics {
    pub(super) fn of(groups: &Groups, step: u64) -> Self {
        let all: Vec<&Rewarded> = groups.all.iter().flat_map(|group| &group.episodes).collect();
        let mean = |sum: f64| sum / all.len().max(1) as f64;
        let segments = || all.iter().flat_map(|each| &each.episode.segments);
        let results = || {
            segments().flat_map(|each| &each.conversation.messages).filter_map(|message| {
                match message {
                    Message::Tool(result) => Some(result),
                    _ => None,
                }
            })
        };
        let ended = |how| mean(all.iter().filter(|each| each.episode.ending == how).count() as f64);
        let logprobs = || segments().flat_map(|each| &each.sampler_logprobs);
        let sampled_tokens = logprobs().count();
        let turns: usize = segments()
            .map(|each| each.conversation.turns().count() - each.conversation.given_turns())
            .sum();
        let runs = all.iter().flat_map(|each| each.episode.versions.runs());
        let ages = runs.map(|(version, tokens)| (step - 1 - version) as f64 * *tokens as f64);
        let mut named = named_means(&all);
        for kind in TOOL_ERROR_KINDS {
            let count = results().filter(|result| tool_error_kind(result) == Some(kind)).count();
            named.insert(format!("tool_errors/{kind}"), mean(count as f64));
        }
        Self {
            reward: mean(all.iter().map(|each| each.reward).sum()),
            lowest_reward: all.iter().map(|each| each.reward).reduce(f64::min),
            highest_reward: all.iter().map(|each| each.reward).reduce(f64::max),
            pass_rate: all.iter().any(|each| each.episode.outcome.passed.is_some()).then(|| {
                mean(all.iter().filter(|each| each.episode.outcome.is_solved()).count() as f64)
            }),
            shaping: mean(all.iter().map(|each| each.shaping).sum()),
            groups: groups.all.len(),
            mixed_groups: groups.mixed().count(),
            episodes: all.len(),
            failed_episodes: groups.all.iter().map(|group| group.failed).sum(),
            episode_tokens: mean(segments().map(|each| each.tokens.len()).sum::<usize>() as f64),
            sampled_tokens,
            turn_tokens: sampled_tokens as f64 / turns.max(1) as f64,
            staleness: groups.all.iter().map(|group| step - group.since).max().unwrap_or(0),
            mean_staleness: ages.sum::<f64>() / sampled_tokens.max(1) as f64,
            entropy: logprobs().map(|x| -f64::from(*x)).sum::<f64>() / sampled_tokens.max(1) as f64,
            has_tools: segments().any(|each| !each.conversation.tools.is_empty()),
            tool_calls: mean(results().count() as f64),
            tool_errors: mean(results().filter(|result| result.is_error).count() as f64),
            out_of_tokens: ended(Ending::OutOfTokens),
            out_of_calls: ended(Ending::OutOfCalls),
            named,
        }
    }

    pub(super) fn summary(&self) -> String {
        let Self { reward, mixed_groups, groups, .. } = self;
        let reward = match self.pass_rate {
            Some(share) => format!("reward {reward:.2}, pass rate {share:.2}"),
            None => format!("pass rate {reward:.2}"),
        };
        let mut summary = format!("{reward}, {mixed_groups} of {groups} groups mixed");
        if self.has_tools || self.tool_calls > 0.0 {
            summary += &format!(", {:.1} calls", self.tool_calls);
        }
        if self.out_of_tokens > 0.0 {
            summary += &format!(", {:.0}% out of tokens", 100.0 * self.out_of_tokens);
        }
        summary
    }

    /// Names rewards as the cause of a gradient that is not finite, if they are large enough for that.
    pub(super) fn overflow(&self) -> Option<anyhow::Error> {
        const HUGE: f64 = 1e10;
        let spread = self.highest_reward? - self.lowest_reward?;
        (spread > HUGE).then(|| {
            let message =
                format!("the gradient overflows, as this step's rewards lie {spread:.1e} apart");
            failure(message, "bound what the reward function returns")
        })
    }
}

fn named_means(episodes: &[&Rewarded]) -> BTreeMap<String, f64> {
    let mut values: BTreeMap<String, Vec<f64>> = BTreeMap::new();
    let mut add = |key: String, value: f64| values.entry(key).or_default().push(value);
    for Rewarded { episode: Trajectory { outcome, .. }, reward, .. } in episodes {
        outcome.reward_parts.iter().for_each(|(name, part)| add(format!("reward/{name}"), *part));
        if let Some(name) = outcome.info.get("env").and_then(Value::as_str) {
            add(format!("env/{name}"), *reward);
        }
        for (name, value) in
            outcome.info.get("logged").and_then(Value::as_object).into_iter().flatten()
        {
            value.as_f64().into_iter().for_each(|value| add(format!("logged/{name}"), value));
        }
    }
    values.into_iter().map(|(key, all)| (key, all.iter().sum::<f64>() / all.len() as f64)).collect()
}
