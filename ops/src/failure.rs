//! Turns libtorch's failures into errors. tch panics when libtorch fails, and a job needs an error
//! so that it can still save a checkpoint.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use arc_data::files::failure;
use tch::TchError;

/// Phrases by which libtorch, Python and C++ report a failed allocation.
const OUT_OF_MEMORY_PHRASES: [&str; 4] =
    ["out of memory", "can't allocate memory", "not enough memory", "bad_alloc"];

/// The text that precedes libtorch's own message in a panic from tch.
const TCH_PANIC_PREFIX: &str = "called `Result::unwrap()` on an `Err` value: Torch(\"";

/// Marks an error whose cause is a lack of memory.
#[derive(Debug, thiserror::Error)]
#[error("memory ran out")]
pub struct OutOfMemory;

impl OutOfMemory {
    /// An error with this mark, if a lack of memory caused the panic.
    pub fn of_panic(payload: &(dyn Any + Send)) -> Option<anyhow::Error> {
        Self::from_message(cause_of_panic(payload))
    }

    /// An error with this mark, if a lack of memory caused an error from libtorch or Python.
    pub fn of_error(error: &anyhow::Error) -> Option<anyhow::Error> {
        Self::from_message(first_line(&error.root_cause().to_string()))
    }

    fn from_message(message: &str) -> Option<anyhow::Error> {
        if !OUT_OF_MEMORY_PHRASES.iter().any(|phrase| message.contains(phrase)) {
            return None;
        }
        let hint = "`arc-train plan` names the setting to change, such as `episode.max_tokens`, \
            `sft.max_tokens` or `sampler.memory_gb`; then run the command again";
        Some(failure(message, hint).context(Self))
    }
}

/// Runs `work`, and turns a panic or a returned [`TchError`] into an error of one line. A lack of
/// memory is marked with [`OutOfMemory`]. Any other error passes through unchanged.
pub fn catch_failure<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(work)) {
        Err(payload) => cause_of_panic(&*payload).to_owned(),
        Ok(Err(error)) if error.is::<TchError>() => {
            first_line(&error.root_cause().to_string()).to_owned()
        }
        Ok(result) => return result,
    };

    match OutOfMemory::from_message(&cause) {
        Some(out_of_memory) => Err(out_of_memory),
        None => Err(anyhow!("the computation failed: {cause}")),
    }
}

/// The first line of a panic's message, without libtorch's stack trace.
pub fn cause_of_panic(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let literal = payload.downcast_ref::<&str>().copied();
    first_line(formatted.or(literal).unwrap_or("unknown cause"))
}

/// The first line of a message, without tch's prefix and libtorch's stack trace.
fn first_line(message: &str) -> &str {
    let message = message.trim_start_matches(TCH_PANIC_PREFIX);
    let before_trace = message.split("Exception raised from").next().unwrap_or(message);
    // tch prints the error with `Debug`, which escapes its line breaks.
    before_trace.lines().next().unwrap_or_default().trim_end_matches("\\n")
}
