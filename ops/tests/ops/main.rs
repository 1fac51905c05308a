//! The crate's integration tests, as one program so that they are linked once.

mod offload;
mod packed_matrix;
mod plain;
mod verify;
