//! All calls between Rust and Python. `api` is what Python calls. The other modules call Python for
//! the model hub, torchrun, torch.distributed, transformers and users' functions.
//! Nothing here knows of command-line arguments or the terminal.

pub(crate) mod api;
mod backbone;
pub(crate) mod cluster;
pub(crate) mod devices;
pub(crate) mod doctor;
mod exceptions;
mod graphs;
pub(crate) mod host;
pub(crate) mod hub;
pub(crate) mod plugins;
mod process_group;
pub(crate) mod reports;
