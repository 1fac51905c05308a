//! A wrapper around the model's tokenizer in which text can never become a control token.
//!
//! A stock tokenizer encodes the text `<|im_end|>` as the control token wherever it appears, so a
//! tool result could end a message. Here control tokens come only from [`Vocabulary::control_id`].

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, anyhow};
use arc_data::files::{bad_input, read_text};
use tokenizers::{AddedToken, AddedVocabulary, Encoding, Tokenizer};

/// Tags that count as control tokens even where a vocabulary does not mark them as special.
const UNMARKED_TAGS: [&str; 6] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];

pub(crate) struct Vocabulary {
    /// Encodes control tokens as ordinary text. Other added tokens, such as a user's `<answer>`,
    /// are still encoded as single tokens.
    tokenizer: Tokenizer,
    added_ids: HashMap<String, u32>,
    added_texts: HashMap<u32, String>,
    /// The added tokens that `tokenizer.json` marks as special.
    special_ids: HashSet<u32>,
}

pub(crate) struct EncodedToken {
    pub(crate) id: u32,
    /// The byte offset in the text at which the token starts.
    pub(crate) start: usize,
}

impl Vocabulary {
    /// Loads a `tokenizer.json`.
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let invalid = |error| {
            let message = format!("{} is not a tokenizer: {error}", path.display());
            bad_input(message, "fetch the model's tokenizer.json again")
        };
        let mut tokenizer: Tokenizer = read_text(path)?.parse().map_err(invalid)?;

        let mut added_ids = HashMap::new();
        let mut added_texts = HashMap::new();
        let mut special_ids = HashSet::new();
        let mut control_tokens = Vec::new();
        for (id, token) in tokenizer.get_added_tokens_decoder() {
            added_ids.insert(token.content.clone(), id);
            added_texts.insert(id, token.content.clone());
            if token.special {
                special_ids.insert(id);
            }
            if is_control_token(&token) {
                control_tokens.push(token.special(true));
            }
        }

        // A tokenizer saved after training can carry that run's truncation and padding.
        tokenizer.with_truncation(None).map_err(invalid)?.with_padding(None);

        let has_added_words = control_tokens.len() < added_texts.len();
        if has_added_words {
            // This setting encodes special tokens as text, and leaves other added tokens alone.
            tokenizer.add_special_tokens(control_tokens).map_err(invalid)?;
            tokenizer.set_encode_special_tokens(true);
        } else {
            tokenizer.with_added_vocabulary(AddedVocabulary::new());
        }
        Ok(Self { tokenizer, added_ids, added_texts, special_ids })
    }

    /// The id of `tag`, if this vocabulary has a single token for it.
    pub(crate) fn control_id(&self, tag: &str) -> Option<u32> {
        self.added_ids.get(tag).copied()
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.special_ids.contains(&id)
    }

    /// One more than the highest id.
    pub(crate) fn size(&self) -> usize {
        let end_of_added = self.added_texts.keys().max().map_or(0, |id| *id as usize + 1);
        end_of_added.max(self.tokenizer.get_vocab_size(false))
    }

    /// The text of the token with this id, as the tokenizer's file spells it.
    pub(crate) fn token(&self, id: u32) -> Option<String> {
        self.added_texts.get(&id).cloned().or_else(|| self.tokenizer.id_to_token(id))
    }

    /// The ids of the added tokens, such as `<|im_end|>`, in ascending order.
    pub(crate) fn added_ids(&self) -> Vec<u32> {
        let mut ids: Vec<u32> = self.added_texts.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    /// An id without a token, which a padded output layer can produce, decodes to no text.
    pub(crate) fn decode(&self, ids: &[u32]) -> String {
        let is_added = |id: &u32| self.added_texts.contains_key(id);
        let mut text = String::new();
        // A run is a single added token, or a stretch of ordinary tokens.
        for run in ids.chunk_by(|a, b| !is_added(a) && !is_added(b)) {
            match self.added_texts.get(&run[0]) {
                Some(added) => text += added,
                None => text += &self.tokenizer.decode(run, false).unwrap_or_default(),
            }
        }
        text
    }

    /// Encodes `text` without any control token, whatever it spells.
    pub(crate) fn encode(&self, text: &str) -> Result<Vec<EncodedToken>> {
        let encoding = self.run_tokenizer(text)?;
        let mut tokens = Vec::new();
        for (&id, &(start, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            match text.get(start..end) {
                // A SentencePiece vocabulary such as Gemma's lists its control tokens among the
                // ordinary tokens too, so BPE merges can produce them. Encoding one character at a
                // time avoids those merges.
                Some(tag) if self.is_special(id) && self.control_id(tag) == Some(id) => {
                    for character in tag.split_inclusive(|_| true) {
                        for &id in self.run_tokenizer(character)?.get_ids() {
                            tokens.push(EncodedToken { id, start });
                        }
                    }
                }
                _ => tokens.push(EncodedToken { id, start }),
            }
        }
        Ok(tokens)
    }

    fn run_tokenizer(&self, text: &str) -> Result<Encoding> {
        self.tokenizer.encode(text, false).map_err(|error| anyhow!("cannot encode text: {error}"))
    }
}

fn is_control_token(token: &AddedToken) -> bool {
    let text = token.content.as_str();
    token.special || UNMARKED_TAGS.contains(&text) || text.starts_with("<|") || text.ends_with("|>")
}
