//! Draws tasks from the entries of `rl.tasks` in proportion to the entries' weights, however many
//! tasks each entry has.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_envs::TaskSource;
use arc_rollout::episode_seed;
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand_chacha::ChaCha8Rng;

pub(super) struct Mixture {
    /// For each task, the index of the entry of `rl.tasks` that it comes from.
    entry_of_task: Vec<usize>,
    entries: WeightedIndex<f64>,
}

impl Mixture {
    /// `None` if no entry has a weight.
    pub(super) fn new(sources: &[TaskSource], entry_of_task: Vec<usize>) -> Result<Option<Self>> {
        if sources.iter().all(|source| source.weight.is_none()) {
            return Ok(None);
        }
        for (entry, source) in sources.iter().enumerate() {
            if !entry_of_task.contains(&entry) {
                let label = source.label();
                let message = format!("no task of {label} is left, so it cannot have its share");
                return Err(bad_input(message, "take it out of `rl.tasks`"));
            }
        }

        let weights = sources.iter().map(|source| source.weight.unwrap_or(1.0));
        Ok(Some(Self { entry_of_task, entries: WeightedIndex::new(weights)? }))
    }

    /// Returns the indices of `count` tasks. Each draw picks an entry at random, and takes that
    /// entry's next task in `order`, which lists every task once.
    pub(super) fn draw(&self, order: &[usize], count: usize, seed: [u64; 2]) -> Vec<usize> {
        let tasks_of = |entry| {
            order.iter().copied().filter(move |&task| self.entry_of_task[task] == entry).cycle()
        };
        let entry_count = self.entries.weights().count();
        let mut queues: Vec<_> = (0..entry_count).map(tasks_of).collect();

        let random = ChaCha8Rng::seed_from_u64(episode_seed("mixture", &seed));
        let drawn_entries = (&self.entries).sample_iter(random).take(count);
        drawn_entries.filter_map(|entry| queues[entry].next()).collect()
    }
}

#[cfg(test)]
mod tests {
    use arc_envs::TaskSource;

    use super::Mixture;

    #[test]
    fn one_task_of_weight_3_is_drawn_three_times_as_often_as_nine_of_weight_1_together() {
        let sources = [TaskSource { weight: Some(3.0), .."one".into() }, "nine".into()];
        let entry_of_task = [vec![0], vec![1; 9]].concat();
        let mixture = Mixture::new(&sources, entry_of_task).unwrap().unwrap();

        let draws = mixture.draw(&[9, 8, 7, 6, 5, 0, 4, 3, 2, 1], 4000, [0, 1]);

        let of_the_nine: Vec<usize> = draws.into_iter().filter(|task| *task > 0).collect();
        assert!(of_the_nine.len().abs_diff(1000) < 120, "{}", of_the_nine.len());
        assert_eq!(of_the_nine[..10], [9, 8, 7, 6, 5, 4, 3, 2, 1, 9]);
    }

    #[test]
    fn an_entry_without_tasks_is_refused() {
        let sources = [TaskSource { weight: Some(3.0), .."empty".into() }, "other".into()];
        assert!(Mixture::new(&sources, vec![1]).is_err());
    }
}
