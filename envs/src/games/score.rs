//! ARC-AGI-3's official score of one game.

/// The most that one level can earn, by beating its baseline.
const CAP: f64 = 1.15;

/// From 0 to 1. `actions` has those of each completed level, and `baseline` one for every level.
pub(crate) fn official_score(actions: &[usize], baseline: &[usize]) -> f64 {
    // The official scorecard gives 0 for these too.
    if baseline.is_empty() || actions.len() > baseline.len() {
        return 0.0;
    }
    let (mut earned, mut most) = (0.0, 0.0);
    for ((&taken, &human), level) in actions.iter().zip(baseline).zip(1..) {
        if taken > 0 && human > 0 {
            earned += f64::from(level) * (human as f64 / taken as f64).powi(2).min(CAP);
            most += f64::from(level);
        }
    }
    f64::min(earned, most) / (baseline.len() * (baseline.len() + 1) / 2) as f64
}

#[cfg(test)]
mod tests {
    use super::official_score;

    #[test]
    fn later_levels_weigh_more_and_speed_makes_up_for_slowness_but_not_for_a_missing_level() {
        let score = |actions| official_score(actions, &[10, 10, 10]);
        assert_eq!(score(&[]), 0.0);
        assert_eq!(score(&[20]), 0.25 / 6.0);
        assert_eq!(score(&[20, 1]), (0.25 + 2.0 * 1.15) / 6.0);
        assert_eq!(score(&[1, 1]), 0.5);
        assert_eq!(score(&[10, 10, 10]), 1.0);
    }
}
