//! Means over tasks with 95% intervals. Tasks are the unit, as episodes of one task are alike.

use serde::Serialize;

/// The normal distribution's 97.5th percentile.
const Z: f64 = 1.959_963_984_540_054;

/// A mean, and the 95% interval of what other tasks of the same kind would give.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub mean: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// Of scores from 0 to 1, by Wilson's interval. Unlike a bootstrap, it does not shrink to a
    /// point when no task is solved. Scores between 0 and 1 vary less than it assumes.
    pub fn of_scores(scores: &[f64]) -> Self {
        let (count, mean) = (scores.len() as f64, mean(scores));
        let centre = (count * mean + Z * Z / 2.0) / (count + Z * Z);
        let reach = Z * (count * mean * (1.0 - mean) + Z * Z / 4.0).sqrt() / (count + Z * Z);
        let (low, high) = ((centre - reach).clamp(0.0, mean), (centre + reach).clamp(mean, 1.0));
        Self { mean, low, high }
    }

    /// Of values on any scale, by the normal interval. Fewer than two have none.
    pub fn of_values(values: &[f64]) -> Self {
        let (count, mean) = (values.len() as f64, mean(values));
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let reach = if count > 1.0 { Z * (squares / (count - 1.0) / count).sqrt() } else { 0.0 };
        Self { mean, low: mean - reach, high: mean + reach }
    }

    /// Of each task's difference between two scores, by Bonett and Price's interval: the normal
    /// one after adding a task that was gained and one that was lost.
    pub fn of_differences(differences: &[f64]) -> Self {
        let padded = [differences, &[1.0, -1.0]].concat();
        let centre = mean(&padded);
        let squares: Vec<f64> = padded.iter().map(|value| (value - centre).powi(2)).collect();
        let reach = Z * (mean(&squares) / padded.len() as f64).sqrt();
        let (low, high) = ((centre - reach).max(-1.0), (centre + reach).min(1.0));
        Self { mean: mean(differences), low, high }
    }
}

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
            assert!((estimate.low - low).abs() < 1e-9 && (estimate.high - high).abs() < 1e-9);
        }
    }

    /// Sums over every outcome of 60 tasks, each gained, lost or neither, by its probability.
    #[test]
    fn the_interval_of_a_difference_holds_the_truth_95_times_in_100() {
        let factorial = |n: i32| (1..=n).map(f64::from).product::<f64>();
        for (gain, loss) in [(0.02, 0.0), (0.1, 0.1), (0.3, 0.05), (0.45, 0.45)] {
            let mut coverage = 0.0;
            for (gained, lost) in (0..=60).flat_map(|g| (0..=60 - g).map(move |l| (g, l))) {
                let parts = [
                    (gained, gain, 1.0),
                    (lost, loss, -1.0),
                    (60 - gained - lost, 1.0 - gain - loss, 0.0),
                ];
                let chance =
                    parts.map(|(n, p, _)| f64::powi(p, n) / factorial(n)).iter().product::<f64>();
                let Estimate { low, high, .. } = Estimate::of_differences(
                    &parts.map(|(n, _, value)| vec![value; n as usize]).concat(),
                );
                coverage +=
                    factorial(60) * chance * f64::from((low..=high).contains(&(gain - loss)));
            }
            let most = if gain < 0.1 { 1.0 + 1e-9 } else { 0.97 };
            assert!((0.94..=most).contains(&coverage), "{gain}, {loss}: {coverage}");
        }
    }
}
