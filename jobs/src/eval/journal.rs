//! A checkpoint's `episodes.jsonl`. It only grows: episodes that were played under other
//! settings, or by an earlier adapter of the same name, stay in it and are passed over.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use arc_files::{JsonLog, bad_input, read_records};
use arc_puzzles::Problem;
use arc_rewards::Attempt;
use arc_rollout::{Ending, Trajectory};
use arc_runfolder::{RunFolder, calls_in};
use serde::Deserialize;
use serde_json::Value;

pub(super) struct Journal {
    /// The fingerprint of the model and settings whose episodes count.
    pub(super) policy: String,
    played: HashMap<(String, usize), Played>,
    log: JsonLog,
}

pub(super) struct Entry<'a> {
    pub(super) set: &'a str,
    pub(super) task: &'a Problem,
    pub(super) key: &'a str,
    pub(super) sample: usize,
}

#[derive(Clone)]
pub(super) struct Played {
    pub(super) ending: Ending,
    pub(super) attempt: Attempt,
    pub(super) effort: Effort,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Effort {
    pub(super) tokens: usize,
    pub(super) tool_calls: usize,
    pub(super) was_forced: bool,
}

impl Played {
    fn read(line: &Value) -> serde_json::Result<Self> {
        let length = |list: &Value| list.as_array().map_or(0, Vec::len);
        let effort = Effort {
            tokens: length(&line["input_ids"]),
            tool_calls: calls_in(line),
            was_forced: line["forced"] == true,
        };
        let ending = Ending::deserialize(&line["ending"])?;
        Ok(Self { ending, attempt: Attempt::deserialize(&line["attempt"])?, effort })
    }
}

impl Journal {
    pub(super) fn open(run: RunFolder, folder: &Path, policy: String) -> Result<Self> {
        let path = folder.join("episodes.jsonl");
        let log = run.open_log(&path)?;
        let mut played = HashMap::new();
        for record in read_records(&path)? {
            let refuse =
                |cause: String| bad_input(format!("{}: {cause}", record.place), "remove that line");
            let line = record.parse_strict().map_err(refuse)?;
            if line["player"] == policy {
                let place =
                    Deserialize::deserialize(serde_json::json!([line["puzzle"], line["sample"]]));
                let entry = place.and_then(|place| Ok((place, Played::read(&line)?)));
                played.extend([entry.map_err(|error| refuse(error.to_string()))?]);
            }
        }
        Ok(Self { policy, played, log })
    }

    pub(super) fn get(&self, key: &str, sample: usize) -> Option<&Played> {
        self.played.get(&(key.to_owned(), sample))
    }

    pub(super) fn add(
        &mut self,
        &Entry { set, task, key, sample }: &Entry,
        episode: &Trajectory,
        with_logprobs: bool,
    ) -> Result<()> {
        let mut line = episode.to_record();
        line["task"] = task.to_json();
        if with_logprobs {
            line["sampler_logprobs"] = episode.last().sampler_logprobs.clone().into();
        }
        line["set"] = set.into();
        line["puzzle"] = key.into();
        line["sample"] = sample.into();
        line["player"] = self.policy.clone().into();
        self.log.append_with_checksum(&line)?;
        self.played.insert((key.to_owned(), sample), Played::read(&line)?);
        Ok(())
    }
}
