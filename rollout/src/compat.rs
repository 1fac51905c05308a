//! Names of earlier releases.

#[deprecated(note = "renamed")]
pub use crate::{
    cancellation::{CancellationToken as Halt, Cancelled as Halted, FatalError as Hopeless},
    policy::{Agent as Player, Segment as Transcript},
};

impl Halt {
    /// Cancels.
    #[deprecated(note = "renamed to `cancel`")]
    pub fn raise(&self, signal: Option<usize>) {
        self.cancel(signal);
    }

    /// Takes a cancellation back.
    #[deprecated(note = "renamed to `reset`")]
    pub fn lower(&self) {
        self.reset();
    }
}
