//! The steps of parsing a sampled turn that all families share: the ids are cut into tags and text,
//! and then the thinking and the tool calls are split off.
//!
//! If the vocabulary has a control token for a tag, only that token counts as the tag. The same
//! characters in ordinary tokens are text.

use arc_data::traces::{ToolCall, Turn};

use crate::vocabulary::Vocabulary;

/// The result of parsing a sampled turn.
#[derive(Clone, Debug, PartialEq)]
pub struct Parsed {
    /// A malformed tool call is not among the turn's calls, and stays in its content as text.
    pub turn: Turn,
    /// Every tool call that the model attempted, in order. An `Err` says why a call is malformed.
    pub attempts: Vec<Result<ToolCall, String>>,
}

/// A tool call, or a message for the model that says why the call is malformed.
pub(crate) type CallAttempt = Result<ToolCall, String>;

/// The pair of tags around a block, such as `<think>` and `</think>`.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
}

/// A part of a decoded turn.
pub(crate) enum Piece {
    Tag(&'static str),
    Text(String),
}

/// How to tell that a turn starts with thinking.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ThinkingStart {
    /// The turn starts with the opening tag.
    OpeningTag,
    /// A closing tag is enough too, because reasoning models sometimes omit the opening tag.
    EitherTag,
    /// The generation prompt has already opened the thinking block.
    Prefilled,
}

impl Parsed {
    pub(crate) fn new(reasoning: &str, content: &str, attempts: Vec<CallAttempt>) -> Self {
        let calls = attempts.iter().flatten().cloned().collect();
        let turn = Turn { reasoning: reasoning.to_owned(), content: content.to_owned(), calls };
        Self { turn, attempts }
    }
}

impl Piece {
    pub(crate) fn is_tag(&self, tag: &str) -> bool {
        matches!(self, Self::Tag(found) if *found == tag)
    }

    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Tag(tag) => tag,
            Self::Text(text) => text,
        }
    }
}

/// Decodes `ids` into the given `tags` and the text between them.
pub(crate) fn decode_pieces(
    vocabulary: &Vocabulary,
    ids: &[u32],
    tags: &[&'static str],
) -> Vec<Piece> {
    let mut token_tags = Vec::new();
    let mut text_tags = Vec::new();
    for &tag in tags {
        match vocabulary.control_id(tag) {
            Some(id) => token_tags.push((id, tag)),
            None => text_tags.push(tag),
        }
    }
    let tag_of = |id: u32| token_tags.iter().find(|(tag_id, _)| *tag_id == id).map(|(_, tag)| *tag);

    let mut pieces = Vec::new();
    // A run is a single tag, or a stretch of other tokens.
    for run in ids.chunk_by(|&a, &b| tag_of(a).is_none() && tag_of(b).is_none()) {
        match tag_of(run[0]) {
            Some(tag) => pieces.push(Piece::Tag(tag)),
            None => push_text(&mut pieces, &vocabulary.decode(run), &text_tags),
        }
    }
    pieces
}

/// Appends `text`, cut at each of `text_tags`, which are the tags that have no control token.
fn push_text(pieces: &mut Vec<Piece>, text: &str, text_tags: &[&'static str]) {
    let mut consumed = 0;
    for (start, _) in text.match_indices('<') {
        if let Some(tag) = text_tags.iter().find(|tag| text[start..].starts_with(**tag)) {
            pieces.push(Piece::Text(text[consumed..start].to_owned()));
            pieces.push(Piece::Tag(tag));
            consumed = start + tag.len();
        }
    }
    pieces.push(Piece::Text(text[consumed..].to_owned()));
}

/// Returns a turn's thinking without its tags, and the pieces after the thinking.
pub(crate) fn split_thinking(
    pieces: &[Piece],
    block: Block,
    start: ThinkingStart,
) -> (String, &[Piece]) {
    let first_nonblank = pieces.iter().position(|piece| !piece.as_str().trim().is_empty());
    let opening_tag = first_nonblank.filter(|&index| pieces[index].is_tag(block.open));
    let inside = &pieces[opening_tag.map_or(0, |index| index + 1)..];
    let is_open = opening_tag.is_some() || start == ThinkingStart::Prefilled;

    match split_at_tag(inside, block.close) {
        Some((thinking, rest)) if is_open || start == ThinkingStart::EitherTag => {
            (join_pieces(thinking), rest)
        }
        // An unclosed block is thinking to its end, so that a draft in it is not taken as an
        // answer.
        None if is_open => (join_pieces(inside), &[]),
        _ => (String::new(), pieces),
    }
}

/// Returns the content outside the tool-call blocks, and the result of `parse_call` for the inside
/// of each block. An unclosed block runs to the end. A malformed block stays in the content.
pub(crate) fn split_calls(
    pieces: &[Piece],
    block: Block,
    mut parse_call: impl FnMut(&[Piece]) -> CallAttempt,
) -> (String, Vec<CallAttempt>) {
    let mut content = String::new();
    let mut attempts = Vec::new();
    let mut rest = pieces;
    while let Some((before, after_open)) = split_at_tag(rest, block.open) {
        let (inside, after) = split_at_tag(after_open, block.close).unwrap_or((after_open, &[]));
        let attempt = parse_call(inside);
        if attempt.is_ok() {
            content += join_pieces(before).trim_end_matches('\n');
        } else {
            let through_block = &rest[..rest.len() - after.len()];
            content += &join_pieces(through_block);
        }
        attempts.push(attempt);
        rest = after;
    }
    content += &join_pieces(rest);
    (content, attempts)
}

/// The pieces before and after the first `tag`.
pub(crate) fn split_at_tag<'a>(
    pieces: &'a [Piece],
    tag: &str,
) -> Option<(&'a [Piece], &'a [Piece])> {
    let index = pieces.iter().position(|piece| piece.is_tag(tag))?;
    Some((&pieces[..index], &pieces[index + 1..]))
}

/// The text of the pieces, tags included.
pub(crate) fn join_pieces(pieces: &[Piece]) -> String {
    pieces.iter().map(Piece::as_str).collect()
}
