//! The config under which `distill` samples from a local teacher.

use arc_rollout::Budget;

use crate::config::Config;
use crate::sections::{Backend, ModelSettings};

impl Config {
    /// This config with `teacher.model` in the student's place. The teacher's episodes keep the
    /// student's `budget`, whose defaults would otherwise follow the teacher's context length.
    pub fn for_local_teacher(mut self, budget: Budget) -> Self {
        self.model_is_teacher = true;
        self.model = ModelSettings {
            name: self.teacher.model.clone(),
            revision: None,
            backend: Backend::Auto,
            chat_format: None,
            shard: None,
            ..self.model
        };
        self.lora.targets.clear();

        if self.episode.context_tokens.is_none() {
            self.episode.max_tokens = Some(budget.max_tokens);
        }
        self.sft.max_tokens = None;
        self.eval.temperature = self.teacher.temperature.unwrap_or(self.eval.temperature);

        // Servers that the user has started hold the student.
        if !self.servers.urls.is_empty() {
            self.servers = Default::default();
            self.eval.sampler = Self::default().eval.sampler;
        }
        self
    }
}
