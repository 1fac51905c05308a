//! Finds where a noisy series of a metric has changed for the worse.

/// How many of the latest steps are looked at, and how many before a change it is measured against.
const WINDOW: usize = 200;
const BASELINE: usize = 50;
const LEAST_BASELINE: usize = 4;
/// A change must be so many standard errors. Every step has a new look, so 2 or 3 would soon be met
/// by chance.
const LEAST_T: f64 = 5.0;

#[derive(Clone, Copy)]
pub(crate) enum Worse {
    Higher,
    Lower,
}

/// A metric's steps and values.
#[derive(Default)]
pub(crate) struct Series(pub(crate) Vec<(u64, f64)>);

pub(crate) struct Change {
    /// The first step that was worse.
    pub(crate) since: u64,
    pub(crate) before: f64,
    /// The mean of the last steps.
    pub(crate) now: f64,
}

impl Series {
    /// The likeliest change that has lasted at least `lasting` steps, if it stands out from the noise.
    pub(crate) fn change(&self, worse: Worse, lasting: usize) -> Option<Change> {
        let points = &self.0[self.0.len().saturating_sub(WINDOW)..];
        let sign = if matches!(worse, Worse::Higher) { 1.0 } else { -1.0 };
        let values: Vec<f64> = points.iter().map(|(_, value)| sign * value).collect();
        let parts = |at: usize| [&values[at.saturating_sub(BASELINE)..at], &values[at..]];
        let splits = LEAST_BASELINE..=values.len().checked_sub(lasting)?;
        let (mut at, t) =
            splits.map(|at| (at, t_of(parts(at)))).max_by(|a, b| a.1.total_cmp(&b.1))?;
        if t < LEAST_T {
            return None;
        }
        // The best split of a gradual change lies within it.
        let is_worse = |at: usize| {
            let (earlier, latest) = (parts(at - 1)[0], values[at - 1]);
            latest - mean(earlier) > 1.5 * (squares(earlier) / earlier.len() as f64).sqrt()
        };
        while at > LEAST_BASELINE && is_worse(at) {
            at -= 1;
        }
        let [before, now] = [parts(at)[0], &values[values.len() - lasting..]].map(mean);
        Some(Change { since: points[at].0, before: sign * before, now: sign * now })
    }

    /// The first of the last `count` steps, and their mean.
    pub(crate) fn latest(&self, count: usize) -> Option<(u64, f64)> {
        let points = &self.0[self.0.len().checked_sub(count)?..];
        Some((points[0].0, points.iter().map(|(_, value)| value).sum::<f64>() / count as f64))
    }
}

/// Student's t for the rise from the first to the second.
fn t_of([before, after]: [&[f64]; 2]) -> f64 {
    let [n, m] = [before, after].map(|values| values.len() as f64);
    let variance = (squares(before) + squares(after)) / (n + m - 2.0);
    // Two constant series differ by their rounding alone, or else by any number of errors.
    let rounding = 1e-12 * mean(before).abs().max(mean(after).abs()) + f64::MIN_POSITIVE;
    (mean(after) - mean(before)) / (variance * (1.0 / n + 1.0 / m)).sqrt().max(rounding)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn squares(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum()
}
