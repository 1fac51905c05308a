//! From a stored episode to what the page shows of it.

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

use super::logs::object_in;
use crate::layout::TRAINED_TASKS;

/// What the page shows of a record, beside its segments.
const SHOWN: [&str; 8] =
    ["attempt", "error", "advantage", "shaping", "env", "reward_parts", "logged", GAME_KEY];

/// What a source's episodes are for.
#[derive(Clone, Copy)]
pub(super) enum Usage {
    /// Those of a later step have been played, and not trained.
    Rl {
        last_step: u64,
    },
    Sft,
    None,
}

/// The records of a stored episode's segments, in order. It is itself the last.
fn segments_in(episode: &Value) -> impl Iterator<Item = &Value> {
    episode[EARLIER_SEGMENTS].as_array().into_iter().flatten().chain([episode])
}

/// The number of tool calls in an episode's stored messages. A call that could not be parsed shows
/// only by its result, and the calls of the last turn have no results.
pub fn count_tool_calls<'a>(messages: impl Iterator<Item = &'a Value>) -> usize {
    let messages: Vec<&Value> = messages.collect();
    let results = messages.iter().filter(|message| message["role"] == "tool").count();
    let unanswered = messages.last().and_then(|last| last["tool_calls"].as_array());
    results + unanswered.map_or(0, Vec::len)
}

fn results_in(episode: &Value) -> usize {
    messages_in(episode).filter(|message| message["role"] == "tool").count()
}

fn messages_in(episode: &Value) -> impl Iterator<Item = &Value> {
    segments_in(episode).filter_map(|segment| segment["messages"].as_array()).flatten()
}

/// Reads the episodes of one run.
pub(super) struct Reader {
    format: Option<ChatFormat>,
    tasks: HashMap<String, Problem>,
}

impl Reader {
    pub(super) fn new(run: &Path, format: Option<ChatFormat>) -> Self {
        // A teacher's traces hold no grids, but SFT has stored those of its tasks.
        let stored = run.join("sft").join(TRAINED_TASKS);
        let tasks = Catalog::default().problems(&stored.to_string_lossy()).unwrap_or_default();
        Self { format, tasks: tasks.into_iter().map(|task| (task.id.clone(), task)).collect() }
    }

    /// Its row of the index, and what the page shows of it.
    pub(super) fn read(
        &self,
        record: &Record,
        usage: Usage,
        step: Option<u64>,
    ) -> Result<(Value, Map<String, Value>), String> {
        let line = Value::from(object_in(record)?);
        if !segments_in(&line).all(|segment| segment["messages"].is_array()) {
            return Err(format!("{}: it has no messages", record.place));
        }
        let shown = SHOWN.iter().filter_map(|key| Some((key.to_string(), line.get(key)?.clone())));
        let mut episode: Map<String, Value> = shown.collect();
        let task = line["task_id"].as_str().unwrap_or_default();
        if line[ROW_KEY].is_string() || line[GAME_KEY].is_object() {
            episode.insert("row".into(), line["task"].clone());
        } else {
            let stored = || self.tasks.get(task).map(Problem::to_json);
            episode.insert("task".into(), line.get("task").cloned().or_else(stored).into());
        }
        let (trained_by, calls) = match usage {
            Usage::Rl { last_step } => {
                // Format 1 does not say, but a skipped group's advantages are 0.
                let has_advantage =
                    line["advantage"].as_f64().is_some_and(|advantage| advantage != 0.0);
                let is_trained =
                    line["trained"].as_bool().unwrap_or(has_advantage) && step <= Some(last_step);
                (is_trained.then_some("rl"), results_in(&line))
            }
            Usage::Sft => (Some("sft"), count_tool_calls(messages_in(&line))),
            Usage::None => (None, count_tool_calls(messages_in(&line))),
        };
        let tokens: Vec<_> = segments_in(&line).map(|segment| self.tokens(segment)).collect();
        let segments = segments_in(&line).zip(&tokens).map(|(segment, tokens)| {
            let spans = tokens.as_ref().zip(self.format.as_ref());
            let spans =
                spans.and_then(|(tokens, format)| spell(tokens, format, trained_by.is_some()));
            json!({"messages": segment["messages"], "given_turns": segment[GIVEN_TURNS], "spans": spans})
        });
        episode.extend([
            ("segments".into(), segments.collect()),
            ("trained_by".into(), trained_by.into()),
        ]);
        let reward = line["reward"].as_f64();
        let row = json!({
            "task": task,
            "reward": reward,
            "passed": line["passed"].as_bool().or(reward.map(|reward| reward == 1.0)),
            "ending": line["ending"].as_str().unwrap_or("answered"),
            "won": line[GAME_KEY]["won"].as_bool(),
            "fits": line["attempt"]["train_fit"] == true,
            "tokens": tokens.iter().map(|each| Some(each.as_ref()?.0.len())).sum::<Option<usize>>(),
            "line": record.place.line,
            "group": line["group"].as_u64(),
            "advantage": line["advantage"].as_f64(),
            "calls": calls,
            "errors": messages_in(&line).filter(|message| message["is_error"] == true).count(),
        });
        Ok((row, episode))
    }

    /// Those that were sampled, or else those that SFT would make of it.
    fn tokens(&self, line: &Value) -> Option<Marked> {
        if let Ok(ids) = Vec::<u32>::deserialize(&line["input_ids"]) {
            let spans = Vec::<[usize; 2]>::deserialize(&line["trained_spans"]).ok()?;
            return Some((ids, spans.into_iter().map(|[start, end]| start..end).collect()));
        }
        let tokens = self.format.as_ref()?.render(&read_trace(line).ok()?).ok()?;
        let trained = tokens.spans().filter(|(role, _)| role.is_trained()).map(|(_, span)| span);
        Some((tokens.ids().to_vec(), trained.collect()))
    }
}

/// Token ids, and the stretches of them that the model wrote.
type Marked = (Vec<u32>, Vec<Range<usize>>);

fn spell((ids, trained): &Marked, format: &ChatFormat, is_trained: bool) -> Option<Value> {
    let (mut spans, mut end) = (Vec::new(), 0);
    for span in trained {
        spans.extend([(false, end..span.start), (true, span.clone())]);
        end = span.end;
    }
    spans.push((false, end..ids.len()));
    let spelt = |(own, span): (bool, Range<usize>)| {
        let trained = own && is_trained;
        Some(
            json!({"trained": trained, "own": own, "tokens": span.len(), "text": format.decode(ids.get(span)?)}),
        )
    };
    spans.into_iter().filter(|(_, span)| !span.is_empty()).map(spelt).collect()
}
