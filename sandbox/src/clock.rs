//! Measures the time that counts against a call's timeout.
//!
//! Computing and sleeping count. Waiting for a core does not, so a busy machine changes no result.

use std::time::{Duration, Instant};

/// The most sleep that one reading charges. A reading shows only that the process is asleep at that
/// moment, so a late reading must not charge the whole gap.
const MAX_SLEEP_PER_READING: Duration = Duration::from_millis(100);

/// Indices into the fields of `/proc/PID/stat` that follow the process's name.
const STATE_FIELD: usize = 0;
const USER_TICKS_FIELD: usize = 11;
const SYSTEM_TICKS_FIELD: usize = 12;

pub(crate) struct Clock {
    stat_path: String,
    last_cpu_time: Duration,
    last_reading: Instant,
    charged: Duration,
}

struct Reading {
    cpu_time: Duration,
    /// Whether the process is running, or is waiting for a core or the disk.
    is_runnable: bool,
}

impl Clock {
    pub(crate) fn start(pid: i32) -> Self {
        let stat_path = format!("/proc/{pid}/stat");
        let last_cpu_time = read_stat(&stat_path).map_or(Duration::ZERO, |stat| stat.cpu_time);
        Self { stat_path, last_cpu_time, last_reading: Instant::now(), charged: Duration::ZERO }
    }

    /// Takes a reading, and returns the time charged so far. Call it often, or sleep is missed.
    pub(crate) fn charged(&mut self) -> Duration {
        let unreadable = Reading { cpu_time: self.last_cpu_time, is_runnable: false };
        let reading = read_stat(&self.stat_path).unwrap_or(unreadable);

        let computed = reading.cpu_time.saturating_sub(self.last_cpu_time);
        let slept = if reading.is_runnable {
            Duration::ZERO
        } else {
            self.last_reading.elapsed().min(MAX_SLEEP_PER_READING)
        };
        self.charged += computed.max(slept);

        self.last_cpu_time = reading.cpu_time;
        self.last_reading = Instant::now();
        self.charged
    }

    /// The total for a process that has just replied. The process is now asleep because it waits
    /// for our next request, so this last reading charges no sleep.
    pub(crate) fn finish(mut self) -> Duration {
        self.last_reading = Instant::now();
        self.charged()
    }
}

fn read_stat(path: &str) -> Option<Reading> {
    let stat = std::fs::read(path).ok()?;
    // The process's name stands in parentheses, and may hold any bytes.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let fields: Vec<&str> = str::from_utf8(after_name).ok()?.split_whitespace().collect();

    let user_ticks: u64 = fields.get(USER_TICKS_FIELD)?.parse().ok()?;
    let system_ticks: u64 = fields.get(SYSTEM_TICKS_FIELD)?.parse().ok()?;
    let ticks_per_second = rustix::param::clock_ticks_per_second();
    let seconds = (user_ticks + system_ticks) as f64 / ticks_per_second as f64;

    Some(Reading {
        cpu_time: Duration::from_secs_f64(seconds),
        is_runnable: matches!(fields[STATE_FIELD], "R" | "D"),
    })
}
