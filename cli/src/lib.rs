//! The `arc-train` command, built as the Python module `arc_train._native`: arguments, and what
//! the terminal shows. The work itself is done by the other crates.

mod commands;
mod events;
mod failure;
mod grids;
mod margin;
mod progress;
mod python;
mod reference;
mod table;
mod terminal;

use std::ffi::OsString;

use clap::Parser;
use pyo3::prelude::*;

use crate::commands::Arguments;

/// Runs one command line, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> i32 {
    // libtorch's backward pass must not find the GIL taken.
    py.detach(|| match Arguments::try_parse_from(arguments) {
        Ok(arguments) => failure::exit_status(|| {
            if events::are_wanted() {
                events::end_with_the_caller()?;
            }
            arguments.run()
        }),
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code()
        }
    })
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    crate::python::api::add_to(module)
}
