use parking_lot::{Condvar, Mutex};

/// A semaphore that lets as many calls run as there are cores. More would finish no sooner, and
/// would all hold their memory at once.
pub(crate) struct Turns {
    free: Mutex<usize>,
    freed: Condvar,
}

pub(crate) struct Turn<'a>(&'a Turns);

impl Turns {
    pub(crate) fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { free: Mutex::new(cores), freed: Condvar::new() }
    }

    pub(crate) fn wait(&self) -> Turn<'_> {
        let mut free = self.free.lock();
        self.freed.wait_while(&mut free, |free| *free == 0);
        *free -= 1;
        Turn(self)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.free.lock() += 1;
        self.0.freed.notify_one();
    }
}
