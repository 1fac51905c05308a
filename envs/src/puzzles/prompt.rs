//! The prompt of a puzzle and the schemas of its tools, as the harness's options decide them.

use anyhow::Result;
use arc_data::puzzles::{COLOUR_NAMES, Puzzle};
use arc_masking::ChatFormat;
use arc_rollout::Segment;
use serde_json::Value;

use super::wording::{part, schema};
use crate::harness::{Answer, Harness, Prompt, PythonTool};

impl Harness {
    /// An episode up to its first turn.
    pub fn opening(&self, puzzle: &Puzzle, format: &ChatFormat) -> Result<Segment> {
        Segment::new(self.request(puzzle), self.announced(&self.built_in_tools()), format)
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

    /// The schemas of the tools that work.
    pub fn built_in_tools(&self) -> Vec<Value> {
        let all = [
            (self.python == PythonTool::Stateful, "python"),
            (self.python == PythonTool::Stateless, "stateless python"),
            (self.utils, "lookup_util"),
            (self.think, "think"),
            (self.answer == Answer::Grid, "submit_grid"),
        ];
        all.into_iter().filter(|(is_on, _)| *is_on).map(|(_, name)| schema(name)).collect()
    }

    /// The schemas that the prompt shows of `tools`. The brief prompt shows none.
    pub(crate) fn announced(&self, tools: &[Value]) -> Vec<Value> {
        if self.prompt == Prompt::Full { tools.to_vec() } else { Vec::new() }
    }

    pub(crate) fn prompt_with(&self, grids: &str) -> String {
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
