use std::collections::BTreeMap;

use arc_rollout::Ending;
use arc_traces::Message;
use serde::Serialize;

use super::groups::{Groups, Rewarded};

/// Over all of a step's episodes, those of skipped groups too.
#[derive(Serialize)]
pub(super) struct GroupMetrics {
    pub(super) reward: f64,
    shaping: f64,
    pub(super) groups: usize,
    pub(super) mixed_groups: usize,
    pub(super) episodes: usize,
    failed_episodes: usize,
    episode_tokens: f64,
    sampled_tokens: usize,
    /// The mean surprise of a sampled token, whose expectation is the policy's entropy.
    entropy: f64,
    tool_calls: f64,
    tool_errors: f64,
    out_of_tokens: f64,
    out_of_calls: f64,
    /// The mean of each named part, as `reward/NAME`.
    #[serde(flatten)]
    reward_parts: BTreeMap<String, f64>,
}

impl GroupMetrics {
    pub(super) fn of(groups: &Groups) -> Self {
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
        let (sampled_tokens, mut reward_parts) = (logprobs().count(), BTreeMap::new());
        for (name, part) in all.iter().flat_map(|each| &each.episode.outcome.reward_parts) {
            *reward_parts.entry(format!("reward/{name}")).or_default() += mean(*part);
        }
        Self {
            reward: mean(all.iter().map(|each| each.reward).sum()),
            shaping: mean(all.iter().map(|each| each.shaping).sum()),
            groups: groups.all.len(),
            mixed_groups: groups.mixed().count(),
            episodes: all.len(),
            failed_episodes: groups.failed,
            episode_tokens: mean(segments().map(|each| each.tokens.len()).sum::<usize>() as f64),
            sampled_tokens,
            entropy: logprobs().map(|x| -f64::from(*x)).sum::<f64>() / sampled_tokens.max(1) as f64,
            tool_calls: mean(results().count() as f64),
            tool_errors: mean(results().filter(|result| result.is_error).count() as f64),
            out_of_tokens: ended(Ending::OutOfTokens),
            out_of_calls: ended(Ending::OutOfCalls),
            reward_parts,
        }
    }

    pub(super) fn summary(&self) -> String {
        let Self { reward, mixed_groups, groups, .. } = self;
        format!("pass rate {reward:.2}, {mixed_groups} of {groups} groups mixed")
    }
}
