//! Finds the Python program in a model's final answer, which is Markdown.

use std::str::Lines;

const FENCE: &str = "```";

/// The names under which a program may define its function, in order of preference.
const FUNCTION_NAMES: [&str; 2] = ["transform", "solution"];

/// The last fenced code block of `text` that defines `transform` or `solution`.
pub fn extract_program(text: &str) -> Option<String> {
    code_blocks(text).into_iter().rfind(|block| defined_function(block).is_some())
}

/// The first of [`FUNCTION_NAMES`] that `program` defines at its top level.
pub(crate) fn defined_function(program: &str) -> Option<&'static str> {
    FUNCTION_NAMES.into_iter().find(|name| program.lines().any(|line| defines(line, name)))
}

/// Whether `line` starts with `def NAME(` or `NAME =`. The comparison `NAME ==` does not count.
fn defines(line: &str, name: &str) -> bool {
    let (statement, delimiter) = match line.strip_prefix("def ") {
        Some(after_def) => (after_def.trim_start(), '('),
        None => (line, '='),
    };
    let Some(after_name) = statement.strip_prefix(name) else {
        return false;
    };
    after_name.trim_start().strip_prefix(delimiter).is_some_and(|rest| !rest.starts_with('='))
}

/// The code of each fenced block. This is more lenient than Markdown, because models open a fence
/// at the end of a sentence, indent blocks in lists, and forget to close the last block.
fn code_blocks(text: &str) -> Vec<String> {
    let mut blocks = Vec::new();
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        // Fences that pair up within a line are inline code.
        let opens_block = line.matches(FENCE).count() % 2 == 1;
        if opens_block {
            let before_fence = line.split(FENCE).next().unwrap_or_default();
            let indent = if before_fence.trim().is_empty() { before_fence } else { "" };
            blocks.push(read_block(&mut lines, indent));
        }
    }
    blocks
}

/// Consumes lines up to and including the closing fence, and returns their code without `indent`.
fn read_block(lines: &mut Lines, indent: &str) -> String {
    let mut block = String::new();
    for line in lines {
        let line = line.strip_prefix(indent).unwrap_or(line);
        if let Some(before_fence) = line.trim_end().strip_suffix(FENCE) {
            // The closing fence may follow code on the same line.
            let code = before_fence.trim_end_matches('`');
            if !code.trim().is_empty() {
                block.push_str(code);
                block.push('\n');
            }
            break;
        }
        block.push_str(line);
        block.push('\n');
    }
    block
}

#[cfg(test)]
mod tests {
    use super::extract_program;

    #[test]
    fn the_answer_is_the_last_block_that_defines_the_function() {
        let program = "def transform(g):\n    return g\n";
        let cases = [
            format!("```python\ndef transform(g): pass\n```\nBetter:\n```python\n{program}```"),
            format!("```\n{program}```\nUse it so:\n```python\ntransform(x) == y\n```"),
            format!("Use ```code``` here: ```py\n{program}"),
            format!("```python\r\n{}```", program.replace('\n', "\r\n")),
            format!("```python\n{}```", program.trim_end()),
            "1. Answer:\n   ```python\n   def transform(g):\n       return g\n   ```".to_owned(),
        ];
        for text in cases {
            assert_eq!(extract_program(&text).as_deref(), Some(program), "{text}");
        }
        assert!(extract_program("```\nsolution = lambda g: g\n```").is_some());
        for text in [program, "```\ndef transformed(g): pass\n```", "```\ntransform == 1\n```"] {
            assert_eq!(extract_program(text), None, "{text}");
        }
    }
}
