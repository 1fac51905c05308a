use arc_data::puzzles::Grid;

/// How many attempts the official metric allows for each test output.
pub const ATTEMPTS: usize = 2;

/// The share of a task's test outputs that one of the first [`ATTEMPTS`] attempts gets exactly.
/// An attempt has a grid, or none, for each test input. The official score is the mean over tasks.
pub fn task_score(answers: &[Grid], attempts: &[&[Option<Grid>]]) -> f64 {
    let is_matched = |(i, answer): &(usize, &Grid)| {
        let mut grids =
            attempts.iter().take(ATTEMPTS).filter_map(|attempt| attempt.get(*i)?.as_ref());
        grids.any(|grid| grid == *answer)
    };
    answers.iter().enumerate().filter(is_matched).count() as f64 / answers.len() as f64
}

/// The share of a task's test outputs that some one of `k` attempts gets, as expected over all ways
/// to draw `k` of those given, which makes it unbiased. `None` if there are fewer than `k`.
pub fn pass_at(k: usize, answers: &[Grid], attempts: &[&[Option<Grid>]]) -> Option<f64> {
    pass_at_of_counts(k, attempts.len(), &right_counts(answers, attempts))
}

/// For each test output, how many of the attempts get it.
pub fn right_counts(answers: &[Grid], attempts: &[&[Option<Grid>]]) -> Vec<usize> {
    let count = |(i, answer): (usize, &Grid)| {
        let grids = attempts.iter().filter_map(|attempt| attempt.get(i)?.as_ref());
        grids.filter(|grid| *grid == answer).count()
    };
    answers.iter().enumerate().map(count).collect()
}

/// [`pass_at`] from how many of `count` attempts get each part of a task right.
pub fn pass_at_of_counts(k: usize, count: usize, right: &[usize]) -> Option<f64> {
    let chance = |right: &usize| {
        let miss = |drawn| (count - right).saturating_sub(drawn) as f64 / (count - drawn) as f64;
        1.0 - (0..k).map(miss).product::<f64>()
    };
    (k <= count).then(|| right.iter().map(chance).sum::<f64>() / right.len() as f64)
}

#[cfg(test)]
mod tests {
    use arc_data::puzzles::Grid;

    use super::{pass_at, task_score};

    #[test]
    fn pass_at_k_is_the_mean_over_every_subset_of_k_attempts() {
        let cell = |colour| Grid::from_fn(1, 1, |_, _| colour);
        let colours = [[1, 0], [0, 2], [0, 0], [1, 2], [0, 2], [0, 0]];
        let grids = colours.map(|attempt| attempt.map(|colour| Some(cell(colour))));
        let (answers, attempts) = ([cell(1), cell(2)], grids.each_ref().map(|grids| &grids[..]));
        for k in 1..=6 {
            let subsets: Vec<u32> =
                (0..64).filter(|subset: &u32| subset.count_ones() == k).collect();
            let has =
                |subset: u32, i: usize| (0..6).any(|n| subset >> n & 1 == 1 && colours[n][i] > 0);
            let hits: f64 =
                subsets.iter().map(|&s| f64::from(has(s, 0)) + f64::from(has(s, 1))).sum();
            let estimate = pass_at(k as usize, &answers, &attempts).unwrap();
            assert!((estimate - hits / 2.0 / subsets.len() as f64).abs() < 1e-12);
        }
        assert_eq!(pass_at(7, &answers, &attempts), None);
    }

    #[test]
    fn each_output_counts_if_either_of_two_attempts_has_it() {
        let cell = |colour| Grid::from_fn(1, 1, |_, _| colour);
        let answers = [cell(1), cell(2), cell(3), cell(4)];
        let first = [Some(cell(1)), None, Some(cell(0)), None];
        let second = [Some(cell(1)), Some(cell(2))];
        let third = answers.clone().map(Some);
        assert_eq!(task_score(&answers, &[&first]), 0.25);
        assert_eq!(task_score(&answers, &[&first, &second, &third]), 0.5);
        assert_eq!(task_score(&answers, &[]), 0.0);
    }
}
