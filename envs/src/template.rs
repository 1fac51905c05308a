//! Fills in the `{{name}}` placeholders of a prompt template.
//!
//! Single braces stay as they are, so `\boxed{answer}` does not give a row's `answer` field away.

/// Replaces each placeholder with `value_of` its name, or fails with the first name that has no
/// value. A value is never searched for further placeholders.
pub(crate) fn fill(
    template: &str,
    value_of: impl Fn(&str) -> Option<String>,
) -> Result<String, &str> {
    let mut filled = String::new();
    let mut rest = template;
    while let Some(start) = rest.find("{{") {
        filled += &rest[..start];
        match rest[start + 2..].split_once("}}") {
            Some((inner, after)) if is_name(inner.trim()) => {
                let name = inner.trim();
                filled += &value_of(name).ok_or(name)?;
                rest = after;
            }
            // Only one brace is skipped, because the second may open a placeholder: `{{{name}}}`.
            _ => {
                filled.push('{');
                rest = &rest[start + 1..];
            }
        }
    }
    Ok(filled + rest)
}

fn is_name(text: &str) -> bool {
    let can_start_name = |c: char| c.is_alphabetic() || c == '_';
    let can_be_in_name = |c: char| c.is_alphanumeric() || "_-. ".contains(c);
    text.starts_with(can_start_name) && text.chars().all(can_be_in_name)
}
