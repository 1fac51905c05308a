//! Python interpreters that the kernel confines, forked from a warm parent.
//!
//! What the code does, crashes included, is an [`Outcome`]. An `Err` is always a failure of ours.
//! This crate knows nothing of ARC, and nothing enters a session except through its methods.

mod bubblewrap;
mod clock;
mod contents;
mod excerpt;
mod filesystem;
mod fork_server;
mod interpreter;
mod landlock_rules;
mod library;
mod parent;
mod process;
mod session;
mod settings;
mod syscalls;
mod turns;

pub use contents::Contents;
pub use excerpt::excerpt;
pub use fork_server::ForkServer;
pub use session::{Outcome, Sandbox, Session, Start};
pub use settings::{Isolation, SandboxSettings};
