use std::path::PathBuf;

/// What sets one sandbox's sessions apart from another's, beside the settings.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// Paths that stay unreadable even among the interpreter's libraries.
    pub hidden: Vec<PathBuf>,
    /// Python packages that do so, wherever the interpreter has them.
    pub hidden_packages: Vec<&'static str>,
    /// Names and sources, each after those that it imports. They run once, before any session forks.
    pub modules: Vec<(&'static str, &'static str)>,
}

impl Contents {
    pub fn hiding(hidden: Vec<PathBuf>) -> Self {
        Self { hidden, ..Self::default() }
    }
}
