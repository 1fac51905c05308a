//! Learns how long contexts grow, and from that forecasts how much of a KV cache they will fill.
//!
//! The estimate is a life table. Growth beyond the prompt is divided into bins, and each bin has
//! the share of the contexts that reached the bin and ended in it. Contexts that are still growing
//! count for the bins that they have passed. Without them the estimate would be too low, because
//! short episodes finish first.

/// The number of bins into which the longest possible growth is divided.
const BINS: usize = 64;
/// The weight of the prior, in contexts. Under the prior, all lengths are equally likely.
const PRIOR_WEIGHT: f64 = 1.0;
/// Each context that ends multiplies the weight of the earlier ones by this, because lengths change
/// as the policy learns.
const DECAY: f64 = 1.0 - 1.0 / 512.0;

/// A context that is still growing.
#[derive(Clone, Copy, Default)]
pub(super) struct Growing {
    pub(super) prompt_tokens: usize,
    /// The tokens after the prompt.
    pub(super) grown_tokens: usize,
}

/// What has been seen of the contexts that have ended.
pub(super) struct LengthHistory {
    /// The longest possible context.
    max_tokens: usize,
    /// For each bin, the weight of the contexts that have ended in that bin.
    ended: [f64; BINS],
    /// The weighted sum of their prompts' lengths.
    prompt_tokens: f64,
}

/// The chances that contexts go on growing.
pub(super) struct Forecast {
    max_tokens: usize,
    /// For each bin, the chance that a context which has reached the bin also reaches the next.
    survival: [f64; BINS],
}

impl LengthHistory {
    pub(super) fn new(max_tokens: usize) -> Self {
        Self { max_tokens, ended: [0.0; BINS], prompt_tokens: 0.0 }
    }

    pub(super) fn add_ended(&mut self, context: Growing) {
        for weight in &mut self.ended {
            *weight *= DECAY;
        }
        self.ended[bin_of(context, self.max_tokens)] += 1.0;
        self.prompt_tokens = DECAY * self.prompt_tokens + context.prompt_tokens as f64;
    }

    /// The mean length of a prompt, or 0 before any context has ended.
    pub(super) fn typical_prompt(&self) -> usize {
        let contexts: f64 = self.ended.iter().sum();
        (self.prompt_tokens / contexts.max(1.0)) as usize
    }

    pub(super) fn forecast(&self, running: impl Iterator<Item = Growing>) -> Forecast {
        let mut running_in_bin = [0.0; BINS];
        for context in running {
            running_in_bin[bin_of(context, self.max_tokens)] += 1.0;
        }

        let mut survival = [0.0; BINS];
        let mut passed = 0.0;
        for bin in (0..BINS).rev() {
            let prior_survival = 1.0 - 1.0 / (BINS - bin) as f64;
            survival[bin] = (passed + PRIOR_WEIGHT * prior_survival)
                / (passed + self.ended[bin] + PRIOR_WEIGHT);
            passed += self.ended[bin] + running_in_bin[bin];
        }
        Forecast { max_tokens: self.max_tokens, survival }
    }
}

impl Forecast {
    /// The most tokens that `groups` are expected to hold together at any later time, if all their
    /// contexts grow at the same pace. The contexts of one group share their prompt.
    pub(super) fn peak_tokens(&self, groups: &[Vec<Growing>]) -> f64 {
        let mut expected = [0.0; BINS];
        for group in groups {
            let mut survivors = [0.0; BINS];
            for &context in group {
                for (later, (chance, grown_tokens)) in self.future_of(context).enumerate() {
                    survivors[later] += chance;
                    expected[later] += chance * grown_tokens as f64;
                }
            }

            let prompt_tokens = group.iter().map(|context| context.prompt_tokens).max();
            for (tokens, survivors) in expected.iter_mut().zip(survivors) {
                *tokens += survivors.min(1.0) * prompt_tokens.unwrap_or(0) as f64;
            }
        }
        expected.into_iter().fold(0.0, f64::max)
    }

    /// For now, and after each further bin of growth: the chance that `context` is still running,
    /// and its tokens after the prompt if it is.
    fn future_of(&self, context: Growing) -> impl Iterator<Item = (f64, usize)> {
        let room = self.max_tokens.saturating_sub(context.prompt_tokens);
        let lengths = (context.grown_tokens.min(room)..=room).step_by(bin_width(self.max_tokens));
        let survival = &self.survival[bin_of(context, self.max_tokens)..];
        let chances = survival
            .iter()
            .scan(1.0, |chance, survival| Some(std::mem::replace(chance, *chance * survival)));
        chances.zip(lengths)
    }
}

fn bin_width(max_tokens: usize) -> usize {
    max_tokens.div_ceil(BINS).max(1)
}

fn bin_of(context: Growing, max_tokens: usize) -> usize {
    (context.grown_tokens / bin_width(max_tokens)).min(BINS - 1)
}

#[cfg(test)]
mod tests {
    use super::{Growing, LengthHistory};

    const MAX_TOKENS: usize = 6400;

    fn grown(grown_tokens: usize) -> Growing {
        Growing { prompt_tokens: 0, grown_tokens }
    }

    fn history_of(lengths: impl Iterator<Item = usize>) -> LengthHistory {
        let mut history = LengthHistory::new(MAX_TOKENS);
        lengths.for_each(|length| history.add_ended(grown(length)));
        history
    }

    #[test]
    fn without_a_history_a_context_is_expected_to_peak_at_a_quarter_of_the_budget() {
        // With uniform lengths, t * (1 - t / max) is largest at half of the budget.
        let forecast = history_of([].into_iter()).forecast([].into_iter());
        assert!((forecast.peak_tokens(&[vec![grown(0)]]) - 1600.0).abs() < 1.0);
    }

    #[test]
    fn contexts_of_different_ages_peak_together_below_the_sum_of_their_lengths() {
        // All contexts end at 2,000 tokens. The older is gone after 1,000 more.
        let forecast = history_of([2000; 400].into_iter()).forecast([].into_iter());
        let peak = forecast.peak_tokens(&[vec![grown(0)], vec![grown(1000)]]);
        assert!((peak - 3000.0).abs() < 30.0, "{peak}");
    }

    #[test]
    fn a_group_holds_its_prompt_once() {
        let forecast = history_of([500; 400].into_iter()).forecast([].into_iter());
        let context = Growing { prompt_tokens: 3000, grown_tokens: 0 };
        let peak = forecast.peak_tokens(&[vec![context; 4]]);
        assert!((peak - 5000.0).abs() < 20.0, "{peak}");
    }

    #[test]
    fn short_episodes_that_finish_first_do_not_hide_the_long_ones_that_are_running() {
        // Ten have ended at 100 tokens, and thirty have reached 4,000.
        let running = [grown(4000); 30].into_iter();
        let forecast = history_of([100; 10].into_iter()).forecast(running);
        let peak = forecast.peak_tokens(&[vec![grown(0)]]);
        assert!((peak - 0.75 * 4000.0).abs() < 100.0, "{peak}");
    }
}
