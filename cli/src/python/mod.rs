//! All that crosses between Rust and Python: the Python API, and what jobs ask of Python (the model
//! hub, torchrun, torch.distributed, transformers and users' functions).
//! It knows no arguments or terminal.

pub(crate) mod api;
mod backbone;
pub(crate) mod cluster;
pub(crate) mod doctor;
mod graphs;
pub(crate) mod host;
mod plugins;
mod process_group;
pub(crate) mod reports;
