//! Runs untrusted Python in processes that the kernel confines.
//!
//! A [`Sandbox`] keeps a warm parent: a Python process that has imported numpy. Each [`Session`] is
//! a process forked from that parent, which confines itself before it reads any code. The Python
//! half is in `python/arc_train/sandbox_worker`.
//!
//! Whatever the untrusted code does, a crash included, is reported as an [`CallOutcome`]. An `Err`
//! always means that the sandbox itself or the machine has failed.
//!
//! This crate knows nothing of ARC, and nothing enters a session except through its methods.

mod bubblewrap;
mod clock;
mod contents;
mod embedded_python;
mod excerpt;
mod fork_server;
mod interpreter;
mod landlock_rules;
mod parent;
mod process;
mod sandbox;
mod scratch;
mod semaphore;
mod session;
mod settings;
mod spawner;
mod syscalls;
mod view;

pub use contents::Contents;
pub use excerpt::excerpt;
pub use fork_server::ForkServer;
pub use sandbox::Sandbox;
pub use session::{CallOutcome, Session, Start};
pub use settings::{Isolation, SandboxSettings};
