//! The Python processes that run a user's environment class, tools and reward functions.
//!
//! The user's code is trusted and is not sandboxed. It gets processes of its own so that a call can
//! time out, and a crash costs only one episode. The Python half is `python/arc_train/envs`.

mod pool;
mod process;

pub use pool::Warn;
pub(crate) use pool::{Lease, WorkerPool};
pub(crate) use process::{Exception, Launcher, Worker};
