//! Formats the numbers that several commands print.

use arc_jobs::curation::Spread;

/// For example, "3 of 4 (75.0%)".
pub(crate) fn share(part: usize, whole: usize) -> String {
    let fraction = part as f64 / whole.max(1) as f64;
    format!("{part} of {whole} ({})", percent(fraction))
}

/// The median, the 90th percentile and the range, or `None` if there are no values.
pub(crate) fn spread(values: &Spread) -> Option<String> {
    let min = values.quantile(0.0)?;
    let median = values.quantile(0.5)?;
    let p90 = values.quantile(0.9)?;
    let max = values.quantile(1.0)?;
    Some(format!("median {median}, 90th percentile {p90}, from {min} to {max}"))
}

pub(crate) fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

/// A confidence interval, such as "12.5 to 40.0%".
pub(crate) fn interval([low, high]: [f64; 2]) -> String {
    format!("{:.1} to {}", 100.0 * low, percent(high))
}

pub(crate) const GIB: f64 = (1 << 30) as f64;

pub(crate) fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / GIB)
}
