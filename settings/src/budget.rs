//! The token budget of an episode, which follows from `[episode]` and the model's context length.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_rollout::{Budget, Segmenting};

use crate::config::Config;

/// The default length of a context, for a model that has at least this many positions.
const DEFAULT_CONTEXT_TOKENS: usize = 32_768;
/// The default length of an episode with summaries, as a multiple of `episode.context_tokens`.
const DEFAULT_CONTEXTS: usize = 4;

impl Config {
    /// The limits on one context of an episode, for a model whose context length is `positions`.
    pub fn budget(&self, positions: usize) -> Result<Budget> {
        // Without summaries, the whole episode is one context.
        let context_tokens = self.episode.context_tokens.or(self.episode.max_tokens);
        let context_key = if self.episode.context_tokens.is_some() {
            "episode.context_tokens"
        } else {
            "episode.max_tokens"
        };
        check_fits_model(context_key, context_tokens, positions)?;
        check_fits_model("sft.max_tokens", self.sft.max_tokens, positions)?;

        let max_tokens = context_tokens.unwrap_or(positions.min(DEFAULT_CONTEXT_TOKENS));
        let answer_tokens = self.episode.answer_tokens.unwrap_or(max_tokens.div_ceil(8));
        if answer_tokens >= max_tokens {
            let message = format!(
                "`episode.answer_tokens` leaves nothing of the episode's {max_tokens} tokens"
            );
            return Err(bad_input(message, format!("lower it, or raise `{context_key}`")));
        }
        Ok(Budget { max_tokens, answer_tokens, max_calls: self.episode.max_calls })
    }

    /// How an episode is split into segments. A segment is one context, and a new segment begins
    /// after a summary or with the next persona.
    pub fn segmenting(&self) -> Segmenting<'_> {
        let episode_tokens = self.episode.context_tokens.map(|context_tokens| {
            self.episode.max_tokens.unwrap_or(DEFAULT_CONTEXTS * context_tokens)
        });
        Segmenting { episode_tokens, personas: &self.harness.personas }
    }

    /// Whether an episode can have more than one segment.
    pub fn has_segments(&self) -> bool {
        self.episode.context_tokens.is_some() || self.harness.personas.len() > 1
    }
}

fn check_fits_model(key: &str, tokens: Option<usize>, positions: usize) -> Result<()> {
    if tokens.is_some_and(|tokens| tokens > positions) {
        let message = format!("`{key}` is more than the model's {positions} positions");
        return Err(bad_input(message, "lower it, or extend the context length with `model.yarn`"));
    }
    Ok(())
}
