//! tch panics when libtorch fails. These turn that into an error, so that a job can save.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use arc_data::files::failure;
use tch::TchError;

/// Marks an error whose cause is a lack of memory.
#[derive(Debug, thiserror::Error)]
#[error("memory ran out")]
pub struct OutOfMemory;

impl OutOfMemory {
    /// The marked error for a panic's payload, if a lack of memory was its cause.
    pub fn of_panic(payload: &(dyn Any + Send)) -> Option<anyhow::Error> {
        Self::of_cause(cause_of_panic(payload))
    }

    /// The marked error for one of libtorch's or Python's, if a lack of memory was its cause.
    pub fn of_error(error: &anyhow::Error) -> Option<anyhow::Error> {
        Self::of_cause(first_line(&error.root_cause().to_string()))
    }

    fn of_cause(cause: &str) -> Option<anyhow::Error> {
        let signs = ["out of memory", "can't allocate memory", "not enough memory", "bad_alloc"];
        let hint = "`arc-train plan` names the setting to change, such as `episode.max_tokens`, \
            `sft.max_tokens` or `sampler.memory_gb`; then run the command again";
        signs.iter().any(|sign| cause.contains(sign)).then(|| failure(cause, hint).context(Self))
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
    Err(OutOfMemory::of_cause(&cause).unwrap_or_else(other))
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
