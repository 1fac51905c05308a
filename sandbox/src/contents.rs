//! What a caller adds to a sandbox's sessions, and what it hides from them.

use std::path::PathBuf;

/// The part of a sandbox's setup that the calling code decides, and the user's config does not.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// Paths that stay unreadable, even if they lie among the interpreter's libraries.
    pub hidden: Vec<PathBuf>,
    /// Python packages that stay unreadable, wherever the interpreter has them installed.
    pub hidden_packages: Vec<&'static str>,
    /// Python modules that sessions can import, as pairs of name and source. List each module after
    /// the modules that it imports. They run once, in the parent, before any session is forked.
    pub modules: Vec<(&'static str, &'static str)>,
}

impl Contents {
    /// Hides these paths, and adds nothing.
    pub fn hiding(hidden: Vec<PathBuf>) -> Self {
        Self { hidden, ..Self::default() }
    }
}
