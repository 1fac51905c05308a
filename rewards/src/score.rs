//! The official ARC score of one task, and pass@k.
//!
//! In this file `answers` holds a task's test outputs, and `attempts` is indexed as
//! `[attempt][test input]`, with `None` where an attempt has no grid.

use arc_data::puzzles::Grid;

/// How many attempts the official metric allows for each test output.
pub const ATTEMPTS: usize = 2;

/// The share of a task's test outputs that one of the first [`ATTEMPTS`] attempts gets exactly
/// right. The official score is the mean of this over tasks.
pub fn task_score(answers: &[Grid], attempts: &[&[Option<Grid>]]) -> f64 {
    let allowed_attempts = &attempts[..attempts.len().min(ATTEMPTS)];
    let counts = right_counts(answers, allowed_attempts);
    let solved = counts.iter().filter(|count| **count > 0).count();
    solved as f64 / answers.len() as f64
}

/// The unbiased estimate of pass@k: the share of test outputs that at least one of `k` attempts
/// gets right, averaged over all subsets of `k` attempts. `None` if there are fewer than `k`
/// attempts.
pub fn pass_at(k: usize, answers: &[Grid], attempts: &[&[Option<Grid>]]) -> Option<f64> {
    pass_at_of_counts(k, attempts.len(), &right_counts(answers, attempts))
}

/// For each test output, how many of the attempts get it right.
pub fn right_counts(answers: &[Grid], attempts: &[&[Option<Grid>]]) -> Vec<usize> {
    let mut counts = Vec::new();
    for (index, answer) in answers.iter().enumerate() {
        let grids = attempts.iter().filter_map(|attempt| attempt.get(index)?.as_ref());
        counts.push(grids.filter(|grid| *grid == answer).count());
    }
    counts
}

/// [`pass_at`] from counts: of `count` attempts, `right[i]` get part `i` of the task right.
pub fn pass_at_of_counts(k: usize, count: usize, right: &[usize]) -> Option<f64> {
    if k > count {
        return None;
    }
    let total: f64 = right.iter().map(|&right| chance_of_a_hit(k, count, right)).sum();
    Some(total / right.len() as f64)
}

/// The chance that `k` draws without replacement from `count` attempts include one of `right`.
fn chance_of_a_hit(k: usize, count: usize, right: usize) -> f64 {
    let mut all_miss = 1.0;
    for drawn in 0..k {
        let wrong_left = (count - right).saturating_sub(drawn);
        all_miss *= wrong_left as f64 / (count - drawn) as f64;
    }
    1.0 - all_miss
}

#[cfg(test)]
mod tests {
    use arc_data::puzzles::Grid;

    use super::{pass_at, task_score};

    fn cell(colour: u8) -> Grid {
        Grid::from_fn(1, 1, |_, _| colour)
    }

    #[test]
    fn pass_at_k_is_the_mean_over_every_subset_of_k_attempts() {
        // Six attempts at two test outputs. The colour 0 is wrong, and the others are right.
        let colours = [[1, 0], [0, 2], [0, 0], [1, 2], [0, 2], [0, 0]];
        let answers = [cell(1), cell(2)];
        let grids = colours.map(|attempt| attempt.map(|colour| Some(cell(colour))));
        let attempts = grids.each_ref().map(|grids| &grids[..]);

        // A subset of the attempts is a bit mask.
        let solves = |subset: u32, output: usize| {
            (0..6).any(|attempt| (subset >> attempt) & 1 == 1 && colours[attempt][output] > 0)
        };
        for k in 1..=6 {
            let subsets: Vec<u32> =
                (0..64).filter(|subset: &u32| subset.count_ones() == k).collect();
            let mut hits = 0.0;
            for &subset in &subsets {
                hits += f64::from(solves(subset, 0)) + f64::from(solves(subset, 1));
            }
            let expected = hits / 2.0 / subsets.len() as f64;

            let estimate = pass_at(k as usize, &answers, &attempts).unwrap();
            assert!((estimate - expected).abs() < 1e-12);
        }
        assert_eq!(pass_at(7, &answers, &attempts), None);
    }

    #[test]
    fn each_output_counts_if_either_of_two_attempts_has_it() {
        let answers = [cell(1), cell(2), cell(3), cell(4)];
        let first = [Some(cell(1)), None, Some(cell(0)), None];
        let second = [Some(cell(1)), Some(cell(2))];
        let third = answers.clone().map(Some);
        assert_eq!(task_score(&answers, &[&first]), 0.25);
        assert_eq!(task_score(&answers, &[&first, &second, &third]), 0.5);
        assert_eq!(task_score(&answers, &[]), 0.0);
    }
}
