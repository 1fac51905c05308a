//! Runs the user's `rl.shaping.function` in a worker process.
//!
//! All calls go to one worker, one at a time, so the function may keep state between them. The
//! Python half is `python/arc_train/envs/shaping.py`.

use std::path::Path;

use anyhow::Result;
use arc_rollout::CancellationToken;
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::workers::{Exception, Launcher, Worker};

/// A loaded shaping function. What the function prints goes to stderr.
pub struct Shaper {
    /// Never replaced, not even after a crash, because a new worker would lack the function's state.
    worker: Mutex<Worker>,
    cancellation: CancellationToken,
}

#[derive(Deserialize)]
struct Reply {
    /// The number as text, because JSON has neither NaN nor infinity.
    value: String,
}

impl Shaper {
    /// Imports the function `name`, which is `file.py:function` or `module:function`. `python` must
    /// have `arc_train`.
    pub fn load(name: &str, python: &Path, cancellation: &CancellationToken) -> Result<Self> {
        let mut launcher = Launcher::start(python, &json!({"shaping": name}), "rl.shaping")?;
        let worker = Mutex::new(launcher.fork(None)?);

        let shaper = Self { worker, cancellation: cancellation.clone() };
        shaper.call::<IgnoredAny>(&json!({"do": "load"}))?;
        Ok(shaper)
    }

    /// Calls the function on an episode in its stored form, with no timeout and no retry. The result
    /// may be any number, even NaN: the caller checks its range.
    pub fn value(&self, episode: &Value) -> Result<f64> {
        let reply: Reply = self.call(&json!({"do": "value", "episode": episode}))?;
        Ok(reply.value.parse()?)
    }

    fn call<T: DeserializeOwned>(&self, request: &Value) -> Result<T> {
        let mut worker = self.worker.lock();
        self.check_for_signal()?;
        let reply = worker.call("`rl.shaping.function`", request, || self.check_for_signal())?;
        reply.map_err(Exception::into_error)
    }

    /// Only a signal, such as Ctrl-C, abandons a call. Any other cancellation can be taken back, and
    /// the abandoned call's reply would then be read as the value of the next episode.
    fn check_for_signal(&self) -> Result<()> {
        if self.cancellation.signal().is_some() {
            self.cancellation.check()?;
        }
        Ok(())
    }
}
