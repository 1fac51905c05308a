//! What the loop itself says to a model, from `prompts/episode.md`.

const EPISODE: &str = include_str!("../prompts/episode.md");

pub(crate) fn wording(name: &str) -> &'static str {
    section(EPISODE, name)
}

/// The text under a heading of a file in `prompts/`.
pub fn section(file: &'static str, name: &str) -> &'static str {
    let text = file.split("## ").find_map(|section| section.strip_prefix(name)?.strip_prefix('\n'));
    text.expect("the file has every heading that the code names").trim_end()
}
