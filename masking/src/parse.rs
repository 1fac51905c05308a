//! The steps of reading a sampled turn that families share. Where the vocabulary has a token for
//! a tag, only that token is the tag; its spelling in ordinary tokens is text.

use arc_data::traces::{ToolCall, Turn};

use crate::vocabulary::Vocabulary;

#[derive(Clone, Debug, PartialEq)]
pub struct Parsed {
    /// The turn. A call that cannot be read stays in its content as text.
    pub turn: Turn,
    /// Every call that was attempted, in order, or what is wrong with it.
    pub attempts: Vec<Result<ToolCall, String>>,
}

pub(crate) type Attempt = Result<ToolCall, String>;

/// The tags that open and close a block.
pub(crate) type Block = [&'static str; 2];

pub(crate) enum Piece {
    Tag(&'static str),
    Text(String),
}

/// What tells that a turn starts with thinking.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ThinkingStart {
    OpeningTag,
    /// Models that think at times leave out the opening tag.
    EitherTag,
    /// The prompt has opened the block.
    Prefilled,
}

impl Parsed {
    pub(crate) fn new(reasoning: &str, content: &str, attempts: Vec<Attempt>) -> Self {
        let calls = attempts.iter().flatten().cloned().collect();
        let turn = Turn { reasoning: reasoning.to_owned(), content: content.to_owned(), calls };
        Self { turn, attempts }
    }
}

impl Piece {
    pub(crate) fn is(&self, tag: &str) -> bool {
        matches!(self, Self::Tag(found) if *found == tag)
    }

    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Tag(tag) => tag,
            Self::Text(text) => text,
        }
    }
}

pub(crate) fn pieces(vocabulary: &Vocabulary, ids: &[u32], tags: &[&'static str]) -> Vec<Piece> {
    let controls: Vec<_> = tags.iter().map(|tag| vocabulary.control(tag)).collect();
    let tag_of = |id: u32| Some(tags[controls.iter().position(|&known| known == Some(id))?]);
    let spelled: Vec<_> = tags.iter().filter(|tag| vocabulary.control(tag).is_none()).collect();
    let mut pieces = Vec::new();
    for run in ids.chunk_by(|&a, &b| tag_of(a).is_none() && tag_of(b).is_none()) {
        if let Some(tag) = tag_of(run[0]) {
            pieces.push(Piece::Tag(tag));
            continue;
        }
        let text = vocabulary.decode(run);
        let mut done = 0;
        for (at, _) in text.match_indices('<') {
            if let Some(tag) = spelled.iter().find(|tag| text[at..].starts_with(**tag)) {
                pieces.extend([Piece::Text(text[done..at].to_owned()), Piece::Tag(tag)]);
                done = at + tag.len();
            }
        }
        pieces.push(Piece::Text(text[done..].to_owned()));
    }
    pieces
}

/// The thinking without its tags, and what follows it.
pub(crate) fn split_thinking(
    pieces: &[Piece],
    [open, close]: Block,
    start: ThinkingStart,
) -> (String, &[Piece]) {
    let first = pieces.iter().position(|piece| !piece.as_str().trim().is_empty());
    let opened = first.filter(|&at| pieces[at].is(open));
    let inside = &pieces[opened.map_or(0, |at| at + 1)..];
    let is_open = opened.is_some() || start == ThinkingStart::Prefilled;
    match split_at(inside, close) {
        Some((thinking, rest)) if is_open || start == ThinkingStart::EitherTag => {
            (spell(thinking), rest)
        }
        // Thinking that never closes is all thinking: a draft in it is no answer.
        None if is_open => (spell(inside), &[]),
        _ => (String::new(), pieces),
    }
}

/// The content around the blocks that hold calls, and what `read` makes of each block.
pub(crate) fn split_calls(
    mut rest: &[Piece],
    [open, close]: Block,
    mut read: impl FnMut(&[Piece]) -> Attempt,
) -> (String, Vec<Attempt>) {
    let (mut content, mut attempts) = (String::new(), Vec::new());
    while let Some((before, after)) = split_at(rest, open) {
        let (start, block);
        (start, (block, rest)) = (rest, split_at(after, close).unwrap_or((after, &[])));
        let attempt = read(block);
        match attempt {
            Ok(_) => content += spell(before).trim_end_matches('\n'),
            Err(_) => content += &spell(&start[..start.len() - rest.len()]),
        }
        attempts.push(attempt);
    }
    (content + &spell(rest), attempts)
}

pub(crate) fn split_at<'a>(pieces: &'a [Piece], tag: &str) -> Option<(&'a [Piece], &'a [Piece])> {
    let at = pieces.iter().position(|piece| piece.is(tag))?;
    Some((&pieces[..at], &pieces[at + 1..]))
}

pub(crate) fn spell(pieces: &[Piece]) -> String {
    pieces.iter().map(Piece::as_str).collect()
}
