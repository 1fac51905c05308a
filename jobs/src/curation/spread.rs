//! The distribution of a whole number, such as the length of a trace.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

/// An exact histogram. It is serialised as its minimum, median, 90th percentile and maximum.
#[derive(Clone, Debug, Default)]
pub struct Spread {
    count_by_value: BTreeMap<usize, usize>,
}

impl Spread {
    pub fn add(&mut self, value: usize) {
        *self.count_by_value.entry(value).or_default() += 1;
    }

    /// The smallest value that at least `share` of all values do not exceed. `None` without values.
    pub fn quantile(&self, share: f64) -> Option<usize> {
        let total: usize = self.count_by_value.values().sum();
        let rank = (share * total as f64).ceil() as usize;

        let mut so_far = 0;
        for (&value, count) in &self.count_by_value {
            so_far += count;
            if so_far >= rank {
                return Some(value);
            }
        }
        None
    }
}

impl Serialize for Spread {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let points = [("min", 0.0), ("median", 0.5), ("p90", 0.9), ("max", 1.0)];
        serializer.collect_map(points.map(|(name, share)| (name, self.quantile(share))))
    }
}
