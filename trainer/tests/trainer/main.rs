//! The crate's integration tests, as one program so that they are linked once.

mod balance;
mod batching;
mod memory_plans;
mod parity;
mod precision;
mod reference;
