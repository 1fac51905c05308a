//! Draws from the entries of `rl.tasks` by their weights, whatever their sizes.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_envs::TaskSource;
use arc_rollout::episode_seed;
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand_chacha::ChaCha8Rng;

pub(super) struct Mixture {
    /// The entry of each task.
    entries: Vec<usize>,
    choice: WeightedIndex<f64>,
}

impl Mixture {
    /// `None` if no entry has a weight.
    pub(super) fn of(sources: &[TaskSource], entries: Vec<usize>) -> Result<Option<Self>> {
        if sources.iter().all(|source| source.weight.is_none()) {
            return Ok(None);
        }
        if let Some(empty) = (0..sources.len()).find(|entry| !entries.contains(entry)) {
            let message = format!(
                "no task of {} is left, so it cannot have its share",
                sources[empty].label()
            );
            return Err(bad_input(message, "take it out of `rl.tasks`"));
        }
        let choice = WeightedIndex::new(sources.iter().map(|source| source.weight.unwrap_or(1.0)))?;
        Ok(Some(Self { entries, choice }))
    }

    /// So many draws. Within its entry, the tasks come as in `order`, which has each once.
    pub(super) fn draw(&self, order: &[usize], count: usize, seed: [u64; 2]) -> Vec<usize> {
        let of_entry =
            |entry| order.iter().copied().filter(move |&task| self.entries[task] == entry).cycle();
        let mut queues: Vec<_> = (0..self.choice.weights().count()).map(of_entry).collect();
        let random = ChaCha8Rng::seed_from_u64(episode_seed("mixture", &seed));
        (&self.choice)
            .sample_iter(random)
            .take(count)
            .filter_map(|entry| queues[entry].next())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use arc_envs::TaskSource;

    use super::Mixture;

    #[test]
    fn one_task_of_weight_3_is_drawn_three_times_as_often_as_nine_of_weight_1_together() {
        let sources = [TaskSource { weight: Some(3.0), .."one".into() }, "nine".into()];
        let mixture = Mixture::of(&sources, [vec![0], vec![1; 9]].concat()).unwrap().unwrap();
        let draws = mixture.draw(&[9, 8, 7, 6, 5, 0, 4, 3, 2, 1], 4000, [0, 1]);
        let others: Vec<usize> = draws.into_iter().filter(|task| *task > 0).collect();
        assert!(others.len().abs_diff(1000) < 120, "{}", others.len());
        assert_eq!(others[..10], [9, 8, 7, 6, 5, 4, 3, 2, 1, 9]);
        assert!(Mixture::of(&sources, vec![1]).is_err());
    }
}
