//! Decides which traces are fit to train on, and reports on the traces that are not.
//!
//! A [`Curator`] reads trace files, applies [`Filters`] and an optional [`Verifier`], and returns an
//! [`Audit`] of what it kept and dropped.

mod audit;
mod complaints;
mod curate;
mod length;
mod recovery;
mod spread;
mod verifier;

pub use audit::Audit;
pub use complaints::Complaints;
pub use curate::{Curated, Curator, Filters, Screen, earlier_tokens};
pub use spread::Spread;
pub use verifier::Verifier;
