//! Limits the warnings about dropped records, so that a large file does not flood the terminal.

use std::collections::HashMap;

use arc_data::files::Place;
use arc_data::traces::Rejection;

/// The number of records that are named for each reason. Further records are only counted.
const MAX_NAMED: usize = 10;

/// Chooses the dropped records to name: every broken record, and the first few for each other reason.
#[derive(Debug, Default)]
pub struct Complaints {
    count_by_reason: HashMap<&'static str, usize>,
}

impl Complaints {
    /// What to tell the user about this record, if anything.
    pub fn about(&mut self, place: &Place, rejection: &Rejection) -> Option<String> {
        let Rejection { reason, detail } = rejection;
        let count = self.count_by_reason.entry(reason).or_default();
        *count += 1;

        if *reason == Rejection::BROKEN || *count <= MAX_NAMED {
            Some(format!("{place}: {reason}: {detail}"))
        } else if *count == MAX_NAMED + 1 {
            Some(format!("further records dropped as `{reason}` are only counted"))
        } else {
            None
        }
    }
}
