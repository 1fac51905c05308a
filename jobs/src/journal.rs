//! A checkpoint's `episodes.jsonl`, from which an evaluation or a submission resumes.
//!
//! The file only grows. Episodes that were played under other settings, or by an earlier adapter of
//! the same name, stay in it and are passed over.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{JsonLog, bad_input, read_records};
use arc_data::puzzles::Problem;
use arc_envs::games::{GAME_KEY, GameResult};
use arc_envs::{EnvTask, fingerprint};
use arc_rewards::Attempt;
use arc_rollout::{Ending, EpisodeRecord, Trajectory};
use arc_runfolder::{RunFolder, count_tool_calls};
use serde::{Deserialize, Serialize};

const FILE: &str = "episodes.jsonl";

pub(crate) struct Journal {
    /// The fingerprint of the model and the settings whose episodes count.
    pub(crate) policy: String,
    pub(crate) episodes: Episodes,
    pub(crate) folder: PathBuf,
    log: JsonLog,
}

/// The stored episodes of one policy, by their task's key and their sample number.
pub(crate) struct Episodes(HashMap<(String, usize), Played>);

/// What a new episode is stored under.
pub(crate) struct Entry<'a> {
    /// The label of the task's set.
    pub(crate) set: &'a str,
    pub(crate) task: &'a EnvTask,
    /// From [`key_of`].
    pub(crate) key: &'a str,
    pub(crate) sample: usize,
}

/// One line of the file.
#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    episode: &'a EpisodeRecord,
    #[serde(skip_serializing_if = "Option::is_none")]
    sampler_logprobs: Option<Vec<f32>>,
    set: &'a str,
    #[serde(flatten)]
    place: Place,
    player: &'a str,
}

/// Which episode a line holds.
#[derive(Serialize, Deserialize)]
struct Place {
    #[serde(rename = "puzzle")]
    task_key: String,
    sample: usize,
}

/// What scoring needs of a stored episode.
#[derive(Clone)]
pub(crate) struct Played {
    pub(crate) ending: Ending,
    /// The answer, if the task is a puzzle.
    pub(crate) attempt: Option<Attempt>,
    pub(crate) game: Option<GameResult>,
    /// `None` unless rewards have a scale of their own. A plain puzzle is scored from its attempt.
    pub(crate) reward: Option<f64>,
    pub(crate) has_passed: bool,
    pub(crate) effort: Effort,
}

/// What an episode cost.
#[derive(Clone, Copy, Default)]
pub(crate) struct Effort {
    /// All tokens, prompts and tool results included.
    pub(crate) tokens: usize,
    /// The tokens that the model wrote.
    pub(crate) written_tokens: usize,
    pub(crate) tool_calls: usize,
    /// Whether the model was told to answer, because its budget was running out.
    pub(crate) was_forced: bool,
}

/// The key that a task's episodes are stored under. It leaves out a puzzle's answers, so that the
/// episodes still count once those are added.
pub(crate) fn key_of(task: &EnvTask, max_calls: Option<usize>) -> String {
    let shown = match task.puzzle() {
        Some(puzzle) => EnvTask::new(task.env.clone(), Problem { answers: None, ..puzzle.clone() }),
        None => task.clone(),
    };
    let cap = max_calls.map_or(String::new(), |calls| format!("/{calls}"));
    fingerprint([&shown]) + &cap
}

impl Played {
    fn of(record: &EpisodeRecord) -> serde_json::Result<Self> {
        Ok(Self {
            ending: record.ending,
            attempt: record.detail("attempt")?,
            game: record.detail(GAME_KEY)?,
            reward: record.passed.and(record.reward),
            has_passed: record.passed == Some(true),
            effort: Effort {
                tokens: record.tokens(),
                written_tokens: record.written_tokens(),
                tool_calls: count_tool_calls(record.all_messages()),
                was_forced: record.forced,
            },
        })
    }
}

impl Episodes {
    /// Reads the episodes of `policy` from a checkpoint's folder of results, without changing it.
    pub(crate) fn read(folder: &Path, policy: &str) -> Result<Self> {
        let mut episodes = HashMap::new();
        for record in read_records(&folder.join(FILE))? {
            let refuse =
                |cause: String| bad_input(format!("{}: {cause}", record.place), "remove that line");
            let malformed = |error: serde_json::Error| refuse(error.to_string());

            let line = record.parse_strict().map_err(refuse)?;
            if line["player"] != policy {
                continue;
            }
            let place = Place::deserialize(&line).map_err(malformed)?;
            let episode = EpisodeRecord::deserialize(&line).map_err(malformed)?;
            let played = Played::of(&episode).map_err(malformed)?;
            episodes.insert((place.task_key, place.sample), played);
        }
        Ok(Self(episodes))
    }

    pub(crate) fn get(&self, key: &str, sample: usize) -> Option<&Played> {
        self.0.get(&(key.to_owned(), sample))
    }

    /// Adds the episodes of `others`, which replace any with the same key and sample number.
    pub(crate) fn extend(&mut self, others: &Self) {
        self.0.extend(others.0.clone());
    }
}

impl Journal {
    pub(crate) fn open(run: RunFolder, folder: &Path, policy: String) -> Result<Self> {
        let log = run.open_log(&folder.join(FILE))?;
        let episodes = Episodes::read(folder, &policy)?;
        Ok(Self { policy, episodes, folder: folder.to_owned(), log })
    }

    /// Appends an episode to the file, if `with_logprobs` with the sampler's log-probabilities.
    pub(crate) fn add(
        &mut self,
        entry: &Entry,
        episode: &Trajectory,
        with_logprobs: bool,
    ) -> Result<()> {
        let record = EpisodeRecord::new(episode, Some(entry.task.to_json()));
        let logprobs = episode.segments.iter().flat_map(|segment| &segment.sampler_logprobs);
        let line = Line {
            episode: &record,
            sampler_logprobs: with_logprobs.then(|| logprobs.copied().collect()),
            set: entry.set,
            place: Place { task_key: entry.key.to_owned(), sample: entry.sample },
            player: &self.policy,
        };
        self.log.append_with_checksum(&serde_json::to_value(line)?)?;
        self.episodes.0.insert((entry.key.to_owned(), entry.sample), Played::of(&record)?);
        Ok(())
    }
}
