//! Personas: roles that the model plays one after another within an episode, each in a fresh context.

use serde::{Deserialize, Serialize};

use crate::wording::wording;

/// The personas whose prompts are in `prompts/episode.md`.
const BUILT_IN_NAMES: [&str; 4] = ["analyst", "validator", "implementer", "tester"];

/// One role. A config gives the name of a built-in persona, or `{ name, prompt }`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "PersonaEntry")]
pub struct Persona {
    pub(crate) name: String,
    /// What the model is told to do in this role.
    pub(crate) prompt: String,
}

/// An entry of `harness.personas`, as the config has it.
#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a persona is a name, or `{ name, prompt }`")]
enum PersonaEntry {
    Name(String),
    Table { name: String, prompt: String },
}

impl TryFrom<PersonaEntry> for Persona {
    type Error = String;

    fn try_from(entry: PersonaEntry) -> Result<Self, String> {
        match entry {
            PersonaEntry::Table { name, prompt } => Ok(Self { name, prompt }),
            PersonaEntry::Name(name) if BUILT_IN_NAMES.contains(&name.as_str()) => {
                let prompt = wording(&name).to_owned();
                Ok(Self { name, prompt })
            }
            PersonaEntry::Name(name) => Err(format!(
                "`{name}` is none of {}; write a persona of your own as `{{ name, prompt }}`",
                BUILT_IN_NAMES.join(", ")
            )),
        }
    }
}
