//! `tie_word_embeddings`, read as transformers reads it. A checkpoint with that flag may hold the
//! embedding, the output layer or both. If it holds both and they differ, they stay untied.

use anyhow::Result;

use crate::config::ModelConfig;
use crate::weights::TensorFiles;

pub(crate) const HEAD: &str = "lm_head";
const EMBEDDING: &str = "model.embed_tokens";

impl TensorFiles {
    /// The module whose weight is the embedding table.
    pub(crate) fn embedding_name(&self, config: &ModelConfig) -> &'static str {
        let has_only_head = !self.has_weight(EMBEDDING) && self.has_weight(HEAD);
        if config.tie_word_embeddings && has_only_head { HEAD } else { EMBEDDING }
    }

    /// Whether the output layer uses the embedding table.
    pub(crate) fn is_tied(&self, config: &ModelConfig) -> Result<bool> {
        if !config.tie_word_embeddings {
            return Ok(false);
        }
        if self.has_weight(HEAD) && self.has_weight(EMBEDDING) {
            return self.have_same_bytes(&format!("{HEAD}.weight"), &format!("{EMBEDDING}.weight"));
        }
        Ok(true)
    }

    fn has_weight(&self, module: &str) -> bool {
        self.shapes().contains_key(&format!("{module}.weight"))
    }
}
