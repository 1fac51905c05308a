//! Turns a command's error or panic into a message and an exit status. The status is 0 for success,
//! 2 for bad input, 128 plus the signal's number after a signal, and 1 for any other failure.

use std::panic::{self, AssertUnwindSafe, PanicHookInfo};
use std::sync::Once;

use anyhow::Result;
use arc_data::files::{hint_of, is_bad_input};
use arc_model::{OutOfMemory, cause_of_panic};
use arc_rollout::Cancelled;
use parking_lot::Mutex;

use crate::python::cluster::AlreadyReported;
use crate::terminal::{self, StdoutClosed};

/// The latest out-of-memory panic. It is printed only if the command ends in a panic, because a job
/// may catch it and try again with a smaller batch.
static OUT_OF_MEMORY: Mutex<Option<anyhow::Error>> = Mutex::new(None);

/// Runs `command`, prints its error if it fails, and returns the exit status.
pub(crate) fn exit_status(command: impl FnOnce() -> Result<()>) -> i32 {
    panic::set_hook(Box::new(report_panic));
    let error = match panic::catch_unwind(AssertUnwindSafe(command)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) if error.is::<StdoutClosed>() => return 0,
        Ok(Err(error)) => error,
        Err(_panic) => match OUT_OF_MEMORY.lock().take() {
            Some(cause) => cause,
            // The hook has printed any other kind of panic.
            None => return 1,
        },
    };

    if let Some(AlreadyReported(status)) = error.downcast_ref() {
        return *status;
    }
    if let Some(&Cancelled { signal: Some(signal) }) = error.downcast_ref() {
        terminal::note("interrupted");
        return 128 + signal as i32;
    }

    terminal::error(&format!("{error:#}"), hint_of(&error));
    if is_bad_input(&error) { 2 } else { 1 }
}

/// The panic hook. tch panics whenever libtorch fails, which includes running out of memory.
///
/// Only the first panic is printed. Later ones come from threads that were waiting for the failed
/// thread, and add nothing.
fn report_panic(panic: &PanicHookInfo) {
    static FIRST_PANIC: Once = Once::new();

    if let Some(cause) = OutOfMemory::of_panic(panic.payload()) {
        *OUT_OF_MEMORY.lock() = Some(cause);
        return;
    }

    FIRST_PANIC.call_once(|| {
        let cause = cause_of_panic(panic.payload());
        let location = panic.location().map_or(String::new(), |location| format!(" at {location}"));
        let hint = "this is a fault in arc-train; please report it with the command that you ran";
        terminal::error(&format!("internal error{location}: {cause}"), Some(hint));
    });
}
