//! The `arc-train` command, built as the Python module `arc_train._native`. This crate parses the
//! arguments, draws what the terminal shows, and holds all calls between Rust and Python.
//! It must not know how a model is trained or an episode is played: the other crates do that work.

mod commands;
mod events;
mod failure;
mod figures;
mod grids;
mod progress;
mod python;
mod reference;
mod table;
mod terminal;
mod transcript;

use std::ffi::OsString;

use clap::Parser;
use pyo3::prelude::*;

use crate::commands::Arguments;

/// Runs one command line, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> i32 {
    // The GIL is released, because libtorch refuses to run a backward pass while it is held.
    py.detach(|| run_command_line(arguments))
}

fn run_command_line(arguments: Vec<OsString>) -> i32 {
    let arguments = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        // clap also returns the text of --help and --version as an error.
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code();
        }
    };

    failure::exit_status(|| {
        if events::are_enabled() {
            events::end_with_the_caller()?;
        }
        arguments.run()
    })
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    crate::python::api::add_to(module)
}
