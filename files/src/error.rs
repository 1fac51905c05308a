use std::io;
use std::path::Path;

/// A failure that the user can fix. The command prints its hint and exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct BadInput {
    /// The file, record or key, and what is wrong with it.
    pub message: String,
    pub hint: String,
}

pub fn bad_input(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    BadInput { message: message.into(), hint: hint.into() }.into()
}

/// An error's text, and the hint of a [`BadInput`] or of a last line that starts with `hint: `.
pub fn cause_and_hint(error: &anyhow::Error) -> (String, Option<String>) {
    let text = format!("{error:#}");
    match (error.downcast_ref::<BadInput>(), text.split_once("\nhint: ")) {
        (Some(bad), _) => (text, Some(bad.hint.clone())),
        (None, Some((cause, hint))) => (cause.to_owned(), Some(hint.to_owned())),
        (None, None) => (text, None),
    }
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
