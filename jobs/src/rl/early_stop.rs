use super::metrics::GroupMetrics;

/// The latest steps in a row that gave nothing to learn. Once the adapter has learnt something,
/// success in every episode is no reason to stop.
#[derive(Default)]
pub(super) struct EarlyStop {
    pub(super) steps: u64,
    episodes: usize,
    has_successes: bool,
}

impl EarlyStop {
    pub(super) fn observe(&mut self, played: &GroupMetrics, updates: u64) {
        let has_successes = played.reward > 0.0 || played.pass_rate > Some(0.0);
        if played.mixed_groups > 0 || (has_successes && updates > 0) {
            *self = Self::default();
        } else {
            self.steps += 1;
            self.episodes += played.episodes;
            self.has_successes |= has_successes;
        }
    }

    pub(super) fn reason(&self) -> String {
        let (finding, remedy) = if self.has_successes {
            (
                "had the same reward as the rest of its group",
                "use tasks that the model sometimes fails",
            )
        } else {
            (
                "failed",
                "a cold start is the remedy: run `sft` on a teacher's solutions of such tasks",
            )
        };
        let count = self.episodes;
        format!(
            "there is nothing to reinforce: each of the last {count} episodes {finding}\nhint: {remedy}"
        )
    }
}
