//! An experiment tracker such as Weights & Biases, which the host program provides.

use anyhow::Result;
use arc_settings::Config;
use serde_json::{Map, Value};

/// Logs one step, given a section's name, the step and its metrics.
/// Dropping the tracker ends its log.
pub type Tracker = Box<dyn FnMut(&str, u64, &Map<String, Value>) -> Result<()>>;

/// Starts a tracker for the named stage.
pub type StartTracker = fn(&Config, &str) -> Result<Tracker>;
