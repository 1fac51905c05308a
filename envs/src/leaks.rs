//! Finds evaluation rows among training rows, and evaluation tasks by their prompts among traces.
//!
//! Two rows overlap if all their fields but the ids are equal, or if their prompts are, up to case
//! and spacing. With a class or a server the task may lie in other fields, so there a prompt that
//! different rows of one set share says nothing. All games have the same prompt.

use std::collections::HashMap;

use anyhow::Result;
use arc_data::files::Fingerprint;
use arc_data::traces::{Conversation, Message};

use crate::config::EnvConfig;
use crate::task::EnvTask;

/// In the metadata of a row's episodes: its [`crate::Task::overlap_key`].
pub const ROW_KEY: &str = "row_key";

#[derive(Default)]
pub struct PromptIndex {
    /// Each task's id, key and prompts. A puzzle's key is its id.
    rows: Vec<(String, String, Vec<String>)>,
    /// Places in `rows`.
    by_key: HashMap<String, usize>,
    /// `None` for a prompt that says nothing.
    by_prompt: HashMap<String, Option<usize>>,
}

impl PromptIndex {
    pub fn add(&mut self, task: &EnvTask, env: &EnvConfig) -> Result<()> {
        let place = self.rows.len();
        let overlap_key = task.overlap_key();
        let mut prompts = Vec::new();
        if task.has_distinct_prompt() {
            prompts.extend(prompt_key(&env.opening_messages(&**task)?));
            // A trace from elsewhere has a row's own prompt, without this config's template.
            if overlap_key.is_some() {
                prompts.extend(prompt_key(&task.prompt(env.task_settings())));
            }
        }
        let key = overlap_key.unwrap_or_else(|| task.id().to_owned());
        for prompt in &prompts {
            let first = self.by_prompt.entry(prompt.clone()).or_insert(Some(place));
            first.take_if(|first| env.has_state() && *first != place && self.rows[*first].1 != key);
        }
        self.by_key.entry(key.clone()).or_insert(place);
        self.rows.push((task.id().to_owned(), key, prompts));
        Ok(())
    }

    /// The id of each row of `training` that overlaps one of these, with that one's.
    pub fn overlaps<'a>(
        &'a self,
        training: &'a Self,
    ) -> impl Iterator<Item = (&'a String, &'a String)> {
        training.rows.iter().filter_map(|(id, key, prompts)| {
            let mut telling = prompts.iter().filter(|prompt| training.by_prompt[*prompt].is_some());
            let by_prompt = || telling.find_map(|prompt| *self.by_prompt.get(prompt)?);
            Some((id, &self.rows[self.by_key.get(key).copied().or_else(by_prompt)?].0))
        })
    }

    /// For each task in turn, the keys of those of its prompts that tell it from the others.
    pub fn telling_prompts(&self) -> impl Iterator<Item = Vec<&String>> {
        let is_telling = |prompt: &&String| self.by_prompt[*prompt].is_some();
        self.rows.iter().map(move |(.., prompts)| prompts.iter().filter(is_telling).collect())
    }

    /// The id of the task that a trace is about, by the key that `distill` recorded, or else by its
    /// prompt.
    pub fn task_of(&self, trace: &Conversation) -> Option<&String> {
        let place = match trace.metadata.get(ROW_KEY).and_then(|key| key.as_str()) {
            Some(key) => self.by_key.get(key).copied(),
            None => *self.by_prompt.get(&prompt_key(trace.prompt_and_completion().0)?)?,
        };
        Some(&self.rows[place?].0)
    }

    /// Whether there are rows, and each can be known by its prompt.
    pub fn knows_all_prompts(&self) -> bool {
        let is_known =
            |prompts: &Vec<String>| prompts.iter().any(|prompt| self.by_prompt[prompt].is_some());
        !self.rows.is_empty() && self.rows.iter().all(|(.., prompts)| is_known(prompts))
    }
}

/// The fingerprint of the last message, up to case and spacing, if that is the user's.
pub fn prompt_key(messages: &[Message]) -> Option<String> {
    let Some(Message::User(text)) = messages.last() else { return None };
    let words: Vec<&str> = text.split_whitespace().collect();
    (!words.is_empty()).then(|| Fingerprint::of([words.join(" ").to_lowercase()]))
}
