use std::collections::BTreeSet;

use anyhow::Result;
use arc_data::files::Fingerprint;
use arc_data::puzzles::{COLOUR_NAMES, Puzzle};
use arc_masking::ChatFormat;
use arc_rollout::Segment;
use arc_sandbox::excerpt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::grid_format::GridFormat;
use super::wording::{part, schema};

/// How a puzzle is put to a model: the `[harness]` section of a config. Every option is off by
/// default, as what is learnt under a simple harness carries over better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Harness {
    /// Which prompt.
    pub prompt: Prompt,
    /// How the prompt spells grids.
    pub grid_format: GridFormat,
    /// The prompt names the ten colours.
    pub legend: bool,
    /// The interpreter.
    pub python: PythonTool,
    /// Offer a `think` tool, which does nothing.
    pub think: bool,
    /// Announce `arc_utils`, and offer `lookup_util`.
    pub utils: bool,
    /// What ends an episode.
    pub answer: Answer,
    /// Send back a program that does not reproduce the training pairs, with its first fault. One
    /// that never does earns 0.
    pub check: bool,
}

/// A prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    /// Explains the task, the tools and the answer.
    #[default]
    Full,
    /// The grids and one line. The tools work but are not announced, so only a student that was
    /// trained on this prompt knows of them. It saves a small model a few hundred tokens.
    Brief,
}

/// The `python` tool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PythonTool {
    /// Variables last from call to call.
    #[default]
    Stateful,
    /// Each call has a fresh interpreter.
    Stateless,
    /// There is none: plain chain of thought.
    None,
}

/// A kind of answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// A code block that defines `transform`.
    #[default]
    Program,
    /// A call of `submit_grid` for each test input. The last of them ends the episode.
    Grid,
}

impl Answer {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Grid { "grid" } else { "program" }
    }
}

impl Harness {
    /// An episode up to its first turn.
    pub fn opening(&self, puzzle: &Puzzle, format: &ChatFormat) -> Result<Segment> {
        Segment::new(self.request(puzzle), self.announced(), format)
    }

    /// The user's message that puts the puzzle.
    pub fn request(&self, puzzle: &Puzzle) -> String {
        self.prompt_with(&self.grids(puzzle))
    }

    /// The part of that which spells the grids.
    pub fn grids(&self, puzzle: &Puzzle) -> String {
        let mut grids = String::new();
        for (i, pair) in puzzle.train.iter().enumerate() {
            grids += &self.grid_format.spell(&format!("train{i}_inp"), &pair.input);
            grids += &self.grid_format.spell(&format!("train{i}_out"), &pair.output);
        }
        for (i, input) in puzzle.test_inputs.iter().enumerate() {
            grids += &self.grid_format.spell(&format!("test{i}_inp"), input);
        }
        grids.trim_end().to_owned()
    }

    /// What traces and adapters record. Options that are off are left out, so a new option
    /// changes no record. `wording` changes with any edit of the prompt or the schemas.
    pub fn record(&self) -> Value {
        let tools: Vec<Value> =
            self.tools().iter().map(|tool| tool["function"]["name"].clone()).collect();
        let mut record =
            json!({"prompt": self.prompt, "grid_format": self.grid_format, "tools": tools});
        let (own, default) = (json!(self), json!(Self::default()));
        for (key, value) in own.as_object().into_iter().flatten() {
            if *value != default[key] {
                record[key] = value.clone();
            }
        }
        record["wording"] =
            Fingerprint::of([self.prompt_with(""), json!(self.announced()).to_string()]).into();
        record
    }

    /// How a recorded harness differs from this one, if it does.
    pub fn difference(&self, recorded: &Value) -> Option<String> {
        harness_difference(recorded, &self.record())
    }

    /// The schemas of the tools that work.
    pub fn tools(&self) -> Vec<Value> {
        let all = [
            (self.python == PythonTool::Stateful, "python"),
            (self.python == PythonTool::Stateless, "stateless python"),
            (self.utils, "lookup_util"),
            (self.think, "think"),
            (self.answer == Answer::Grid, "submit_grid"),
        ];
        all.into_iter().filter(|(is_on, _)| *is_on).map(|(_, name)| schema(name)).collect()
    }

    pub(super) fn announced(&self) -> Vec<Value> {
        if self.prompt == Prompt::Full { self.tools() } else { Vec::new() }
    }

    fn prompt_with(&self, grids: &str) -> String {
        let colours =
            COLOUR_NAMES.iter().enumerate().map(|(digit, name)| format!("{digit} {name}"));
        let legend = part("legend").replace("{colours}", &colours.collect::<Vec<_>>().join(", "));
        let join = |pieces: &[(bool, &str)], between: &str| {
            let chosen = pieces.iter().filter(|(is_on, text)| *is_on && !text.is_empty());
            chosen.map(|(_, text)| *text).collect::<Vec<_>>().join(between)
        };
        let answer = self.answer.name();
        if self.prompt == Prompt::Brief {
            let brief = part(&format!("brief {answer}"));
            return join(&[(true, brief), (self.legend, &legend), (true, grids)], "\n");
        }
        let task = part("task").replace("{goal}", part(&format!("goal of {answer}")));
        let spelling =
            [(true, part(self.grid_format.name())), (true, part("size")), (self.legend, &legend)];
        let tools = [
            (self.python != PythonTool::None, part("python")),
            (self.python == PythonTool::Stateless, part("stateless")),
            (self.utils, part("utils")),
        ];
        let ending = [(true, part(answer)), (self.check, part("check"))];
        let paragraphs =
            [task, join(&spelling, " "), grids.to_owned(), join(&tools, " "), join(&ending, " ")];
        join(&paragraphs.each_ref().map(|text| (true, &text[..])), "\n\n")
    }
}

/// How one record of a harness differs from another, if it does. A run with several environments
/// has a list, and each recorded entry must then be among `own`.
pub fn harness_difference(recorded: &Value, own: &Value) -> Option<String> {
    let list = |value| Value::as_array(value).map_or(std::slice::from_ref(value), Vec::as_slice);
    let owns = list(own);
    list(recorded).iter().find_map(|recorded| {
        let counterpart =
            owns.iter().find(|own| own["name"] == recorded["name"]).or(owns.first())?;
        let is_missing = owns.iter().all(|own| difference(recorded, own).is_some());
        difference(recorded, counterpart).filter(|_| is_missing)
    })
}

fn difference(recorded: &Value, own: &Value) -> Option<String> {
    let options = json!(Harness::default());
    let named = [&options, own, recorded].into_iter().filter_map(Value::as_object).flatten();
    let mut seen = BTreeSet::from(["wording", "name"]);
    let differs = |key: &&str| recorded[key] != own[key];
    let mut keys: Vec<&str> =
        named.map(|(key, _)| &key[..]).filter(|key| seen.insert(key)).filter(differs).collect();
    if keys.is_empty() {
        keys.extend(Some("wording").filter(differs));
    }
    let value = |of: &Value, key: &str| match of.get(key).or(options.get(key)) {
        Some(value) => excerpt(&value.to_string(), 160).replace('\n', " "),
        None => "unset".to_owned(),
    };
    let each = keys
        .iter()
        .map(|key| format!("{key} is {} there and {} here", value(recorded, key), value(own, key)));
    (!keys.is_empty()).then(|| each.collect::<Vec<_>>().join("; "))
}
