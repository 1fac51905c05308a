//! The texts that the episode loop itself shows a model, from `prompts/episode.md`.

const EPISODE_TEXTS: &str = include_str!("../prompts/episode.md");

/// The text under the heading `name` in `prompts/episode.md`.
pub(crate) fn wording(name: &str) -> &'static str {
    section(EPISODE_TEXTS, name)
}

/// The text under the heading `## name` in the contents of a file of prompts. Panics if there is no
/// such heading.
pub fn section(file: &'static str, name: &str) -> &'static str {
    let text = file.split("## ").find_map(|section| section.strip_prefix(name)?.strip_prefix('\n'));
    text.expect("the file has every heading that the code names").trim_end()
}
