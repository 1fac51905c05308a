/// The names under which a program may define its function, in order of preference.
const FUNCTIONS: [&str; 2] = ["transform", "solution"];

/// The last fenced code block of `text` that defines `transform` or `solution`.
pub fn extract_program(text: &str) -> Option<String> {
    code_blocks(text).into_iter().rfind(|block| function_of(block).is_some())
}

pub(crate) fn function_of(program: &str) -> Option<&'static str> {
    FUNCTIONS.into_iter().find(|name| program.lines().any(|line| defines(line, name)))
}

fn defines(line: &str, name: &str) -> bool {
    let (rest, next) = match line.strip_prefix("def ") {
        Some(rest) => (rest.trim_start(), '('),
        None => (line, '='),
    };
    let rest = rest.strip_prefix(name).and_then(|rest| rest.trim_start().strip_prefix(next));
    rest.is_some_and(|rest| !rest.starts_with('='))
}

/// Models open a fence at the end of a sentence, indent it in lists, and forget to close the last.
fn code_blocks(text: &str) -> Vec<String> {
    let mut blocks = Vec::new();
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        // Fences that pair up within a line are inline code.
        if line.matches("```").count() % 2 == 0 {
            continue;
        }
        let before = line.split("```").next().unwrap_or_default();
        let indent = if before.trim().is_empty() { before } else { "" };
        let mut block = String::new();
        for line in lines.by_ref() {
            let line = line.strip_prefix(indent).unwrap_or(line);
            let closed = line.trim_end().strip_suffix("```").map(|code| code.trim_end_matches('`'));
            if closed.is_none_or(|code| !code.trim().is_empty()) {
                block.extend([closed.unwrap_or(line), "\n"]);
            }
            if closed.is_some() {
                break;
            }
        }
        blocks.push(block);
    }
    blocks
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
