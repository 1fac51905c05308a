//! What the strategies store: a journal of episodes, and `ttt.jsonl` with a line for each task that
//! had test-time training. Strategies share the episodes that they have in common.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, JsonLog, read_records};
use arc_envs::EnvTask;
use arc_rollout::Trajectory;
use arc_runfolder::RunFolder;
use arc_settings::Config;
use serde::Deserialize;
use serde_json::json;

use super::plan::View;
use super::question::Question;
use crate::journal::{Entry, Journal, Played};
use crate::rl::{Tuning, tuning_facts};

const TUNINGS_FILE: &str = "ttt.jsonl";

pub(crate) struct Records<'a> {
    pub(crate) journal: Journal,
    run: RunFolder<'a>,
    with_logprobs: bool,
    /// The fingerprint of the settings of test-time training.
    tuning_recipe: String,
    /// By [`Records::tuned_key`].
    tunings: HashMap<String, Tuning>,
    /// `None` until `ttt.jsonl` exists.
    tunings_log: Option<JsonLog>,
}

/// Who plays an episode, and with which view of the task.
#[derive(Clone, Copy)]
pub(super) enum Player {
    /// The checkpoint itself.
    Model(View),
    /// The checkpoint after test-time training on the task.
    Tuned(View),
    /// The search teacher, which needs no model.
    Search,
}

/// What the journal stores an episode under.
struct JournalKey {
    key: String,
    sample: usize,
}

impl<'a> Records<'a> {
    pub(crate) fn open(run: RunFolder<'a>, config: &Config, journal: Journal) -> Result<Self> {
        let path = journal.folder.join(TUNINGS_FILE);
        let mut tunings_log = None;
        let mut tunings = HashMap::new();
        if path.exists() {
            tunings_log = Some(run.open_log(&path)?);
            tunings = read_tunings(&path, &journal.policy)?;
        }

        Ok(Self {
            journal,
            run,
            with_logprobs: config.eval.logprobs,
            tuning_recipe: Fingerprint::of([tuning_facts(config).to_string()]),
            tunings,
            tunings_log,
        })
    }

    pub(super) fn episode(&self, question: &Question, player: Player) -> Option<&Played> {
        let JournalKey { key, sample } = self.journal_key(question, player);
        self.journal.episodes.get(&key, sample)
    }

    /// Stores an episode. `shown` is the task as the episode saw it.
    pub(super) fn add_episode(
        &mut self,
        question: &Question,
        shown: &EnvTask,
        player: Player,
        episode: &Trajectory,
    ) -> Result<()> {
        let JournalKey { key, sample } = self.journal_key(question, player);
        let set = match player {
            Player::Model(_) => "model",
            Player::Tuned(_) => "ttt",
            Player::Search => "search",
        };
        let entry = Entry { set, task: shown, key: &key, sample };
        self.journal.add(&entry, episode, self.with_logprobs)
    }

    /// The stored test-time training on a task, if it had the present settings.
    pub(super) fn tuning(&self, question: &Question) -> Option<Tuning> {
        self.tunings.get(&self.tuned_key(question)).cloned()
    }

    pub(super) fn add_tuning(&mut self, question: &Question, tuning: &Tuning) -> Result<()> {
        let key = self.tuned_key(question);
        let mut line = json!(tuning);
        line["task_id"] = json!(question.problem.id);
        line["puzzle"] = json!(key);
        line["player"] = json!(self.journal.policy);

        let log = match &mut self.tunings_log {
            Some(log) => log,
            unopened => {
                let path = self.journal.folder.join(TUNINGS_FILE);
                unopened.insert(self.run.open_log(&path)?)
            }
        };
        log.append_with_checksum(&line)?;
        self.tunings.insert(key, tuning.clone());
        Ok(())
    }

    /// The key of a task's test-time training, and of the episodes of its tuned adapter.
    fn tuned_key(&self, question: &Question) -> String {
        format!("{}/ttt-{}", question.key, self.tuning_recipe)
    }

    fn journal_key(&self, question: &Question, player: Player) -> JournalKey {
        let (key, view) = match player {
            Player::Model(view) => (question.key.clone(), view),
            Player::Tuned(view) => (self.tuned_key(question), view),
            Player::Search => (format!("{}/search", question.key), View::Original(0)),
        };
        match view {
            View::Original(sample) => JournalKey { key, sample },
            View::Copy(number) => JournalKey { key: key + "/copy", sample: number },
        }
    }
}

/// The lines of `ttt.jsonl` that belong to `policy`, by their keys. A damaged line is skipped.
fn read_tunings(path: &Path, policy: &str) -> Result<HashMap<String, Tuning>> {
    let mut tunings = HashMap::new();
    for record in read_records(path)? {
        if let Ok(line) = record.parse_strict()
            && line["player"] == policy
            && let Some(key) = line["puzzle"].as_str()
            && let Ok(tuning) = Tuning::deserialize(&line)
        {
            tunings.insert(key.to_owned(), tuning);
        }
    }
    Ok(tunings)
}
