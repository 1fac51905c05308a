use std::collections::HashSet;
use std::sync::Arc;

use arc_envs::Warn;
use parking_lot::Mutex;

/// What a job tells whoever watches it. Work of `total` units begins, or resumes after `done`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Begin { title: String, done: u64, total: u64 },
    Advance { done: u64, status: String },
    End,
    Note(String),
    Warning(String),
}

type Listener = Box<dyn FnMut(&Event) + Send>;

pub struct Progress {
    second: Arc<Mutex<Option<Listener>>>,
    watcher: Arc<dyn Fn(Event) + Send + Sync>,
    warner: Warn,
    warned_once: Mutex<HashSet<String>>,
}

impl Progress {
    /// Sends events to `watcher`, from any thread.
    pub fn new(watcher: impl Fn(Event) + Send + Sync + 'static) -> Self {
        let second = Arc::new(Mutex::new(None::<Listener>));
        let listener = Arc::clone(&second);
        let watcher = Arc::new(move |event| {
            listener.lock().iter_mut().for_each(|listen| listen(&event));
            watcher(event);
        });
        let same = Arc::clone(&watcher);
        let warner = Arc::new(move |text| same(Event::Warning(text)));
        Self { second, watcher, warner, warned_once: Mutex::default() }
    }

    /// While `work` runs, `listener` gets the events too.
    pub fn tee<T>(
        &self,
        listener: impl FnMut(&Event) + Send + 'static,
        work: impl FnOnce() -> T,
    ) -> T {
        *self.second.lock() = Some(Box::new(listener));
        let result = work();
        *self.second.lock() = None;
        result
    }

    /// [`Progress::warn`], for crates that know nothing of events.
    pub fn warner(&self) -> &(dyn Fn(String) + Sync) {
        &*self.warner
    }

    /// The same for what outlives a borrow.
    pub fn shared_warner(&self) -> Warn {
        Arc::clone(&self.warner)
    }

    pub fn note(&self, text: impl Into<String>) {
        (self.watcher)(Event::Note(text.into()));
    }

    pub fn warn(&self, text: impl Into<String>) {
        (self.watcher)(Event::Warning(text.into()));
    }

    /// For what is checked at several points of a job.
    pub fn warn_once(&self, text: String) {
        if self.warned_once.lock().insert(text.clone()) {
            self.warn(text);
        }
    }

    pub fn begin(&self, title: impl Into<String>, done: u64, total: u64) {
        (self.watcher)(Event::Begin { title: title.into(), done, total });
    }

    pub fn advance(&self, done: u64, status: String) {
        (self.watcher)(Event::Advance { done, status });
    }

    pub fn end(&self) {
        (self.watcher)(Event::End);
    }
}
