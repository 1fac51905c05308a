//! The crate's integration tests, as one program so that they are linked once.

mod fine_tune;
mod fuzz;
mod mutation;
