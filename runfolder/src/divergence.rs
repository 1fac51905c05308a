//! Finds where SFT's loss has risen far above all that it recently was, and stayed there.

/// A rise is measured against up to so many steps before it, and needs at least `LEAST_BASELINE`.
const BASELINE: usize = 50;
const LEAST_BASELINE: usize = 3;
/// Each loss of a rise is above so many times their median, plus so many nats.
const FACTOR: f64 = 2.0;
const NATS: f64 = 0.5;
/// A spike may pass by itself, so the stage goes on until one has lasted this long.
const PATIENCE: usize = 20;
/// At the stage's end, a shorter one is the chance of the last batches.
const LEAST_AT_END: usize = 5;

pub struct Divergence {
    /// The first step whose loss was high.
    pub since: u64,
    steps: usize,
    pub before: f64,
    pub now: f64,
}

impl Divergence {
    /// The longest rise that lasts to the end of these steps and their losses.
    pub(crate) fn find(losses: &[(u64, f64)]) -> Option<Self> {
        let mut starts = losses.len().saturating_sub(PATIENCE).max(LEAST_BASELINE)..losses.len();
        starts.find_map(|start| {
            let baseline = &losses[start.saturating_sub(BASELINE)..start];
            let mut baseline: Vec<f64> = baseline.iter().map(|(_, loss)| *loss).collect();
            baseline.sort_by(f64::total_cmp);
            let before = baseline[baseline.len() / 2];
            let bound = (FACTOR * before + NATS).max(*baseline.last()?);
            let rise = &losses[start..];
            let now = rise.last()?.1;
            let is_high = rise.iter().all(|(_, loss)| *loss > bound);
            is_high.then_some(Self { since: rise[0].0, steps: rise.len(), before, now })
        })
    }

    pub fn is_certain(&self, is_last_step: bool) -> bool {
        self.steps >= if is_last_step { LEAST_AT_END } else { PATIENCE }
    }

    /// The newest of those checkpoints from before the rise. A step's loss is that of the adapter
    /// which the step before it left.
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
        let loss = |step| if step > 100 { 4.4 } else { 0.4 };
        let losses: Vec<_> = (1..=120).map(|step| (step, loss(step))).collect();
        assert!(Divergence::find(&losses[..100]).is_none());
        let early = Divergence::find(&losses[..106]).unwrap();
        assert!(!early.is_certain(false) && early.is_certain(true));
        let found = Divergence::find(&losses).unwrap();
        assert!(found.is_certain(false));
        assert_eq!((found.since, found.last_sound(&[90, 99, 100, 110])), (101, Some(99)));
    }

    #[test]
    fn batches_of_one_easy_or_hard_sample_are_no_divergence() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut loss =
            || random.random_range(0.05..0.1) * if random.random_bool(0.4) { 50.0 } else { 1.0 };
        let losses: Vec<_> = (1..=5000).map(|step| (step, loss())).collect();
        for end in 50..losses.len() {
            assert!(Divergence::find(&losses[..end]).is_none_or(|found| !found.is_certain(true)));
        }
    }
}
