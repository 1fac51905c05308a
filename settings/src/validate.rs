//! The entry point for validating a config, and the checks of its lists of tasks.

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use arc_envs::TaskSource;

use crate::config::Config;

impl Config {
    /// Checks everything that deserialisation cannot, and returns the first mistake.
    pub fn validate(&self) -> Result<()> {
        if self.model.name.trim().is_empty() {
            let hint = r#"add `name = "Qwen/Qwen3-14B"`, or a folder, under `[model]`"#;
            return Err(bad_input("`model.name` is missing", hint));
        }
        self.check_numbers()?;
        self.check_task_list("distill", &self.distill.tasks)?;
        self.check_task_list("rl", &self.rl.tasks)?;
        self.check_task_list("eval", &self.eval.tasks)?;
        self.check_envs()?;
        self.check_conflicts()
    }

    fn check_task_list(&self, section: &str, entries: &[TaskSource]) -> Result<()> {
        for entry in entries {
            let env = self.env_named(entry.env.as_deref())?;
            if entry.generate.is_some() {
                env.kind().check_generation(entry).with_context(|| format!("`{section}.tasks`"))?;
            }
        }

        let has_empty_ids = |entry: &TaskSource| entry.ids.as_ref().is_some_and(Vec::is_empty);
        if entries.is_empty() || entries.iter().any(has_empty_ids) {
            let message = format!("`{section}.tasks` has an empty list");
            return Err(bad_input(message, "name some tasks, or leave the key out"));
        }
        Ok(())
    }
}
