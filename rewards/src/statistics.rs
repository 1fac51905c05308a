//! Means over tasks, with 95% confidence intervals. Each task is one observation, because the
//! episodes of a task are correlated.

use serde::Serialize;

/// The normal distribution's 97.5th percentile.
const Z: f64 = 1.959_963_984_540_054;

/// A mean over tasks, and its 95% confidence interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub mean: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// The mean of scores from 0 to 1, with Wilson's interval. Unlike a bootstrap interval,
    /// Wilson's does not shrink to a point when no task is solved. It assumes that each score is 0
    /// or 1, and so is conservative for scores in between.
    pub fn of_scores(scores: &[f64]) -> Self {
        let count = scores.len() as f64;
        let mean = mean(scores);

        let centre = (count * mean + Z * Z / 2.0) / (count + Z * Z);
        let half_width = Z * (count * mean * (1.0 - mean) + Z * Z / 4.0).sqrt() / (count + Z * Z);
        let low = (centre - half_width).clamp(0.0, mean);
        let high = (centre + half_width).clamp(mean, 1.0);
        Self { mean, low, high }
    }

    /// The mean of values on any scale, with the normal interval. For fewer than two values, the
    /// interval is just the mean.
    pub fn of_values(values: &[f64]) -> Self {
        let count = values.len() as f64;
        let mean = mean(values);

        let sum_of_squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let half_width =
            if count > 1.0 { Z * (sum_of_squares / (count - 1.0) / count).sqrt() } else { 0.0 };
        Self { mean, low: mean - half_width, high: mean + half_width }
    }

    /// The mean of paired differences between two scores, one for each task, with Bonett and
    /// Price's interval. That is the normal interval after adding one gained task and one lost
    /// task.
    pub fn of_differences(differences: &[f64]) -> Self {
        let padded = [differences, &[1.0, -1.0]].concat();
        let centre = mean(&padded);
        let squares: Vec<f64> = padded.iter().map(|value| (value - centre).powi(2)).collect();
        let half_width = Z * (mean(&squares) / padded.len() as f64).sqrt();

        let low = (centre - half_width).max(-1.0);
        let high = (centre + half_width).min(1.0);
        Self { mean: mean(differences), low, high }
    }
}

/// 0 for no values.
fn mean(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |sum, value| sum + value) / values.len().max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::Estimate;

    #[test]
    fn the_interval_of_a_score_is_scipys_wilson_interval() {
        let code = "from scipy.stats import binomtest as b\n\
            print([[float(x) for x in b(k, 120).proportion_ci(method='wilson')] for k in (0, 7, 120)])";
        let expected: Vec<[f64; 2]> =
            serde_json::from_value(arc_testkit::python(&["-c", code])).unwrap();
        for (solved, [low, high]) in [0, 7, 120].into_iter().zip(expected) {
            let scores: Vec<f64> = (0..120).map(|task| f64::from(task < solved)).collect();
            let estimate = Estimate::of_scores(&scores);
            assert!((estimate.low - low).abs() < 1e-9);
            assert!((estimate.high - high).abs() < 1e-9);
        }
    }

    #[test]
    fn the_interval_of_a_difference_holds_the_truth_95_times_in_100() {
        for (gain, loss) in [(0.02, 0.0), (0.1, 0.1), (0.3, 0.05), (0.45, 0.45)] {
            let coverage = exact_coverage(gain, loss);
            let highest = if gain < 0.1 { 1.0 + 1e-9 } else { 0.97 };
            assert!((0.94..=highest).contains(&coverage), "{gain}, {loss}: {coverage}");
        }
    }

    /// The probability that the interval holds the true difference, if each of 60 tasks is gained
    /// with probability `gain` and lost with probability `loss`. Sums over every possible outcome.
    fn exact_coverage(gain: f64, loss: f64) -> f64 {
        const TASKS: i32 = 60;
        let factorial = |n: i32| (1..=n).map(f64::from).product::<f64>();
        let multinomial_term = |probability: f64, n: i32| probability.powi(n) / factorial(n);

        let mut coverage = 0.0;
        for gained in 0..=TASKS {
            for lost in 0..=TASKS - gained {
                let unchanged = TASKS - gained - lost;
                let probability = factorial(TASKS)
                    * multinomial_term(gain, gained)
                    * multinomial_term(loss, lost)
                    * multinomial_term(1.0 - gain - loss, unchanged);

                let mut differences = vec![1.0; gained as usize];
                differences.extend(vec![-1.0; lost as usize]);
                differences.extend(vec![0.0; unchanged as usize]);
                let Estimate { low, high, .. } = Estimate::of_differences(&differences);
                if (low..=high).contains(&(gain - loss)) {
                    coverage += probability;
                }
            }
        }
        coverage
    }
}
