//! The kinds of task that `env.kind` can name.
//!
//! To add one, write a module that implements [`TaskKind`] and [`crate::Task`], and name it in `KINDS`.
//! Every command can then read, play, train on and evaluate such tasks.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::sync::LazyLock;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

use crate::kind::TaskKind;

const KINDS: &[&dyn TaskKind] = &[
    &crate::puzzles::task::Puzzles,
    &crate::games::task::Games,
    &crate::rows::PythonRows,
    &crate::rows::OpenEnvRows,
];

/// The value of `env.kind`.
#[derive(Clone, Copy)]
pub struct EnvKind(pub &'static dyn TaskKind);

impl EnvKind {
    pub const PUZZLES: Self = Self(&crate::puzzles::task::Puzzles);
    pub const GAMES: Self = Self(&crate::games::task::Games);
    pub const PYTHON: Self = Self(&crate::rows::PythonRows);
    pub const OPENENV: Self = Self(&crate::rows::OpenEnvRows);
}

impl Default for EnvKind {
    fn default() -> Self {
        Self::PUZZLES
    }
}

impl Deref for EnvKind {
    type Target = dyn TaskKind;

    fn deref(&self) -> &Self::Target {
        self.0
    }
}

impl PartialEq for EnvKind {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl fmt::Debug for EnvKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl Serialize for EnvKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for EnvKind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static NAMES: LazyLock<Vec<&str>> =
            LazyLock::new(|| KINDS.iter().map(|kind| kind.name()).collect());

        let name = String::deserialize(deserializer)?;
        match KINDS.iter().find(|kind| kind.name() == name) {
            Some(kind) => Ok(Self(*kind)),
            None => Err(de::Error::unknown_variant(&name, &NAMES)),
        }
    }
}

impl JsonSchema for EnvKind {
    fn schema_name() -> Cow<'static, str> {
        "EnvKind".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let mut choices: Vec<Value> = Vec::new();
        for kind in KINDS {
            let description = kind.description();
            choices
                .push(json!({"type": "string", "const": kind.name(), "description": description}));
        }
        json_schema!({"oneOf": choices})
    }
}
