use serde::{Deserialize, Serialize};

use crate::wording::wording;

const BUILT_IN: [&str; 4] = ["analyst", "validator", "implementer", "tester"];

/// A part that the model plays in one segment of an episode: a built-in one's name, or
/// `{ name, prompt }`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Spelling")]
pub struct Persona {
    pub(crate) name: String,
    /// What it is told to do.
    pub(crate) prompt: String,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a persona is a name, or `{ name, prompt }`")]
enum Spelling {
    Name(String),
    Table { name: String, prompt: String },
}

impl TryFrom<Spelling> for Persona {
    type Error = String;

    fn try_from(spelling: Spelling) -> Result<Self, String> {
        match spelling {
            Spelling::Table { name, prompt } => Ok(Self { name, prompt }),
            Spelling::Name(name) if BUILT_IN.contains(&&name[..]) => {
                Ok(Self { prompt: wording(&name).to_owned(), name })
            }
            Spelling::Name(name) => Err(format!(
                "`{name}` is none of {}; word it yourself as `{{ name, prompt }}`",
                BUILT_IN.join(", ")
            )),
        }
    }
}
