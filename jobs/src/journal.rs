//! A checkpoint's `episodes.jsonl`. It only grows: episodes that were played under other
//! settings, or by an earlier adapter of the same name, stay in it and are passed over.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{JsonLog, bad_input, read_records};
use arc_envs::games::{GAME_KEY, GameResult};
use arc_envs::{Content, EnvTask, fingerprint};
use arc_rewards::Attempt;
use arc_rollout::{Ending, Trajectory};
use arc_runfolder::{RunFolder, calls_in, segments_in};
use serde::Deserialize;
use serde_json::Value;

const FILE: &str = "episodes.jsonl";

pub(crate) struct Journal {
    /// The fingerprint of the model and settings whose episodes count.
    pub(crate) policy: String,
    pub(crate) episodes: Episodes,
    pub(crate) folder: PathBuf,
    log: JsonLog,
}

/// Those of one policy, by their task's key and their number.
pub(crate) struct Episodes(HashMap<(String, usize), Played>);

pub(crate) struct Entry<'a> {
    pub(crate) set: &'a str,
    pub(crate) task: &'a EnvTask,
    pub(crate) key: &'a str,
    pub(crate) sample: usize,
}

#[derive(Clone)]
pub(crate) struct Played {
    pub(crate) ending: Ending,
    /// Of a puzzle.
    pub(crate) attempt: Option<Attempt>,
    pub(crate) game: Option<GameResult>,
    /// These two, where rewards have a scale of their own.
    pub(crate) reward: Option<f64>,
    pub(crate) has_passed: bool,
    pub(crate) effort: Effort,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Effort {
    pub(crate) tokens: usize,
    /// Those of them that the model wrote.
    pub(crate) written_tokens: usize,
    pub(crate) tool_calls: usize,
    pub(crate) was_forced: bool,
}

/// What a task's episodes are stored under. They still count once its answers are added.
pub(crate) fn key_of(task: &EnvTask, max_calls: Option<usize>) -> String {
    let mut shown = task.clone();
    if let Content::Puzzle(puzzle) = &mut shown.content {
        puzzle.answers = None;
    }
    let cap = max_calls.map_or(String::new(), |calls| format!("/{calls}"));
    fingerprint([&shown]) + &cap
}

impl Played {
    fn read(line: &Value) -> serde_json::Result<Self> {
        let length = |list: &Value| list.as_array().map_or(0, Vec::len);
        let spans =
            segments_in(line).map(|each| Vec::<[usize; 2]>::deserialize(&each["trained_spans"]));
        let effort = Effort {
            tokens: segments_in(line).map(|each| length(&each["input_ids"])).sum(),
            written_tokens: spans
                .flatten()
                .flatten()
                .map(|[start, end]| end.saturating_sub(start))
                .sum(),
            tool_calls: calls_in(line),
            was_forced: line["forced"] == true,
        };
        let ending = Ending::deserialize(&line["ending"])?;
        let (passed, attempt) = (line["passed"].as_bool(), Option::deserialize(&line["attempt"])?);
        let reward = passed.and(line["reward"].as_f64());
        let game = Option::deserialize(&line[GAME_KEY])?;
        Ok(Self { ending, attempt, game, reward, has_passed: passed == Some(true), effort })
    }
}

impl Episodes {
    /// From a checkpoint's folder of results, which it does not change.
    pub(crate) fn read(folder: &Path, policy: &str) -> Result<Self> {
        let mut played = HashMap::new();
        for record in read_records(&folder.join(FILE))? {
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
        Ok(Self(played))
    }

    pub(crate) fn get(&self, key: &str, sample: usize) -> Option<&Played> {
        self.0.get(&(key.to_owned(), sample))
    }

    pub(crate) fn extend(&mut self, others: &Self) {
        self.0.extend(others.0.clone());
    }
}

impl Journal {
    pub(crate) fn open(run: RunFolder, folder: &Path, policy: String) -> Result<Self> {
        let log = run.open_log(&folder.join(FILE))?;
        Ok(Self {
            episodes: Episodes::read(folder, &policy)?,
            policy,
            folder: folder.to_owned(),
            log,
        })
    }

    pub(crate) fn add(
        &mut self,
        &Entry { set, task, key, sample }: &Entry,
        episode: &Trajectory,
        with_logprobs: bool,
    ) -> Result<()> {
        let mut line = episode.to_record();
        line["task"] = task.to_json();
        if with_logprobs {
            let all = episode.segments.iter().flat_map(|segment| &segment.sampler_logprobs);
            line["sampler_logprobs"] = all.copied().collect();
        }
        line["set"] = set.into();
        line["puzzle"] = key.into();
        line["sample"] = sample.into();
        line["player"] = self.policy.clone().into();
        self.log.append_with_checksum(&line)?;
        self.episodes.0.insert((key.to_owned(), sample), Played::read(&line)?);
        Ok(())
    }
}
