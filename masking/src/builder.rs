//! Collects text and tags, each with a role, and encodes them as [`Tokens`].
//!
//! All the text between two control tokens is encoded in one call, because encoding its pieces
//! separately would give other ids. Each token then takes the role of the piece in which it starts.

use anyhow::Result;

use crate::tokens::{Role, Tokens};
use crate::vocabulary::Vocabulary;

pub(crate) struct TokenBuilder<'a> {
    vocabulary: &'a Vocabulary,
    parts: Vec<Part>,
}

enum Part {
    Control { id: u32, role: Role },
    Text { text: String, spans: Vec<RoleSpan> },
}

/// A stretch of a [`Part::Text`] with one role. It starts where the previous span ends.
struct RoleSpan {
    /// A byte offset in the text.
    end: usize,
    role: Role,
}

impl<'a> TokenBuilder<'a> {
    pub(crate) fn new(vocabulary: &'a Vocabulary) -> Self {
        Self { vocabulary, parts: Vec::new() }
    }

    pub(crate) fn vocabulary(&self) -> &'a Vocabulary {
        self.vocabulary
    }

    /// Adds plain text. A tag inside it stays text, so `content` may be untrusted.
    pub(crate) fn text(&mut self, content: &str, role: Role) -> &mut Self {
        if content.is_empty() {
            return self;
        }
        if let Some(Part::Text { text, spans }) = self.parts.last_mut() {
            text.push_str(content);
            spans.push(RoleSpan { end: text.len(), role });
        } else {
            let spans = vec![RoleSpan { end: content.len(), role }];
            self.parts.push(Part::Text { text: content.to_owned(), spans });
        }
        self
    }

    /// Adds the control token for `tag`, or `tag` as text if the vocabulary has no such token.
    pub(crate) fn tag(&mut self, tag: &str, role: Role) -> &mut Self {
        let Some(id) = self.vocabulary.control_id(tag) else {
            return self.text(tag, role);
        };
        self.parts.push(Part::Control { id, role });
        self
    }

    /// Adds a format's fixed wording, in which each `<...>` is written with [`Self::tag`].
    /// The `'static` bound keeps a message's content from being passed here.
    pub(crate) fn markup(&mut self, markup: &'static str, role: Role) -> &mut Self {
        for chunk in markup.split_inclusive('>') {
            let tag_start = chunk.rfind('<').unwrap_or(chunk.len());
            let (text, tag) = chunk.split_at(tag_start);
            self.text(text, role).tag(tag, role);
        }
        self
    }

    pub(crate) fn finish(&self) -> Result<Tokens> {
        let mut tokens = Tokens::default();
        for part in &self.parts {
            match part {
                Part::Control { id, role } => tokens.push(*id, *role),
                Part::Text { text, spans } => {
                    for token in self.vocabulary.encode(text)? {
                        tokens.push(token.id, role_at(spans, token.start));
                    }
                }
            }
        }
        Ok(tokens)
    }
}

/// The role of the span that holds the byte at `offset`, or of the last span if none does.
fn role_at(spans: &[RoleSpan], offset: usize) -> Role {
    let index = spans.partition_point(|span| span.end <= offset);
    spans[index.min(spans.len() - 1)].role
}
