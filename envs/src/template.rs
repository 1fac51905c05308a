//! `{{name}}` in a prompt. Single braces stay as they are, so `\boxed{answer}` gives nothing away.

/// Fails with the first name that has no value. A value is never searched for further names.
pub(crate) fn fill(
    mut template: &str,
    value_of: impl Fn(&str) -> Option<String>,
) -> Result<String, &str> {
    let mut text = String::new();
    while let Some(start) = template.find("{{") {
        let inner = template[start + 2..].split_once("}}").map(|(name, rest)| (name.trim(), rest));
        match inner.filter(|(name, _)| is_name(name)) {
            Some((name, rest)) => {
                text.extend([&template[..start], &value_of(name).ok_or(name)?]);
                template = rest;
            }
            None => {
                text += &template[..=start];
                template = &template[start + 1..];
            }
        }
    }
    Ok(text + template)
}

fn is_name(text: &str) -> bool {
    let is_inner = |c: char| c.is_alphanumeric() || "_-. ".contains(c);
    text.starts_with(|c: char| c.is_alphabetic() || c == '_') && text.chars().all(is_inner)
}
