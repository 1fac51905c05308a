//! tch panics when libtorch fails. These turn that into an error, so that a job can save.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use tch::TchError;

#[derive(Debug, thiserror::Error)]
#[error(
    "memory ran out: {0}\nhint: `arc-train plan` names the setting to change, such as \
     `episode.max_tokens`, `sft.max_tokens` or `sampler.memory_gb`; then run the command again"
)]
pub struct OutOfMemory(String);

impl OutOfMemory {
    /// From a panic's payload, if that was its cause.
    pub fn of_panic(payload: &(dyn Any + Send)) -> Option<Self> {
        Self::of_cause(cause_of_panic(payload))
    }

    /// The same from an error of libtorch's or of Python's.
    pub fn of_error(error: &anyhow::Error) -> Option<Self> {
        Self::of_cause(first_line(&error.root_cause().to_string()))
    }

    fn of_cause(cause: &str) -> Option<Self> {
        let signs = ["out of memory", "can't allocate memory", "not enough memory", "bad_alloc"];
        signs.iter().any(|sign| cause.contains(sign)).then(|| Self(cause.to_owned()))
    }
}

/// Gives each failure of libtorch's as one line, whether tch has panicked or returned it.
pub fn catch_failure<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(work)) {
        Err(payload) => cause_of_panic(&*payload).to_owned(),
        Ok(Err(error)) if error.is::<TchError>() => {
            first_line(&error.root_cause().to_string()).to_owned()
        }
        Ok(result) => return result,
    };
    let other = || anyhow!("the computation failed: {cause}");
    Err(OutOfMemory::of_cause(&cause).map_or_else(other, Into::into))
}

/// A panic's cause, without libtorch's stack trace.
pub fn cause_of_panic(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    first_line(text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("unknown cause"))
}

fn first_line(text: &str) -> &str {
    // How tch's panics begin.
    let text = text.trim_start_matches("called `Result::unwrap()` on an `Err` value: Torch(\"");
    let text = text.split("Exception raised from").next().unwrap_or(text);
    text.lines().next().unwrap_or_default().trim_end_matches("\\n")
}
