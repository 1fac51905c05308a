//! tch panics when libtorch fails. These turn that into an error, so that a job can save.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

#[derive(Debug, thiserror::Error)]
#[error(
    "memory ran out: {0}\nhint: `arc-train plan` names the setting to change, such as \
     `episode.max_tokens`, `sft.max_tokens` or `sampler.memory_gb`; then run the command again"
)]
pub struct OutOfMemory(String);

impl OutOfMemory {
    /// From a panic's payload, if that was its cause.
    pub fn of_panic(payload: &(dyn Any + Send)) -> Option<Self> {
        let signs = ["out of memory", "can't allocate memory", "not enough memory", "bad_alloc"];
        let cause = cause_of_panic(payload);
        signs.iter().any(|sign| cause.contains(sign)).then(|| Self(cause.to_owned()))
    }
}

pub fn catch_failure<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let other = || anyhow!("the computation failed: {}", cause_of_panic(&*payload));
        Err(OutOfMemory::of_panic(&*payload).map_or_else(other, Into::into))
    })
}

/// A panic's cause, without libtorch's stack trace.
pub fn cause_of_panic(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("unknown cause");
    let text = text.split("Exception raised from").next().unwrap_or(text);
    text.lines().next().unwrap_or_default().trim_end_matches("\\n")
}
