//! `tie_word_embeddings`, as transformers reads it: a checkpoint may hold either table or both,
//! and two that differ stay apart.

use anyhow::Result;

use crate::config::ModelConfig;
use crate::weights::TensorFiles;

pub(crate) const HEAD: &str = "lm_head";
const EMBEDDING: &str = "model.embed_tokens";

impl TensorFiles {
    pub(crate) fn embedding_name(&self, config: &ModelConfig) -> &'static str {
        if config.tie_word_embeddings && !self.has(EMBEDDING) && self.has(HEAD) {
            HEAD
        } else {
            EMBEDDING
        }
    }

    pub(crate) fn is_tied(&self, config: &ModelConfig) -> Result<bool> {
        if !config.tie_word_embeddings || !self.has(HEAD) || !self.has(EMBEDDING) {
            return Ok(config.tie_word_embeddings);
        }
        self.are_equal([HEAD, EMBEDDING].map(|name| format!("{name}.weight")))
    }

    fn has(&self, layer: &str) -> bool {
        self.shapes().contains_key(&format!("{layer}.weight"))
    }
}
