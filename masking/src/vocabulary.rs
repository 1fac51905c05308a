use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, anyhow};
use arc_data::files::{bad_input, read_text};
use tokenizers::{AddedToken, AddedVocabulary, Encoding, Tokenizer};

use crate::tokens::{Role, Tokens};

/// The tags of the families' syntax that a vocabulary may have without marking them as special.
const TAGS: [&str; 6] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];

/// A tokenizer in which text can never become a control token.
pub(crate) struct Vocabulary {
    /// Of the added tokens it finds only those that are words, such as a user's `<answer>`.
    plain: Tokenizer,
    added_ids: HashMap<String, u32>,
    added_texts: HashMap<u32, String>,
    special_ids: HashSet<u32>,
}

impl Vocabulary {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let invalid = |error| {
            let message = format!("{} is not a tokenizer: {error}", path.display());
            bad_input(message, "fetch the model's tokenizer.json again")
        };
        let mut plain: Tokenizer = read_text(path)?.parse().map_err(invalid)?;
        let added = plain.get_added_tokens_decoder();
        let special_ids = added.iter().filter(|(_, t)| t.special).map(|(id, _)| *id).collect();
        let is_control = |token: &&AddedToken| {
            let text = &token.content[..];
            token.special || TAGS.contains(&text) || text.starts_with("<|") || text.ends_with("|>")
        };
        let controls: Vec<AddedToken> =
            added.values().filter(is_control).map(|token| token.clone().special(true)).collect();
        let has_words = controls.len() < added.len();
        let added_texts: HashMap<u32, String> =
            added.into_iter().map(|(id, token)| (id, token.content)).collect();
        let added_ids = added_texts.iter().map(|(id, text)| (text.clone(), *id)).collect();
        // A tokenizer saved after training can carry that run's truncation and padding.
        plain.with_truncation(None).map_err(invalid)?.with_padding(None);
        if has_words {
            plain.add_special_tokens(controls).map_err(invalid)?;
            plain.set_encode_special_tokens(true);
        } else {
            plain.with_added_vocabulary(AddedVocabulary::new());
        }
        Ok(Self { plain, added_ids, added_texts, special_ids })
    }

    /// The id of a marker or tag, if it is one token in this vocabulary.
    pub(crate) fn control(&self, tag: &str) -> Option<u32> {
        self.added_ids.get(tag).copied()
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.special_ids.contains(&id)
    }

    pub(crate) fn size(&self) -> usize {
        let after_added = self.added_texts.keys().max().map_or(0, |id| *id as usize + 1);
        after_added.max(self.plain.get_vocab_size(false))
    }

    /// Ids without a token, which a padded output layer can produce, give no text.
    pub(crate) fn decode(&self, ids: &[u32]) -> String {
        let is_added = |id: &u32| self.added_texts.contains_key(id);
        ids.chunk_by(|a, b| !is_added(a) && !is_added(b))
            .map(|run| match self.added_texts.get(&run[0]) {
                Some(text) => text.clone(),
                None => self.plain.decode(run, false).unwrap_or_default(),
            })
            .collect()
    }

    /// Each id with the byte at which it starts.
    fn encode(&self, text: &str) -> Result<Vec<(u32, usize)>> {
        let encode = |text: &str| -> Result<Encoding> {
            self.plain.encode(text, false).map_err(|error| anyhow!("cannot encode text: {error}"))
        };
        let (encoded, mut ids) = (encode(text)?, Vec::new());
        for (&id, &(start, end)) in encoded.get_ids().iter().zip(encoded.get_offsets()) {
            // A SentencePiece vocabulary such as Gemma's also has its control tokens among the
            // ordinary ones, where merges may reach them. Single characters cannot.
            match text.get(start..end) {
                Some(tag) if self.special_ids.contains(&id) && self.control(tag) == Some(id) => {
                    for character in tag.split_inclusive(|_| true) {
                        ids.extend(encode(character)?.get_ids().iter().map(|&id| (id, start)));
                    }
                }
                _ => ids.push((id, start)),
            }
        }
        Ok(ids)
    }
}

/// Builds tokens from text and tags. Each whole run of text between control tokens is encoded at
/// once, since encoding its pieces apart would change the ids, and roles are assigned by offset.
pub(crate) struct Builder<'a> {
    vocabulary: &'a Vocabulary,
    pieces: Vec<Piece>,
}

enum Piece {
    Control(u32, Role),
    /// The text, and the byte at which each role ends.
    Run(String, Vec<(usize, Role)>),
}

impl<'a> Builder<'a> {
    pub(crate) fn new(vocabulary: &'a Vocabulary) -> Self {
        Self { vocabulary, pieces: Vec::new() }
    }

    pub(crate) fn vocabulary(&self) -> &'a Vocabulary {
        self.vocabulary
    }

    pub(crate) fn text(&mut self, text: &str, role: Role) -> &mut Self {
        match self.pieces.last_mut() {
            _ if text.is_empty() => {}
            Some(Piece::Run(run, ends)) => {
                run.push_str(text);
                ends.push((run.len(), role));
            }
            _ => self.pieces.push(Piece::Run(text.to_owned(), vec![(text.len(), role)])),
        }
        self
    }

    /// A control token, or its spelling in a vocabulary that lacks it.
    pub(crate) fn tag(&mut self, tag: &str, role: Role) -> &mut Self {
        match self.vocabulary.control(tag) {
            Some(id) => self.pieces.push(Piece::Control(id, role)),
            None => return self.text(tag, role),
        }
        self
    }

    /// A format's own wording, in which tags are control tokens. Content is never `'static`.
    pub(crate) fn markup(&mut self, markup: &'static str, role: Role) -> &mut Self {
        for part in markup.split_inclusive('>') {
            let (text, tag) = part.split_at(part.rfind('<').unwrap_or(part.len()));
            self.text(text, role).tag(tag, role);
        }
        self
    }

    pub(crate) fn finish(&self) -> Result<Tokens> {
        let mut tokens = Tokens::default();
        for piece in &self.pieces {
            match piece {
                Piece::Control(id, role) => tokens.push(*id, *role),
                Piece::Run(text, ends) => {
                    for (id, start) in self.vocabulary.encode(text)? {
                        let span = ends.partition_point(|&(end, _)| end <= start);
                        tokens.push(id, ends[span.min(ends.len() - 1)].1);
                    }
                }
            }
        }
        Ok(tokens)
    }
}
