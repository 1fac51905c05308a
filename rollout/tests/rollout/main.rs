//! The crate's integration tests. They form one program, so that they are linked only once.

mod harmony;
mod pool;
