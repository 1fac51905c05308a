//! The search teacher's second way: a cell defines some operations, and searches for one or two
//! in a row that fit, with a table of colours after them. The cells are in `prompts/search.md`.
//!
//! There, an operation paints with colours from 10 up where only the examples can say which is
//! meant, and the table then says it. A definition may use those above it.

use crate::puzzles::search::hypotheses::recoloured;

const SCRIPT: &str = include_str!("../../../prompts/search.md");

pub(crate) struct Round {
    pub(crate) idea: &'static str,
    pub(crate) cell: &'static str,
}

pub(crate) fn rounds() -> Vec<Round> {
    let round = |section: &'static str| {
        let (idea, cell) = section.split_once("\n```python\n")?;
        Some(Round { idea: idea.trim(), cell })
    };
    SCRIPT.split("\n```\n").filter_map(round).collect()
}

/// The definitions and the expression over `g` for what a search printed, as in `crop flip_lr {}`.
pub(crate) fn program(printed: &str) -> Option<(String, String)> {
    let (names, table) = printed.split_at(printed.find(" {")?);
    let blocks: Vec<&str> = rounds().iter().flat_map(|round| round.cell.split("\n\n")).collect();
    let mut expression = "g".to_owned();
    for name in names.split(' ') {
        blocks.iter().find(|block| name_of(block) == Some(name))?;
        expression = format!("{name}({expression})");
    }
    let mut definitions = String::new();
    for block in blocks.iter().rev() {
        let uses = |name| {
            [&expression, &definitions]
                .iter()
                .any(|text| text.split(ends_word).any(|word| word == name))
        };
        if name_of(block).is_some_and(uses) {
            definitions = format!("{block}\n{definitions}");
        }
    }
    if table != " {}" {
        expression = recoloured(table.trim(), &expression);
    }
    Some((definitions, expression))
}

/// The function that a block defines, or the module that it imports.
fn name_of(block: &str) -> Option<&str> {
    let rest = block.strip_prefix("def ").or_else(|| block.strip_prefix("from scipy import "))?;
    rest.split(ends_word).next()
}

fn ends_word(letter: char) -> bool {
    !letter.is_alphanumeric() && letter != '_'
}
