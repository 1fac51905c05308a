use arc_puzzles::Grid;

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

#[cfg(test)]
mod tests {
    use arc_puzzles::Grid;

    use super::task_score;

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
