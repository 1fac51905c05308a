//! Reads what a model sampled. Where the vocabulary has a token for a tag, only that token is
//! the tag; its spelling in ordinary tokens is text.

use arc_traces::{ToolCall, Turn};

use crate::vocabulary::Vocabulary;

const TAGS: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];

#[derive(Clone, Debug, PartialEq)]
pub struct Parsed {
    /// The turn. A call that cannot be read stays in its content as text.
    pub turn: Turn,
    /// Every call that was attempted, in order, or what is wrong with it.
    pub attempts: Vec<Result<ToolCall, String>>,
}

enum Piece {
    Tag(&'static str),
    Text(String),
}

pub(crate) fn parse(vocabulary: &Vocabulary, ids: &[u32]) -> Parsed {
    let pieces = pieces(vocabulary, ids);
    let opened = pieces.iter().position(|p| !matches!(p, Piece::Text(t) if t.trim().is_empty()));
    let opened = opened.filter(|&at| matches!(pieces[at], Piece::Tag("<think>")));
    let (thinking, mut rest) = match (opened, split_at(&pieces, "</think>")) {
        (Some(at), Some((thinking, rest))) => (&thinking[at + 1..], rest),
        (None, Some(split)) => split,
        // Thinking that never closes is all thinking: a draft in it is no answer.
        (Some(at), None) => (&pieces[at + 1..], &[][..]),
        (None, None) => (&[][..], &pieces[..]),
    };

    let mut content = String::new();
    let mut attempts = Vec::new();
    while let Some((before, after)) = split_at(rest, "<tool_call>") {
        let (start, block);
        (start, (block, rest)) = (rest, split_at(after, "</tool_call>").unwrap_or((after, &[])));
        let attempt = ToolCall::from_json_text(&spell(block));
        match attempt {
            Ok(_) => content += spell(before).trim_end_matches('\n'),
            Err(_) => content += &spell(&start[..start.len() - rest.len()]),
        }
        attempts.push(attempt);
    }
    content += &spell(rest);

    let turn = Turn {
        reasoning: spell(thinking).trim_matches('\n').to_owned(),
        content: content.trim_start_matches('\n').to_owned(),
        calls: attempts.iter().flatten().cloned().collect(),
    };
    Parsed { turn, attempts }
}

fn pieces(vocabulary: &Vocabulary, ids: &[u32]) -> Vec<Piece> {
    let controls = TAGS.map(|tag| vocabulary.control(tag));
    let tag_of = |id: u32| Some(TAGS[controls.iter().position(|&known| known == Some(id))?]);
    let spelled: Vec<&str> = TAGS.into_iter().filter(|t| vocabulary.control(t).is_none()).collect();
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

fn split_at<'a>(pieces: &'a [Piece], tag: &str) -> Option<(&'a [Piece], &'a [Piece])> {
    let at = pieces.iter().position(|piece| matches!(piece, Piece::Tag(found) if *found == tag))?;
    Some((&pieces[..at], &pieces[at + 1..]))
}

fn spell(pieces: &[Piece]) -> String {
    let texts = pieces.iter().map(|piece| match piece {
        Piece::Tag(tag) => *tag,
        Piece::Text(text) => text.as_str(),
    });
    texts.collect()
}
