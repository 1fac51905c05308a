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
pub struct Progress(Box<dyn Fn(Event) + Sync>);

impl Progress {
    /// Sends events to `watcher`, from any thread.
    pub fn new(watcher: impl Fn(Event) + Sync + 'static) -> Self {
        Self(Box::new(watcher))
    }

    /// Sends an [`Event::Note`].
    pub fn note(&self, text: impl Into<String>) {
        self.0(Event::Note(text.into()));
    }

    /// Sends an [`Event::Warning`].
    pub fn warn(&self, text: impl Into<String>) {
        self.0(Event::Warning(text.into()));
    }

    pub(crate) fn begin(&self, title: impl Into<String>, done: u64, total: u64) {
        self.0(Event::Begin { title: title.into(), done, total });
    }

    pub(crate) fn advance(&self, done: u64, status: String) {
        self.0(Event::Advance { done, status });
    }

    pub(crate) fn end(&self) {
        self.0(Event::End);
    }
}
