//! The `arc-train` command, built as the Python module `arc_train._native`: arguments, config
//! files, what the terminal shows, and the Python API. The work itself is done by the other crates.

mod api;
mod cluster;
mod commands;
mod config;
mod failure;
mod grids;
mod host;
mod plugins;
mod process_group;
mod progress;
mod reference;
mod reports;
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
        Ok(arguments) => failure::exit_status(|| arguments.run()),
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code()
        }
    })
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    api::add_to(module)
}
