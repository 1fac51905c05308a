use std::collections::HashMap;

use arc_data::files::Place;
use arc_data::traces::Rejection;

/// Past this many for one reason, records that a filter drops are only counted.
const MOST_NAMED: usize = 10;

/// Chooses the dropped records to name: every broken one, and the first of each other kind.
#[derive(Debug, Default)]
pub struct Complaints(HashMap<&'static str, usize>);

impl Complaints {
    /// What to tell the user about this record, if anything.
    pub fn about(&mut self, place: &Place, rejection: &Rejection) -> Option<String> {
        let Rejection { reason, detail } = rejection;
        let count = self.0.entry(reason).or_default();
        *count += 1;
        if *reason == Rejection::BROKEN || *count <= MOST_NAMED {
            return Some(format!("{place}: {reason}: {detail}"));
        }
        (*count == MOST_NAMED + 1)
            .then(|| format!("further records dropped as `{reason}` are only counted"))
    }
}
