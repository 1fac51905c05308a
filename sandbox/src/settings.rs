use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// The `[sandbox]` section of a config.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSettings {
    /// What confines the code.
    #[default(Isolation::Auto)]
    pub isolation: Isolation,
    /// The interpreter, which needs Python 3.11 and numpy. By default the one that runs arc-train.
    pub python: Option<PathBuf>,
    /// The longest that one call may compute or sleep. Waiting for a core does not count.
    #[default = 10.0]
    pub timeout_seconds: f64,
    /// The address space of a session, the interpreter's own included.
    #[default = 2048]
    pub memory_mb: u64,
    /// What a session may keep in its scratch folder.
    #[default = 64]
    pub scratch_mb: u64,
    /// The most that one call may print. The middle of longer output is left out.
    #[default = 4000]
    pub output_bytes: usize,
}

/// What keeps a session from the machine's files. The first three also filter system calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// Landlock where the kernel has it, and else bubblewrap. With neither, nothing runs.
    Auto,
    /// Landlock.
    Landlock,
    /// bubblewrap's namespaces.
    Bubblewrap,
    /// Nothing but the limits on time, memory and output. The code can read the answers.
    #[serde(alias = "off")]
    None,
}

impl SandboxSettings {
    /// The same settings, with `python` as the interpreter unless they name one.
    pub fn or_python(self, python: PathBuf) -> Self {
        Self { python: self.python.or(Some(python)), ..self }
    }
}
