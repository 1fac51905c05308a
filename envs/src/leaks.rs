//! Finds evaluation tasks that have leaked into the training rows, or into traces.
//!
//! Two rows overlap if all their fields but the ids are equal, or if their prompts are equal apart
//! from case and spacing. With a class or a server, the task may lie in other fields than the prompt.
//! There, a prompt that different rows of one set share is ambiguous, and is not compared. Games are
//! never compared by prompt, because all games have the same one.

use std::collections::HashMap;

use anyhow::Result;
use arc_data::files::Fingerprint;
use arc_data::traces::{Conversation, Message};

use crate::config::EnvConfig;
use crate::task::EnvTask;

/// The key in an episode's metadata that holds the task's [`crate::Task::overlap_key`].
pub const ROW_KEY: &str = "row_key";

/// A set of tasks, which can be looked up by their overlap keys and by their prompts.
#[derive(Default)]
pub struct PromptIndex {
    tasks: Vec<IndexedTask>,
    /// The position in `tasks` of the first task with each key.
    by_key: HashMap<String, usize>,
    /// The position in `tasks` of the first task with each prompt, or `None` if the prompt is ambiguous.
    by_prompt: HashMap<String, Option<usize>>,
}

struct IndexedTask {
    id: String,
    /// The task's overlap key. A puzzle has none, so its id is used.
    key: String,
    /// The [`prompt_key`] of each form in which the task's prompt can appear.
    prompts: Vec<String>,
}

impl PromptIndex {
    /// Adds a task, with the prompt that it has in `env`.
    pub fn add(&mut self, task: &EnvTask, env: &EnvConfig) -> Result<()> {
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
        let position = self.tasks.len();
        for prompt in &prompts {
            let owner = self.by_prompt.entry(prompt.clone()).or_insert(Some(position));
            let belongs_to_another_task =
                owner.is_some_and(|first| first != position && self.tasks[first].key != key);
            if belongs_to_another_task && env.has_state() {
                *owner = None;
            }
        }

        self.by_key.entry(key.clone()).or_insert(position);
        self.tasks.push(IndexedTask { id: task.id().to_owned(), key, prompts });
        Ok(())
    }

    /// Each task of `training` that overlaps a task of this index, as the two ids in that order.
    pub fn overlaps<'a>(
        &'a self,
        training: &'a Self,
    ) -> impl Iterator<Item = (&'a String, &'a String)> {
        training.tasks.iter().filter_map(|trained| {
            let position = self.by_key.get(&trained.key).copied().or_else(|| {
                let mut prompts = training.unambiguous_prompts(trained);
                prompts.find_map(|prompt| self.position_of_prompt(prompt))
            })?;
            Some((&trained.id, &self.tasks[position].id))
        })
    }

    /// For each task in turn, the keys of the prompts that tell it from the other tasks.
    pub fn telling_prompts(&self) -> impl Iterator<Item = Vec<&String>> {
        self.tasks.iter().map(|task| self.unambiguous_prompts(task).collect())
    }

    /// The id of the task that a trace is about. The trace is looked up by the [`ROW_KEY`] that
    /// `distill` recorded, or by its prompt if it has no such key.
    pub fn task_of(&self, trace: &Conversation) -> Option<&String> {
        let position = match trace.metadata.get(ROW_KEY).and_then(|key| key.as_str()) {
            Some(key) => *self.by_key.get(key)?,
            None => {
                let (prompt, _completion) = trace.prompt_and_completion();
                self.position_of_prompt(&prompt_key(prompt)?)?
            }
        };
        Some(&self.tasks[position].id)
    }

    /// Whether the index has tasks, and every task can be recognised by its prompt.
    pub fn knows_all_prompts(&self) -> bool {
        let is_recognisable = |task| self.unambiguous_prompts(task).next().is_some();
        !self.tasks.is_empty() && self.tasks.iter().all(is_recognisable)
    }

    fn position_of_prompt(&self, prompt: &str) -> Option<usize> {
        self.by_prompt.get(prompt).copied().flatten()
    }

    fn unambiguous_prompts<'a>(
        &'a self,
        task: &'a IndexedTask,
    ) -> impl Iterator<Item = &'a String> {
        task.prompts.iter().filter(|prompt| self.position_of_prompt(prompt).is_some())
    }
}

/// A fingerprint of the last message that ignores case and spacing. `None` if that message is blank,
/// or is not the user's.
pub fn prompt_key(messages: &[Message]) -> Option<String> {
    let Some(Message::User(text)) = messages.last() else { return None };
    let words: Vec<&str> = text.split_whitespace().collect();
    if words.is_empty() {
        return None;
    }
    Some(Fingerprint::of([words.join(" ").to_lowercase()]))
}
