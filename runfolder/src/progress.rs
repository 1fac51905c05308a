//! How a job reports its progress, notes and warnings, without knowing where they are shown.

use std::collections::HashSet;
use std::sync::Arc;

use arc_envs::Warn;
use parking_lot::Mutex;

/// What a job tells whoever watches it.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Work of `total` units begins, or resumes after `done` of them.
    Begin {
        title: String,
        done: u64,
        total: u64,
    },
    Advance {
        done: u64,
        status: String,
    },
    End,
    Note(String),
    Warning(String),
}

type Listener = Box<dyn FnMut(&Event) + Send>;

pub struct Progress {
    /// Set only during [`Progress::tee`].
    extra_listener: Arc<Mutex<Option<Listener>>>,
    /// Sends an event to the extra listener, if there is one, and then to the watcher.
    send: Arc<dyn Fn(Event) + Send + Sync>,
    warner: Warn,
    warned_once: Mutex<HashSet<String>>,
}

impl Progress {
    /// Sends events to `watcher`, from any thread.
    pub fn new(watcher: impl Fn(Event) + Send + Sync + 'static) -> Self {
        let extra_listener = Arc::new(Mutex::new(None::<Listener>));
        let send = Arc::new({
            let extra_listener = Arc::clone(&extra_listener);
            move |event| {
                if let Some(listener) = extra_listener.lock().as_mut() {
                    listener(&event);
                }
                watcher(event);
            }
        });
        let warner = Arc::new({
            let send = Arc::clone(&send);
            move |text| send(Event::Warning(text))
        });
        Self { extra_listener, send, warner, warned_once: Mutex::default() }
    }

    /// While `work` runs, `listener` gets the events too.
    pub fn tee<T>(
        &self,
        listener: impl FnMut(&Event) + Send + 'static,
        work: impl FnOnce() -> T,
    ) -> T {
        *self.extra_listener.lock() = Some(Box::new(listener));
        let result = work();
        *self.extra_listener.lock() = None;
        result
    }

    /// [`Progress::warn`], for crates that know nothing of events.
    pub fn warner(&self) -> &(dyn Fn(String) + Sync) {
        &*self.warner
    }

    /// As [`Progress::warner`], for a caller that has to own the function.
    pub fn shared_warner(&self) -> Warn {
        Arc::clone(&self.warner)
    }

    pub fn note(&self, text: impl Into<String>) {
        (self.send)(Event::Note(text.into()));
    }

    pub fn warn(&self, text: impl Into<String>) {
        (self.send)(Event::Warning(text.into()));
    }

    /// Warns unless this method has already given the same warning. This suits a check that a job
    /// makes at several points.
    pub fn warn_once(&self, text: String) {
        if self.warned_once.lock().insert(text.clone()) {
            self.warn(text);
        }
    }

    pub fn begin(&self, title: impl Into<String>, done: u64, total: u64) {
        (self.send)(Event::Begin { title: title.into(), done, total });
    }

    pub fn advance(&self, done: u64, status: String) {
        (self.send)(Event::Advance { done, status });
    }

    pub fn end(&self) {
        (self.send)(Event::End);
    }
}
