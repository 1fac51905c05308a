//! When work that has failed is tried again.

use anyhow::Result;
use arc_data::files::is_bad_input;

use crate::cancellation::{Cancelled, FatalError};

const TRIES: usize = 3;

/// Does `work` again after a failure, unless that is one that ends the job. An exception of the
/// user's code that comes every time ends the job too: leaving out the episodes that cause it would
/// select among them.
pub fn with_retries<T>(work: impl Fn() -> Result<T>) -> Result<T> {
    let result = (1..TRIES)
        .fold(work(), |result, _| result.or_else(|e| if is_final(&e) { Err(e) } else { work() }));
    result.map_err(|error| {
        if is_bad_input(&error) && !is_final(&error) {
            error.context(FatalError("an episode keeps failing".to_owned()))
        } else {
            error
        }
    })
}

/// Whether it ends the job at once, and not only one episode.
pub fn is_final(error: &anyhow::Error) -> bool {
    error.is::<Cancelled>() || error.is::<FatalError>()
}
