use std::sync::Arc;

/// What a job tells whoever watches it.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Work of `total` units starts, or resumes after `done`.
    Begin {
        /// What the work is.
        title: String,
        /// The units that were done before.
        done: u64,
        /// All its units.
        total: u64,
    },
    /// The work has reached `done` units.
    Advance {
        /// The units so far.
        done: u64,
        /// How it is going.
        status: String,
    },
    /// The work has ended.
    End,
    /// Something worth knowing.
    Note(String),
    /// Something that may be a mistake.
    Warning(String),
}

/// Where a job's events go.
pub struct Progress {
    watcher: Arc<dyn Fn(Event) + Send + Sync>,
    warner: Box<dyn Fn(String) + Sync>,
}

impl Progress {
    /// Sends events to `watcher`, from any thread.
    pub fn new(watcher: impl Fn(Event) + Send + Sync + 'static) -> Self {
        let watcher = Arc::new(watcher);
        let same = Arc::clone(&watcher);
        Self { watcher, warner: Box::new(move |text| same(Event::Warning(text))) }
    }

    /// [`Progress::warn`], for crates that know nothing of events.
    pub(crate) fn warner(&self) -> &(dyn Fn(String) + Sync) {
        &*self.warner
    }

    /// Sends an [`Event::Note`].
    pub fn note(&self, text: impl Into<String>) {
        (self.watcher)(Event::Note(text.into()));
    }

    /// Sends an [`Event::Warning`].
    pub fn warn(&self, text: impl Into<String>) {
        (self.watcher)(Event::Warning(text.into()));
    }

    /// Sends an [`Event::Begin`].
    pub fn begin(&self, title: impl Into<String>, done: u64, total: u64) {
        (self.watcher)(Event::Begin { title: title.into(), done, total });
    }

    /// Sends an [`Event::Advance`].
    pub fn advance(&self, done: u64, status: String) {
        (self.watcher)(Event::Advance { done, status });
    }

    /// Sends an [`Event::End`].
    pub fn end(&self) {
        (self.watcher)(Event::End);
    }
}
