//! Turns a stored episode into what the page shows of it.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use arc_data::files::Record;
use arc_data::puzzles::{Catalog, Problem};
use arc_data::traces::{EARLIER_SEGMENTS, GIVEN_TURNS, read_trace};
use arc_envs::ROW_KEY;
use arc_envs::games::GAME_KEY;
use arc_masking::ChatFormat;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::logs::parse_object;
use crate::layout::TRAINED_TASKS;

/// The keys of a stored episode that go into the page unchanged.
const COPIED_KEYS: [&str; 9] = [
    "attempt",
    "error",
    "advantage",
    "shaping",
    "hint_tokens",
    "env",
    "reward_parts",
    "logged",
    GAME_KEY,
];

/// Which stage trains on a source's episodes.
#[derive(Clone, Copy)]
pub(super) enum Usage {
    /// The episodes of a step after `last_step` have been played, but not trained on.
    Rl {
        last_step: u64,
    },
    Sft,
    NotTrained,
}

impl Usage {
    /// The stage that has trained on an episode, if any has.
    fn trained_by(self, episode: &Value, step: Option<u64>) -> Option<&'static str> {
        match self {
            Self::Rl { last_step } => {
                // Earlier releases did not store `trained`, but a skipped group's advantages are 0.
                let has_advantage =
                    episode["advantage"].as_f64().is_some_and(|advantage| advantage != 0.0);
                let is_in_batch = episode["trained"].as_bool().unwrap_or(has_advantage);
                (is_in_batch && step <= Some(last_step)).then_some("rl")
            }
            Self::Sft => Some("sft"),
            Self::NotTrained => None,
        }
    }
}

pub(super) struct ShownEpisode {
    /// The episode's row in the page's index, by which the list is filtered and sorted.
    pub(super) index_row: Value,
    /// What the page shows once the episode is opened.
    pub(super) details: Map<String, Value>,
}

/// Reads the episodes of one run.
pub(super) struct EpisodeReader {
    /// Without a chat format, the page shows no tokens.
    format: Option<ChatFormat>,
    sft_puzzles: HashMap<String, Problem>,
}

impl EpisodeReader {
    pub(super) fn new(run: &Path, format: Option<ChatFormat>) -> Self {
        // A teacher's traces hold no grids, but SFT has stored the puzzles that it trained on.
        let path = run.join("sft").join(TRAINED_TASKS);
        let puzzles = Catalog::default().problems(&path.to_string_lossy()).unwrap_or_default();
        let sft_puzzles = puzzles.into_iter().map(|puzzle| (puzzle.id.clone(), puzzle)).collect();
        Self { format, sft_puzzles }
    }

    /// The error says where a broken line is, and why it cannot be read.
    pub(super) fn read(
        &self,
        record: &Record,
        usage: Usage,
        step: Option<u64>,
    ) -> Result<ShownEpisode, String> {
        let episode = Value::from(parse_object(record)?);
        if !segments_in(&episode).all(|segment| segment["messages"].is_array()) {
            return Err(format!("{}: it has no messages", record.place));
        }

        let tokens: Vec<_> = segments_in(&episode).map(|segment| self.tokens(segment)).collect();
        // The total is unknown if any segment's tokens are.
        let token_count = tokens.iter().map(|tokens| Some(tokens.as_ref()?.ids.len())).sum();
        Ok(ShownEpisode {
            index_row: index_row(&episode, record, usage, token_count),
            details: self.details(&episode, &tokens, usage.trained_by(&episode, step)),
        })
    }

    /// `tokens` has an entry for each of the episode's segments.
    fn details(
        &self,
        episode: &Value,
        tokens: &[Option<SegmentTokens>],
        trained_by: Option<&str>,
    ) -> Map<String, Value> {
        let mut details = Map::new();
        for key in COPIED_KEYS {
            if let Some(value) = episode.get(key) {
                details.insert(key.to_owned(), value.clone());
            }
        }

        let is_row_or_game = episode[ROW_KEY].is_string() || episode[GAME_KEY].is_object();
        if is_row_or_game {
            details.insert("row".into(), episode["task"].clone());
        } else {
            details.insert("task".into(), self.puzzle_of(episode).into());
        }

        let mut segments = Vec::new();
        for (segment, tokens) in segments_in(episode).zip(tokens) {
            let spans = match (tokens, &self.format) {
                (Some(tokens), Some(format)) => tokens.decode_spans(format, trained_by.is_some()),
                _ => None,
            };
            segments.push(json!({
                "messages": segment["messages"],
                "given_turns": segment[GIVEN_TURNS],
                "spans": spans,
            }));
        }
        details.insert("segments".into(), segments.into());
        details.insert("trained_by".into(), trained_by.into());
        details
    }

