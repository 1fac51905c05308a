//! ARC-AGI-3's official score of one game.

/// The most that one level can earn by beating its baseline.
const MAX_LEVEL_SCORE: f64 = 1.15;

/// Scores a game from 0 to 1. `actions` has the number of actions taken in each completed level,
/// and `baseline` has a human's number for every level.
///
/// A level earns `(baseline / actions)^2`, weighted by the level's number. The total is capped at
/// the weight of the completed levels, so speed cannot make up for a level that was not completed.
pub(crate) fn official_score(actions: &[usize], baseline: &[usize]) -> f64 {
    // The official scorecard also gives 0 in these cases.
    if baseline.is_empty() || actions.len() > baseline.len() {
        return 0.0;
    }

    let mut earned = 0.0;
    let mut completed_weight = 0.0;
    for (level, (&taken, &human)) in actions.iter().zip(baseline).enumerate() {
        if taken > 0 && human > 0 {
            let weight = (level + 1) as f64;
            earned += weight * (human as f64 / taken as f64).powi(2).min(MAX_LEVEL_SCORE);
            completed_weight += weight;
        }
    }

    let total_weight = baseline.len() * (baseline.len() + 1) / 2;
    f64::min(earned, completed_weight) / total_weight as f64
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
