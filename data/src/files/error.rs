//! Errors that tell the user what to do next. A command prints the hint on a line of its own.

use std::io;
use std::path::Path;

/// Separates the message from the hint when an error is passed around as text.
const HINT_LINE: &str = "\nhint: ";

/// A known name is suggested for a typo if their Jaro-Winkler similarity is at least this.
const MIN_TYPO_SIMILARITY: f64 = 0.75;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct HintedError {
    message: String,
    hint: String,
    is_bad_input: bool,
}

/// The error for a user's mistake in a file, a config key or an argument. `message` names the
/// mistake, and `hint` says how to fix it. The command exits with status 2.
pub fn bad_input(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    HintedError { message: message.into(), hint: hint.into(), is_bad_input: true }.into()
}

/// The error for a failure that is not bad input but has a hint. The command exits with status 1.
pub fn failure(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    HintedError { message: message.into(), hint: hint.into(), is_bad_input: false }.into()
}

/// Whether the error came from [`bad_input`], even if context was added to the error later.
pub fn is_bad_input(error: &anyhow::Error) -> bool {
    error.downcast_ref::<HintedError>().is_some_and(|hinted| hinted.is_bad_input)
}

/// The hint of an error that came from [`bad_input`] or [`failure`].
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

/// Makes a [`failure`] of a text like those of [`text_with_hint`]. `None` if the text has no hint.
///
/// The text does not say whether the error was bad input, so the result never is.
pub fn failure_from_text(text: &str) -> Option<anyhow::Error> {
    text.split_once(HINT_LINE).map(|(message, hint)| failure(message, hint))
}

/// The hint for an unknown name. It suggests the most similar known name, or lists all known names
/// if none is similar. The known names are expected in lower case.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let unknown = unknown.to_lowercase();
    let similarity = |name: &str| strsim::jaro_winkler(&unknown, name);

    let nearest = known.iter().copied().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    match nearest {
        Some(name) if similarity(name) >= MIN_TYPO_SIMILARITY => format!("did you mean `{name}`?"),
        _ => format!("choose from: {}", known.join(", ")),
    }
}

/// The error for a file or folder that cannot be opened or read.
pub(crate) fn unreadable(path: &Path, error: &io::Error) -> anyhow::Error {
    let message = |cause: &str| format!("cannot read {}: {cause}", path.display());
    match error.kind() {
        io::ErrorKind::NotFound => {
            bad_input(message("no such file"), "relative paths start at the working directory")
        }
        io::ErrorKind::IsADirectory => {
            bad_input(message("it is a folder"), "name a file inside it")
        }
        _ => bad_input(
            message(&error.to_string()),
            "check that the file is complete and that you have permission to read it",
        ),
    }
}

/// The error for a file or folder that cannot be created, which is bad input because the user chose
/// the path. A write that fails later is an ordinary error.
pub(crate) fn unwritable(path: &Path, error: &io::Error) -> anyhow::Error {
    let message = format!("cannot write {}: {error}", path.display());
    bad_input(message, "choose a location that you can write to and that has free space")
}

/// The error for data in a format, such as CSV, that has to be converted first.
pub(crate) fn unsupported_format(path: &Path, format: &str) -> anyhow::Error {
    let message = format!("{} is in the {format} format, which is not supported", path.display());
    bad_input(message, "save it as JSON Lines or Parquet, as `datasets` does with `to_parquet`")
}

#[cfg(test)]
mod tests {
    use super::suggest;

    #[test]
    fn a_typo_gets_the_nearest_name_and_an_unrelated_name_gets_the_list() {
        let known = ["epochs", "learning_rate", "batch_size"];
        assert_eq!(suggest("learnig_rate", known), "did you mean `learning_rate`?");
        assert_eq!(suggest("zzz", known), "choose from: epochs, learning_rate, batch_size");
    }
}
