use std::fmt::Write;

use anyhow::Result;
use arc_files::Fingerprint;
use arc_masking::ChatFormat;
use arc_puzzles::{Grid, Puzzle};
use arc_traces::{Conversation, Message};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::policy::Transcript;

const PYTHON_TOOL: &str = include_str!("../prompts/python_tool.json");

/// How a puzzle is put to a model: the `[harness]` section of a config.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Harness {
    /// Which prompt.
    pub prompt: Prompt,
}

/// A prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    /// Explains the task, the tool and the answer.
    #[default]
    Full,
    /// The grids and one line. The tool works but is not announced, so only a student that was
    /// trained on this prompt knows of it. It saves a small model a few hundred tokens.
    Brief,
}

impl Harness {
    /// An episode up to its first turn.
    pub fn opening(&self, puzzle: &Puzzle, format: &ChatFormat) -> Result<Transcript> {
        let mut grids = String::new();
        for (i, pair) in puzzle.train.iter().enumerate() {
            write_grid(&mut grids, &format!("train{i}_inp"), &pair.input);
            write_grid(&mut grids, &format!("train{i}_out"), &pair.output);
        }
        for (i, input) in puzzle.test_inputs.iter().enumerate() {
            write_grid(&mut grids, &format!("test{i}_inp"), input);
        }
        let text = self.template().replace("{grids}", &grids).trim_end().to_owned();
        let (messages, tools) = (vec![Message::User(text)], self.tools());
        let tokens = format.prompt(&messages, &tools)?;
        Ok(Transcript {
            conversation: Conversation { messages, tools, ..Default::default() },
            tokens,
        })
    }

    /// What traces and adapters record. `wording` changes with any edit of the prompt or schemas.
    pub fn record(&self) -> Value {
        let wording = Fingerprint::of([self.template(), &json!(self.tools()).to_string()]);
        json!({
            "prompt": self.prompt,
            "grid_format": "digits",
            "tools": ["python"],
            "wording": wording,
        })
    }

    /// How a recorded harness differs from this one, if it does.
    pub fn difference(&self, recorded: &Value) -> Option<String> {
        let own = self.record();
        let differs = |key: &&str| recorded[key] != own[key];
        let mut keys: Vec<&str> =
            ["prompt", "grid_format", "tools"].into_iter().filter(differs).collect();
        if keys.is_empty() {
            keys.extend(Some("wording").filter(differs));
        }
        let each = keys
            .iter()
            .map(|key| format!("{key} is {} there and {} here", recorded[key], own[key]));
        (!keys.is_empty()).then(|| each.collect::<Vec<_>>().join("; "))
    }

    fn template(&self) -> &'static str {
        match self.prompt {
            Prompt::Full => include_str!("../prompts/full.md"),
            Prompt::Brief => include_str!("../prompts/brief.md"),
        }
    }

    fn tools(&self) -> Vec<Value> {
        match self.prompt {
            Prompt::Full => vec![serde_json::from_str(PYTHON_TOOL).expect("the schema is JSON")],
            Prompt::Brief => Vec::new(),
        }
    }
}

/// Bare digits cost a third of the tokens that JSON does.
fn write_grid(text: &mut String, name: &str, grid: &Grid) {
    let _ = writeln!(text, "{name} {}x{}", grid.height(), grid.width());
    for row in grid.rows() {
        text.extend(row.iter().map(|colour| char::from(b'0' + colour)));
        text.push('\n');
    }
}
