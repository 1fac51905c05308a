//! The prompt of a puzzle and the schemas of its tools, as the harness's options decide them.

use anyhow::Result;
use arc_data::puzzles::{COLOUR_NAMES, Puzzle};
use arc_masking::ChatFormat;
use arc_rollout::Segment;
use serde_json::Value;

use super::wording::{part, tool_schema};
use crate::harness::{Answer, Harness, Prompt, PythonTool};

impl Harness {
    /// A puzzle's episode before its first turn.
    pub fn opening(&self, puzzle: &Puzzle, format: &ChatFormat) -> Result<Segment> {
        Segment::new(self.request(puzzle), self.announced(&self.built_in_tools()), format)
    }

    /// The user's message that presents the puzzle.
    pub fn request(&self, puzzle: &Puzzle) -> String {
        self.prompt_with(&self.grids(puzzle))
    }

    /// The part of [`Self::request`] that writes out the puzzle's grids.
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

    /// The schemas of the built-in tools that are switched on, whether or not the prompt shows them.
    pub fn built_in_tools(&self) -> Vec<Value> {
        let mut names = Vec::new();
        match self.python {
            PythonTool::Stateful => names.push("python"),
            PythonTool::Stateless => names.push("stateless python"),
            PythonTool::None => {}
        }
        if self.utils {
            names.push("lookup_util");
        }
        if self.think {
            names.push("think");
        }
        if self.answer == Answer::Grid {
            names.push("submit_grid");
        }
        names.into_iter().map(tool_schema).collect()
    }

    /// The schemas that the prompt shows: all of `tools`, or none under the brief prompt.
    pub(crate) fn announced(&self, tools: &[Value]) -> Vec<Value> {
        if self.prompt == Prompt::Full { tools.to_vec() } else { Vec::new() }
    }

    /// The user's message around the text of a puzzle's `grids`.
    pub(crate) fn prompt_with(&self, grids: &str) -> String {
        match self.prompt {
            Prompt::Brief => {
                let instruction = part(&format!("brief {}", self.answer.name()));
                join_non_empty(&[instruction, &self.colour_legend(), grids], "\n")
            }
            Prompt::Full => {
                let goal = part(&format!("goal of {}", self.answer.name()));
                let paragraphs: [&str; 5] = [
                    &part("task").replace("{goal}", goal),
                    &self.grid_format_paragraph(),
                    grids,
                    &self.tools_paragraph(),
                    &self.answer_paragraph(),
                ];
                join_non_empty(&paragraphs, "\n\n")
            }
        }
    }

    /// Names the colour of each digit. Empty unless `legend` is on.
    fn colour_legend(&self) -> String {
        if !self.legend {
            return String::new();
        }
        let colours: Vec<String> = COLOUR_NAMES
            .iter()
            .enumerate()
            .map(|(digit, name)| format!("{digit} {name}"))
            .collect();
        part("legend").replace("{colours}", &colours.join(", "))
    }

    fn grid_format_paragraph(&self) -> String {
        join_non_empty(&[part(self.grid_format.name()), part("size"), &self.colour_legend()], " ")
    }

    fn tools_paragraph(&self) -> String {
        let mut sentences = Vec::new();
        if self.python != PythonTool::None {
            sentences.push(part("python"));
        }
        if self.python == PythonTool::Stateless {
            sentences.push(part("stateless"));
        }
        if self.utils {
            sentences.push(part("utils"));
        }
        join_non_empty(&sentences, " ")
    }

    fn answer_paragraph(&self) -> String {
        let mut sentences = vec![part(self.answer.name())];
        if self.check {
            sentences.push(part("check"));
        }
        join_non_empty(&sentences, " ")
    }
}

fn join_non_empty(texts: &[&str], separator: &str) -> String {
    let non_empty: Vec<&str> = texts.iter().copied().filter(|text| !text.is_empty()).collect();
    non_empty.join(separator)
}
