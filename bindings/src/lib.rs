//! All that crosses between Rust and Python: the Python API, and what jobs ask of Python (the model
//! hub, torchrun, torch.distributed, transformers and users' functions).
//! It knows no arguments or terminal.

pub mod api;
mod backbone;
pub mod cluster;
pub mod doctor;
mod graphs;
pub mod host;
mod plugins;
mod process_group;
pub mod reports;
