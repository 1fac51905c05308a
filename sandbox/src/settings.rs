//! The user's settings for the sandbox.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// The `[sandbox]` section of a config.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSettings {
    /// How model-written code is isolated from the machine.
    #[default(Isolation::Auto)]
    pub isolation: Isolation,
    /// The Python interpreter, version 3.11 or later with numpy. The default is the interpreter that
    /// runs arc-train.
    pub python: Option<PathBuf>,
    /// How long one call may compute or sleep. Time spent waiting for a core does not count.
    #[default = 10.0]
    pub timeout_seconds: f64,
    /// The limit on a session's address space, including what the interpreter itself uses.
    #[default = 2048]
    pub memory_mb: u64,
    /// How much a session may store in its scratch folder.
    #[default = 64]
    pub scratch_mb: u64,
    /// How much of one call's printed output is kept. The middle of longer output is left out.
    #[default = 4000]
    pub output_bytes: usize,
}

/// How a session is kept away from the machine's files. All but `none` also filter system calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// Landlock if the kernel has it, and otherwise bubblewrap. If neither works, no code is run.
    Auto,
    /// The kernel's Landlock rules.
    Landlock,
    /// Namespaces, set up by the `bwrap` program.
    Bubblewrap,
    /// No isolation, only the limits on time, memory and output. The code can read the answers.
    #[serde(alias = "off")]
    None,
}

impl SandboxSettings {
    /// Makes `python` the interpreter, unless the settings already name an interpreter.
    pub fn or_python(self, python: PathBuf) -> Self {
        Self { python: self.python.or(Some(python)), ..self }
    }
}
