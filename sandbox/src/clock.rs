//! The time that a call is charged for: what it computes or sleeps, and not what it waits for a
//! core. So a busy machine changes no result.

use std::time::{Duration, Instant};

/// A sleep is seen only at each look, so a late look charges no more than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub(crate) struct Clock {
    stat: String,
    /// At the last look.
    cpu: Duration,
    looked: Instant,
    charged: Duration,
}

impl Clock {
    pub(crate) fn start(pid: i32) -> Self {
        let stat = format!("/proc/{pid}/stat");
        let cpu = read(&stat).map_or(Duration::ZERO, |(cpu, _)| cpu);
        Self { stat, cpu, looked: Instant::now(), charged: Duration::ZERO }
    }

    /// The same without a last sleep, for a process that has just replied and now waits for us.
    pub(crate) fn finish(mut self) -> Duration {
        self.looked = Instant::now();
        self.charged()
    }

    /// It must be asked often.
    pub(crate) fn charged(&mut self) -> Duration {
        let (cpu, is_runnable) = read(&self.stat).unwrap_or((self.cpu, false));
        let slept =
            if is_runnable { Duration::ZERO } else { self.looked.elapsed().min(LONGEST_SLEEP) };
        self.charged += cpu.saturating_sub(self.cpu).max(slept);
        (self.cpu, self.looked) = (cpu, Instant::now());
        self.charged
    }
}

/// A process's CPU time, and whether it wants a core or the disk.
fn read(stat: &str) -> Option<(Duration, bool)> {
    let text = std::fs::read(stat).ok()?;
    // Its name stands in brackets, and may hold anything.
    let after_name = text.rsplit(|&byte| byte == b')').next()?;
    let fields: Vec<&str> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
    let ticks = |at: usize| fields.get(at)?.parse::<u64>().ok();
    let seconds = (ticks(11)? + ticks(12)?) as f64 / rustix::param::clock_ticks_per_second() as f64;
    Some((Duration::from_secs_f64(seconds), matches!(fields[0], "R" | "D")))
}
