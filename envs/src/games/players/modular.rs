//! Solves linear systems modulo a prime, by Gauss-Jordan elimination.

/// The most solutions that are compared. Free unknowns that would give more solutions stay 0.
const MAX_SOLUTIONS: usize = 1 << 12;

/// Finds how many times to add each of `columns` so that the sum is `target`, modulo `prime`. Among
/// the solutions that are compared, returns the one with the fewest additions.
pub(crate) fn solve(columns: &[Vec<usize>], target: &[usize], prime: usize) -> Option<Vec<usize>> {
    let unknowns = columns.len();
    // The augmented matrix, `[equations, unknowns + 1]`, whose last column is the target.
    let mut rows: Vec<Vec<usize>> = (0..target.len())
        .map(|row| columns.iter().map(|column| column[row]).chain([target[row]]).collect())
        .collect();

    let pivots = eliminate(&mut rows, unknowns, prime)?;
    let is_contradictory = rows[pivots.len()..].iter().any(|row| row[unknowns] != 0);
    if is_contradictory {
        return None;
    }

    let mut free: Vec<usize> = (0..unknowns).filter(|unknown| !pivots.contains(unknown)).collect();
    free.truncate(MAX_SOLUTIONS.ilog(prime) as usize);

    // A solution's number, written in base `prime`, has one digit for each free unknown.
    let solution = |mut number: usize| {
        let mut counts = vec![0; unknowns];
        for &unknown in &free {
            counts[unknown] = number % prime;
            number /= prime;
        }
        for (row, &unknown) in rows.iter().zip(&pivots) {
            let from_free: usize = free.iter().map(|&other| row[other] * counts[other]).sum();
            // Multiplying by `prime - 1` negates.
            counts[unknown] = (row[unknowns] + (prime - 1) * from_free) % prime;
        }
        counts
    };
    let solution_count = prime.pow(free.len() as u32);
    (0..solution_count).map(solution).min_by_key(|counts| counts.iter().sum::<usize>())
}

/// Brings `rows` into reduced row echelon form, and returns the unknown of each pivot row.
fn eliminate(rows: &mut [Vec<usize>], unknowns: usize, prime: usize) -> Option<Vec<usize>> {
    let mut pivots = Vec::new();
    for unknown in 0..unknowns {
        let rank = pivots.len();
        let Some(found) = (rank..rows.len()).find(|&row| rows[row][unknown] != 0) else { continue };
        rows.swap(rank, found);

        let inverse = (1..prime).find(|factor| factor * rows[rank][unknown] % prime == 1)?;
        let pivot_row: Vec<usize> =
            rows[rank].iter().map(|value| value * inverse % prime).collect();
        for row in rows.iter_mut() {
            let factor = prime - row[unknown];
            for (value, pivot_value) in row.iter_mut().zip(&pivot_row) {
                *value = (*value + factor * pivot_value) % prime;
            }
        }
        rows[rank] = pivot_row;
        pivots.push(unknown);
    }
    Some(pivots)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::solve;

    fn random_vector(modulus: usize, rng: &mut ChaCha8Rng) -> Vec<usize> {
        (0..4).map(|_| rng.random_range(0..modulus)).collect()
    }

    #[test]
    fn the_solution_has_as_few_additions_as_a_brute_force_search_finds() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for prime in [2, 3, 5].repeat(60) {
            let columns: Vec<_> = (0..4).map(|_| random_vector(2, &mut rng)).collect();
            let target = random_vector(prime, &mut rng);
            let is_solution = |counts: &Vec<usize>| {
                (0..4).all(|row| {
                    let sum: usize =
                        (0..4).map(|column| counts[column] * columns[column][row]).sum();
                    sum % prime == target[row]
                })
            };
            let digits_of = |number: usize| -> Vec<usize> {
                (0..4).map(|position| number / prime.pow(position) % prime).collect()
            };
            let additions = |counts: Vec<usize>| counts.iter().sum::<usize>();
            let fewest = (0..prime.pow(4)).map(digits_of).filter(is_solution).map(additions).min();

            let found = solve(&columns, &target, prime);

            assert!(found.iter().all(is_solution));
            assert_eq!(found.map(additions), fewest);
        }
    }
}
