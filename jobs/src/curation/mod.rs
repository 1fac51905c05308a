//! Decides which traces are fit to train on, and reports on those that are not.

mod audit;
mod complaints;
mod curate;

pub use audit::{Audit, Spread};
pub use complaints::Complaints;
pub use curate::{Curated, Curator, Filters, Screen, Verifier, earlier_tokens};
