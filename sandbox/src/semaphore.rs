//! Limits how many calls run in a sandbox at once.

use parking_lot::{Condvar, Mutex};

pub(crate) struct Semaphore {
    free_permits: Mutex<usize>,
    permit_returned: Condvar,
}

/// The right to run one call. Dropping it lets another call run.
pub(crate) struct Permit<'a>(&'a Semaphore);

impl Semaphore {
    /// More calls than cores would finish no sooner, and would all hold their memory at once.
    pub(crate) fn with_one_permit_per_core() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { free_permits: Mutex::new(cores), permit_returned: Condvar::new() }
    }

    /// Blocks until a permit is free.
    pub(crate) fn acquire(&self) -> Permit<'_> {
        let mut free_permits = self.free_permits.lock();
        self.permit_returned.wait_while(&mut free_permits, |count| *count == 0);
        *free_permits -= 1;
        Permit(self)
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        *self.0.free_permits.lock() += 1;
        self.0.permit_returned.notify_one();
    }
}
