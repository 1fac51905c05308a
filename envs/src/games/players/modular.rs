//! Linear equations modulo a prime.

/// With more free unknowns than give so many solutions, the rest stay 0.
const MOST_SOLUTIONS: usize = 1 << 12;

/// How often to add each of `columns` to get `target`, with as few additions as can be found.
pub(crate) fn solve(columns: &[Vec<usize>], target: &[usize], prime: usize) -> Option<Vec<usize>> {
    let unknowns = columns.len();
    let row = |at: usize| columns.iter().map(|column| column[at]).chain([target[at]]).collect();
    let mut rows: Vec<Vec<usize>> = (0..target.len()).map(row).collect();
    let (mut pivots, mut free) = (Vec::new(), Vec::new());
    for unknown in 0..unknowns {
        let rank = pivots.len();
        let Some(found) = (rank..rows.len()).find(|&at| rows[at][unknown] != 0) else {
            free.push(unknown);
            continue;
        };
        rows.swap(rank, found);
        let inverse = (1..prime).find(|factor| factor * rows[rank][unknown] % prime == 1)?;
        let pivot: Vec<usize> = rows[rank].iter().map(|value| value * inverse % prime).collect();
        for row in &mut rows {
            let factor = prime - row[unknown];
            row.iter_mut()
                .zip(&pivot)
                .for_each(|(value, own)| *value = (*value + factor * own) % prime);
        }
        rows[rank] = pivot;
        pivots.push(unknown);
    }
    if rows[pivots.len()..].iter().any(|row| row[unknowns] != 0) {
        return None;
    }
    free.truncate(MOST_SOLUTIONS.ilog(prime) as usize);
    let solution = |mut digits: usize| {
        let mut counts = vec![0; unknowns];
        for &unknown in &free {
            (counts[unknown], digits) = (digits % prime, digits / prime);
        }
        for (row, &unknown) in rows.iter().zip(&pivots) {
            let given: usize = free.iter().map(|&other| row[other] * counts[other]).sum();
            counts[unknown] = (row[unknowns] + (prime - 1) * given) % prime;
        }
        counts
    };
    (0..prime.pow(free.len() as u32))
        .map(solution)
        .min_by_key(|counts| counts.iter().sum::<usize>())
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::solve;

    #[test]
    fn it_finds_as_few_clicks_as_trying_every_set_does() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for prime in [2, 3, 5].repeat(60) {
            let mut vector = |most| Vec::from_iter((0..4).map(|_| random.random_range(0..most)));
            let (columns, target) = ([(); 4].map(|()| vector(2)), vector(prime));
            let fits = |counts: &Vec<usize>| {
                let sum = |at: usize| (0..4).map(|i| counts[i] * columns[i][at]).sum::<usize>();
                (0..4).all(|at| sum(at) % prime == target[at])
            };
            let counts = |n: usize| Vec::from_iter((0..4).map(|i| n / prime.pow(i) % prime));
            let total = |counts: Vec<usize>| counts.iter().sum::<usize>();
            let fewest = (0..prime.pow(4)).map(counts).filter(fits).map(total).min();
            let found = solve(&columns, &target, prime);
            assert!(found.iter().all(fits));
            assert_eq!(found.map(total), fewest);
        }
    }
}
