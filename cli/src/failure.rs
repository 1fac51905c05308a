//! How a command ends: 0 for success, 2 for bad input, 1 for any other failure, and 128 plus the
//! number of a signal.

use std::panic::{self, AssertUnwindSafe, PanicHookInfo};
use std::sync::Once;

use anyhow::Result;
use arc_data::files::{hint_of, is_bad_input};
use arc_model::{OutOfMemory, cause_of_panic};
use arc_rollout::Cancelled;
use parking_lot::Mutex;

use crate::python::cluster::Reported;
use crate::terminal::{self, ReaderLeft};

/// Held back, as the work may be tried again with less.
static OUT_OF_MEMORY: Mutex<Option<anyhow::Error>> = Mutex::new(None);

pub(crate) fn exit_status(command: impl FnOnce() -> Result<()>) -> i32 {
    panic::set_hook(Box::new(report_panic));
    let error = match panic::catch_unwind(AssertUnwindSafe(command)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) if error.is::<ReaderLeft>() => return 0,
        Ok(Err(error)) => error,
        Err(_) => match OUT_OF_MEMORY.lock().take() {
            Some(cause) => cause,
            None => return 1,
        },
    };
    if let Some(Reported(status)) = error.downcast_ref() {
        return *status;
    }
    if let Some(&Cancelled { signal: Some(signal) }) = error.downcast_ref() {
        terminal::note("interrupted");
        return 128 + signal as i32;
    }
    terminal::error(&format!("{error:#}"), hint_of(&error));
    if is_bad_input(&error) { 2 } else { 1 }
}

/// tch panics when libtorch fails, as it does when memory runs out. Threads that waited for the
/// first one then fail too, and have nothing to add.
fn report_panic(panic: &PanicHookInfo) {
    static FIRST: Once = Once::new();
    if let Some(cause) = OutOfMemory::of_panic(panic.payload()) {
        *OUT_OF_MEMORY.lock() = Some(cause);
        return;
    }
    FIRST.call_once(|| {
        let cause = cause_of_panic(panic.payload());
        let place = panic.location().map_or(String::new(), |place| format!(" at {place}"));
        let hint = "this is a fault in arc-train; please report it with the command that you ran";
        terminal::error(&format!("internal error{place}: {cause}"), Some(hint));
    });
}