    fn puzzle_of(&self, episode: &Value) -> Option<Value> {
        if let Some(puzzle) = episode.get("task") {
            return Some(puzzle.clone());
        }
        self.sft_puzzles.get(task_id(episode)).map(Problem::to_json)
    }

    /// The tokens that were sampled, or else the tokens that SFT would make of the messages.
    fn tokens(&self, segment: &Value) -> Option<SegmentTokens> {
        if let Ok(ids) = Vec::<u32>::deserialize(&segment["input_ids"]) {
            let bounds = Vec::<[usize; 2]>::deserialize(&segment["trained_spans"]).ok()?;
            let model_spans = bounds.into_iter().map(|[start, end]| start..end).collect();
            return Some(SegmentTokens { ids, model_spans });
        }

        let format = self.format.as_ref()?;
        let trace = read_trace(segment).ok()?;
        let tokens = format.render(&trace).ok()?;
        let model_spans =
            tokens.spans().filter(|(role, _)| role.is_trained()).map(|(_, span)| span).collect();
        Some(SegmentTokens { ids: tokens.ids().to_vec(), model_spans })
    }
}

struct SegmentTokens {
    ids: Vec<u32>,
    /// The ranges of `ids` that the model wrote.
    model_spans: Vec<Range<usize>>,
}

impl SegmentTokens {
    /// Splits the tokens into spans that the model wrote and spans that it read, each with its
    /// text. `None` if a stored span reaches past the tokens.
    fn decode_spans(&self, format: &ChatFormat, is_trained: bool) -> Option<Vec<Value>> {
        let mut decoded = Vec::new();
        let mut add = |span: Range<usize>, is_by_model: bool| {
            if !span.is_empty() {
                let ids = self.ids.get(span)?;
                decoded.push(json!({
                    "trained": is_by_model && is_trained,
                    "own": is_by_model,
                    "tokens": ids.len(),
                    "text": format.decode(ids),
                }));
            }
            Some(())
        };

        let mut previous_end = 0;
        for span in &self.model_spans {
            add(previous_end..span.start, false)?;
            add(span.clone(), true)?;
            previous_end = span.end;
        }
        add(previous_end..self.ids.len(), false)?;
        Some(decoded)
    }
}

fn index_row(episode: &Value, record: &Record, usage: Usage, token_count: Option<usize>) -> Value {
    let reward = episode["reward"].as_f64();
    let passed = episode["passed"].as_bool().or(reward.map(|reward| reward == 1.0));
    let calls = match usage {
        Usage::Rl { .. } => messages_in(episode).filter(|message| is_tool_result(message)).count(),
        Usage::Sft | Usage::NotTrained => count_tool_calls(messages_in(episode)),
    };
    let errors = messages_in(episode).filter(|message| message["is_error"] == true).count();

    json!({
        "task": task_id(episode),
        "reward": reward,
        "passed": passed,
        "ending": episode["ending"].as_str().unwrap_or("answered"),
        "won": episode[GAME_KEY]["won"].as_bool(),
        "fits": episode["attempt"]["train_fit"] == true,
        "tokens": token_count,
        "line": record.place.line,
        "group": episode["group"].as_u64(),
        "advantage": episode["advantage"].as_f64(),
        "calls": calls,
        "errors": errors,
    })
}

/// The number of tool calls in an episode's stored messages. A call that could not be parsed shows
/// only by its result, and the calls of the last turn have no results.
pub fn count_tool_calls<'a>(messages: impl Iterator<Item = &'a Value>) -> usize {
    let messages: Vec<&Value> = messages.collect();
    let results = messages.iter().filter(|message| is_tool_result(message)).count();
    let unanswered = messages.last().and_then(|last| last["tool_calls"].as_array());
    results + unanswered.map_or(0, Vec::len)
}

fn is_tool_result(message: &Value) -> bool {
    message["role"] == "tool"
}

fn task_id(episode: &Value) -> &str {
    episode["task_id"].as_str().unwrap_or_default()
}

/// A stored episode's segments, in order. The episode's own record is the last segment.
fn segments_in(episode: &Value) -> impl Iterator<Item = &Value> {
    episode[EARLIER_SEGMENTS].as_array().into_iter().flatten().chain([episode])
}

fn messages_in(episode: &Value) -> impl Iterator<Item = &Value> {
    segments_in(episode).filter_map(|segment| segment["messages"].as_array()).flatten()
}
