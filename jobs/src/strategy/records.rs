//! What the strategies store: a journal of episodes, and `ttt.jsonl` with a line for each task that
//! was trained on. Strategies share the episodes that they have in common.

use std::collections::HashMap;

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

const TUNINGS: &str = "ttt.jsonl";

pub(crate) struct Records<'a> {
    pub(crate) journal: Journal,
    run: RunFolder<'a>,
    with_logprobs: bool,
    /// Of the settings of test-time training.
    recipe: String,
    tunings: HashMap<String, Tuning>,
    log: Option<JsonLog>,
}

/// Who plays an episode, and on what.
#[derive(Clone, Copy)]
pub(super) enum Player {
    Model(View),
    Tuned(View),
    Search,
}

impl<'a> Records<'a> {
    pub(crate) fn open(run: RunFolder<'a>, config: &Config, journal: Journal) -> Result<Self> {
        let path = journal.folder.join(TUNINGS);
        let log = path.exists().then(|| run.open_log(&path)).transpose()?;
        let lines = log.as_ref().map(|_| read_records(&path)).transpose()?.into_iter().flatten();
        let own = lines
            .flat_map(|line| line.parse_strict())
            .filter(|line| line["player"] == journal.policy);
        let tunings = own
            .filter_map(|line| {
                Some((line["puzzle"].as_str()?.to_owned(), Tuning::deserialize(&line).ok()?))
            })
            .collect();
        let recipe = Fingerprint::of([tuning_facts(config).to_string()]);
        Ok(Self { journal, run, with_logprobs: config.eval.logprobs, recipe, tunings, log })
    }

    pub(super) fn episode(&self, question: &Question, player: Player) -> Option<&Played> {
        let (key, sample) = self.place(question, player);
        self.journal.episodes.get(&key, sample)
    }

    pub(super) fn add_episode(
        &mut self,
        (question, task): (&Question, &EnvTask),
        player: Player,
        episode: &Trajectory,
    ) -> Result<()> {
        let (key, sample) = self.place(question, player);
        let set = match player {
            Player::Model(_) => "model",
            Player::Tuned(_) => "ttt",
            Player::Search => "search",
        };
        self.journal.add(&Entry { set, task, key: &key, sample }, episode, self.with_logprobs)
    }

    pub(super) fn tuning(&self, question: &Question) -> Option<Tuning> {
        self.tunings.get(&self.tuned_key(question)).cloned()
    }

    pub(super) fn add_tuning(&mut self, question: &Question, tuning: &Tuning) -> Result<()> {
        let (key, mut line) = (self.tuned_key(question), json!(tuning));
        (line["task_id"], line["puzzle"]) = (json!(question.problem.id), json!(key));
        line["player"] = json!(self.journal.policy);
        let log = match &mut self.log {
            Some(log) => log,
            none => none.insert(self.run.open_log(&self.journal.folder.join(TUNINGS))?),
        };
        log.append_with_checksum(&line)?;
        self.tunings.insert(key, tuning.clone());
        Ok(())
    }

    fn tuned_key(&self, question: &Question) -> String {
        format!("{}/ttt-{}", question.key, self.recipe)
    }

    fn place(&self, question: &Question, player: Player) -> (String, usize) {
        let (key, view) = match player {
            Player::Model(view) => (question.key.clone(), view),
            Player::Tuned(view) => (self.tuned_key(question), view),
            Player::Search => (format!("{}/search", question.key), View::Original(0)),
        };
        match view {
            View::Original(sample) => (key, sample),
            View::Copy(number) => (key + "/copy", number),
        }
    }
}
