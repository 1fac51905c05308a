//! Change-point detection: finds the step at which a noisy metric changed for the worse.

/// How many of the latest points are searched for a change.
const WINDOW: usize = 200;
/// The points after a possible change are compared with up to this many points before it.
const MAX_BASELINE: usize = 50;
const MIN_BASELINE: usize = 4;
/// A change must amount to this many standard errors. The test is repeated at every step, so the
/// usual threshold of 2 or 3 would soon be met by chance.
const MIN_T_STATISTIC: f64 = 5.0;

/// The direction in which a metric gets worse.
#[derive(Clone, Copy)]
pub(crate) enum Worse {
    Higher,
    Lower,
}

pub(crate) struct Point {
    pub(crate) step: u64,
    pub(crate) value: f64,
}

/// The history of one metric.
#[derive(Default)]
pub(crate) struct Series(Vec<Point>);

pub(crate) struct Change {
    /// The first step at which the metric was worse.
    pub(crate) since: u64,
    /// The metric's mean before the change.
    pub(crate) before: f64,
    /// The metric's mean over the latest steps.
    pub(crate) now: f64,
}

/// A metric's mean from the step `since` to the latest step.
pub(crate) struct RecentMean {
    pub(crate) since: u64,
    pub(crate) mean: f64,
}

impl Series {
    pub(crate) fn push(&mut self, step: u64, value: f64) {
        self.0.push(Point { step, value });
    }

    pub(crate) fn points(&self) -> &[Point] {
        &self.0
    }

    /// The likeliest change for the worse that has lasted at least `min_steps`, if it stands out
    /// from the noise.
    pub(crate) fn change(&self, worse: Worse, min_steps: usize) -> Option<Change> {
        let points = &self.0[self.0.len().saturating_sub(WINDOW)..];
        // In `values`, higher is always worse.
        let sign = match worse {
            Worse::Higher => 1.0,
            Worse::Lower => -1.0,
        };
        let values: Vec<f64> = points.iter().map(|point| sign * point.value).collect();
        let baseline_before = |index: usize| &values[index.saturating_sub(MAX_BASELINE)..index];

        // Split the values where the two parts differ most significantly.
        let last_split = values.len().checked_sub(min_steps)?;
        let (mut split, significance) = (MIN_BASELINE..=last_split)
            .map(|split| (split, t_statistic(baseline_before(split), &values[split..])))
            .max_by(|(_, a), (_, b)| a.total_cmp(b))?;
        if significance < MIN_T_STATISTIC {
            return None;
        }

        // The best split of a gradual change lies in its middle, so walk back to where it began.
        let is_already_worse = |index: usize| {
            let baseline = baseline_before(index);
            let standard_deviation = (squared_deviations(baseline) / baseline.len() as f64).sqrt();
            values[index] - mean(baseline) > 1.5 * standard_deviation
        };
        while split > MIN_BASELINE && is_already_worse(split - 1) {
            split -= 1;
        }

        Some(Change {
            since: points[split].step,
            before: sign * mean(baseline_before(split)),
            now: sign * mean(&values[last_split..]),
        })
    }

    /// The mean of the latest `count` points, or `None` if there are fewer.
    pub(crate) fn recent(&self, count: usize) -> Option<RecentMean> {
        let points = &self.0[self.0.len().checked_sub(count)?..];
        let sum: f64 = points.iter().map(|point| point.value).sum();
        Some(RecentMean { since: points[0].step, mean: sum / count as f64 })
    }
}

/// Student's two-sample t statistic, which is positive if `after` has the higher mean.
fn t_statistic(before: &[f64], after: &[f64]) -> f64 {
    let count_before = before.len() as f64;
    let count_after = after.len() as f64;
    let pooled_variance = (squared_deviations(before) + squared_deviations(after))
        / (count_before + count_after - 2.0);
    let standard_error = (pooled_variance * (1.0 / count_before + 1.0 / count_after)).sqrt();

    // Constant series have no standard error. With this floor, a difference that is due to rounding
    // stays insignificant, while any real difference is highly significant.
    let rounding_error = 1e-12 * mean(before).abs().max(mean(after).abs()) + f64::MIN_POSITIVE;
    (mean(after) - mean(before)) / standard_error.max(rounding_error)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The sum of the squared deviations from the mean.
fn squared_deviations(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum()
}
