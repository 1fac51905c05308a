use std::time::{Duration, Instant};

/// The time by which `submit` must have ended. Its last twentieth, but from 3 to 60 seconds, is
/// kept for ending.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    end: Instant,
    reserve: Duration,
}

impl Deadline {
    /// `spent` of the time has gone already.
    pub fn new(time: Duration, spent: Duration) -> Self {
        let reserve = (time / 20).clamp(Duration::from_secs(3), Duration::from_secs(60));
        Self { end: Instant::now() + time.saturating_sub(spent), reserve }
    }

    /// Until the episodes that are under way are given up.
    pub fn until_stop(&self) -> Duration {
        self.until(0.0)
    }

    /// Until that share of the time for ending has gone.
    pub fn until(&self, share: f64) -> Duration {
        let left = self.end.saturating_duration_since(Instant::now());
        left.saturating_sub(self.reserve.mul_f64(1.0 - share))
    }
}
