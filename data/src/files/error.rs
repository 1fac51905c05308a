//! Errors that tell the user what to do next. A command prints the hint on a line of its own.

use std::io;
use std::path::Path;

const HINT_LINE: &str = "\nhint: ";

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct HintedError {
    message: String,
    hint: String,
    is_bad_input: bool,
}

/// A mistake in a file, a key or an argument, which `message` names. The command exits with status 2.
pub fn bad_input(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    HintedError { message: message.into(), hint: hint.into(), is_bad_input: true }.into()
}

/// Any other failure for which there is advice. The command exits with status 1.
pub fn failure(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    HintedError { message: message.into(), hint: hint.into(), is_bad_input: false }.into()
}

/// Whether the error came from [`bad_input`], whatever context it has gained since.
pub fn is_bad_input(error: &anyhow::Error) -> bool {
    error.downcast_ref::<HintedError>().is_some_and(|hinted| hinted.is_bad_input)
}

pub fn hint_of(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<HintedError>().map(|hinted| hinted.hint.as_str())
}

/// The error and its hint as one text, for Python's exceptions and for messages between ranks.
pub fn text_with_hint(error: &anyhow::Error) -> String {
    match hint_of(error) {
        Some(hint) => format!("{error:#}{HINT_LINE}{hint}"),
        None => format!("{error:#}"),
    }
}

/// The inverse of [`text_with_hint`]. `None` if the text has no hint.
pub fn failure_from_text(text: &str) -> Option<anyhow::Error> {
    text.split_once(HINT_LINE).map(|(message, hint)| failure(message, hint))
}

/// A hint for an unknown name: the nearest known one, or all of them when none is near.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let unknown = unknown.to_lowercase();
    let likeness = |name: &&str| strsim::jaro_winkler(&unknown, name);
    match known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(&nearest) >= 0.75 => format!("did you mean `{nearest}`?"),
        _ => format!("choose from: {}", known.join(", ")),
    }
}

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> anyhow::Error {
    let (cause, hint) = match error.kind() {
        io::ErrorKind::NotFound => {
            ("no such file".to_owned(), "relative paths start at the working directory")
        }
        io::ErrorKind::IsADirectory => ("it is a folder".to_owned(), "name a file inside it"),
        _ => (error.to_string(), "check that the file is whole and that you may read it"),
    };
    bad_input(format!("cannot read {}: {cause}", path.display()), hint)
}

#[cfg(test)]
mod tests {
    use super::suggest;

    #[test]
    fn a_typo_gets_the_nearest_name_and_a_stranger_gets_the_list() {
        let known = ["epochs", "learning_rate", "batch_size"];
        assert_eq!(suggest("learnig_rate", known), "did you mean `learning_rate`?");
        assert_eq!(suggest("zzz", known), "choose from: epochs, learning_rate, batch_size");
    }
}
