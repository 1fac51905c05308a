//! The time limit of a submission.

use std::time::{Duration, Instant};

const MIN_RESERVE: Duration = Duration::from_secs(3);
const MAX_RESERVE: Duration = Duration::from_secs(60);

/// The time by which `submit` must have ended.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    end: Instant,
    /// The time before `end` that is kept for shutting down: a twentieth of the time limit, but from
    /// 3 to 60 seconds.
    reserve: Duration,
}

impl Deadline {
    /// The deadline of a time `limit`, of which `spent` has gone already.
    pub fn new(limit: Duration, spent: Duration) -> Self {
        let reserve = (limit / 20).clamp(MIN_RESERVE, MAX_RESERVE);
        Self { end: Instant::now() + limit.saturating_sub(spent), reserve }
    }

    /// The time left until the episodes that are under way are cancelled.
    pub fn until_stop(&self) -> Duration {
        self.until(0.0)
    }

    /// The time left until `share` of the reserve for shutting down has gone.
    pub fn until(&self, share: f64) -> Duration {
        let left = self.end.saturating_duration_since(Instant::now());
        left.saturating_sub(self.reserve.mul_f64(1.0 - share))
    }
}
