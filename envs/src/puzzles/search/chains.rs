//! The search teacher's second phase. In each round, a Python cell defines some grid operations,
//! and searches for a chain of one or two that fits the examples when a table of colours is applied
//! after it.
//!
//! The cells are in `prompts/search.md`. Where only the examples can tell which colour an operation
//! should paint with, the operation uses a placeholder from 10 up, and the table maps it to the
//! real colour. A definition in that file may use the definitions above it.

use crate::puzzles::search::hypotheses::recoloured;

const SCRIPT: &str = include_str!("../../../prompts/search.md");

/// One tool call of the search.
pub(crate) struct Round {
    /// The reasoning that comes before the call.
    pub(crate) idea: &'static str,
    /// The Python code of the call.
    pub(crate) cell: &'static str,
}

/// The Python code for a chain of operations.
pub(crate) struct ChainCode {
    /// The functions and imports that the expression needs.
    pub(crate) definitions: String,
    /// An expression over the input array `g`.
    pub(crate) expression: String,
}

pub(crate) fn rounds() -> Vec<Round> {
    let parse_round = |section: &'static str| {
        let (idea, cell) = section.split_once("\n```python\n")?;
        Some(Round { idea: idea.trim(), cell })
    };
    SCRIPT.split("\n```\n").filter_map(parse_round).collect()
}

/// Turns what a round printed into code. A successful round prints the names of the operations and
/// the table of colours, such as `crop flip_lr {}`. Any other output gives `None`.
pub(crate) fn code_for(printed: &str) -> Option<ChainCode> {
    let (names, table) = printed.split_at(printed.find(" {")?);
    let blocks: Vec<&str> = rounds().iter().flat_map(|round| round.cell.split("\n\n")).collect();

    let mut expression = "g".to_owned();
    for name in names.split(' ') {
        if !blocks.iter().any(|block| defined_name(block) == Some(name)) {
            return None;
        }
        expression = format!("{name}({expression})");
    }

    // A block can use only earlier blocks, so one backward pass finds every block that is needed.
    let mut definitions = String::new();
    for block in blocks.iter().rev() {
        let is_needed = defined_name(block)
            .is_some_and(|name| mentions(&expression, name) || mentions(&definitions, name));
        if is_needed {
            definitions = format!("{block}\n{definitions}");
        }
    }

    if table != " {}" {
        expression = recoloured(table.trim(), &expression);
    }
    Some(ChainCode { definitions, expression })
}

/// The name of the function that a block defines, or of the module that it imports.
fn defined_name(block: &str) -> Option<&str> {
    let rest = block.strip_prefix("def ").or_else(|| block.strip_prefix("from scipy import "))?;
    rest.split(ends_identifier).next()
}

fn mentions(code: &str, identifier: &str) -> bool {
    code.split(ends_identifier).any(|word| word == identifier)
}

fn ends_identifier(character: char) -> bool {
    !character.is_alphanumeric() && character != '_'
}
