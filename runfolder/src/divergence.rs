//! Detects a divergence of SFT: a loss that has risen far above all its recent values, and has
//! stayed there.

/// A rise is measured against a baseline: the losses of the steps just before it.
const MAX_BASELINE_STEPS: usize = 50;
const MIN_BASELINE_STEPS: usize = 3;

/// A loss is high if it exceeds both the baseline's maximum and
/// `MEDIAN_FACTOR * median + MARGIN_NATS`.
const MEDIAN_FACTOR: f64 = 2.0;
const MARGIN_NATS: f64 = 0.5;

/// A spike may pass by itself, so the stage goes on until a rise has lasted this many steps.
const PATIENCE: usize = 20;
/// The same at the stage's last step. A shorter rise may come from a few hard batches.
const PATIENCE_AT_END: usize = 5;

pub struct Divergence {
    /// The first step whose loss was high.
    pub since: u64,
    /// For how many steps the loss has been high.
    high_steps: usize,
    /// The median loss before the rise.
    pub before: f64,
    /// The latest loss.
    pub now: f64,
}

impl Divergence {
    /// The longest rise that lasts to the end of `losses`, which holds each step with its loss.
    pub(crate) fn find(losses: &[(u64, f64)]) -> Option<Self> {
        let earliest_start = losses.len().saturating_sub(PATIENCE).max(MIN_BASELINE_STEPS);
        (earliest_start..losses.len()).find_map(|start| Self::starting_at(losses, start))
    }

    /// The rise from the index `start` on, if every loss from there to the end is high.
    fn starting_at(losses: &[(u64, f64)], start: usize) -> Option<Self> {
        let baseline = &losses[start.saturating_sub(MAX_BASELINE_STEPS)..start];
        let mut sorted: Vec<f64> = baseline.iter().map(|(_, loss)| *loss).collect();
        sorted.sort_by(f64::total_cmp);
        let median = sorted[sorted.len() / 2];
        let maximum = *sorted.last()?;
        let threshold = (MEDIAN_FACTOR * median + MARGIN_NATS).max(maximum);

        let rise = &losses[start..];
        let &(since, _) = rise.first()?;
        let &(_, now) = rise.last()?;
        let stays_high = rise.iter().all(|(_, loss)| *loss > threshold);
        stays_high.then_some(Self { since, high_steps: rise.len(), before: median, now })
    }

    /// Whether the rise has lasted too long to be a passing spike.
    pub fn is_certain(&self, is_last_step: bool) -> bool {
        let patience = if is_last_step { PATIENCE_AT_END } else { PATIENCE };
        self.high_steps >= patience
    }

    /// The newest of `checkpoints` from before the rise. A step's loss is measured on the adapter
    /// that the previous step left, so the checkpoint just before `since` is already affected.
    pub fn last_sound(&self, checkpoints: &[u64]) -> Option<u64> {
        checkpoints.iter().copied().rfind(|step| step + 1 < self.since)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::Divergence;

    #[test]
    fn a_lasting_rise_is_dated_and_the_checkpoint_before_it_is_sound() {
        let loss_at = |step| if step > 100 { 4.4 } else { 0.4 };
        let losses: Vec<_> = (1..=120).map(|step| (step, loss_at(step))).collect();
        assert!(Divergence::find(&losses[..100]).is_none());

        let short_rise = Divergence::find(&losses[..106]).unwrap();
        assert!(!short_rise.is_certain(false));
        assert!(short_rise.is_certain(true));

        let long_rise = Divergence::find(&losses).unwrap();
        assert!(long_rise.is_certain(false));
        assert_eq!(long_rise.since, 101);
        assert_eq!(long_rise.last_sound(&[90, 99, 100, 110]), Some(99));
    }

    #[test]
    fn batches_of_one_easy_or_hard_sample_are_no_divergence() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut draw_loss = || {
            let easy_loss = random.random_range(0.05..0.1);
            let is_hard = random.random_bool(0.4);
            if is_hard { 50.0 * easy_loss } else { easy_loss }
        };
        let losses: Vec<_> = (1..=5000).map(|step| (step, draw_loss())).collect();

        for end in 50..losses.len() {
            assert!(Divergence::find(&losses[..end]).is_none_or(|rise| !rise.is_certain(true)));
        }
    }
}
