//! From a stored episode to what the page shows of it.

use std::collections::HashMap;
use std::ops::Range;

use arc_files::Record;
use arc_masking::ChatFormat;
use arc_puzzles::Problem;
use arc_traces::read_trace;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::logs::object_in;

/// What the page shows of a record, beside its tokens.
const SHOWN: [&str; 6] = ["messages", "task", "attempt", "error", "advantage", "shaping"];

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

/// The calls of a stored episode. One that cannot be read shows only by its result, and the last
/// turn's have no results.
pub fn calls_in(episode: &Value) -> usize {
    let messages = episode["messages"].as_array().map_or(&[][..], Vec::as_slice);
    let unanswered =
        messages.last().and_then(|last| last["tool_calls"].as_array()).map_or(0, Vec::len);
    results_in(messages) + unanswered
}

fn results_in(messages: &[Value]) -> usize {
    messages.iter().filter(|message| message["role"] == "tool").count()
}

pub(super) struct Reader<'a> {
    pub(super) format: Option<&'a ChatFormat>,
    pub(super) tasks: HashMap<String, Problem>,
}

impl Reader<'_> {
    /// Its row of the index, and what the page shows of it.
    pub(super) fn read(
        &self,
        record: &Record,
        usage: Usage,
        step: Option<u64>,
    ) -> Result<(Value, Map<String, Value>), String> {
        let line = Value::from(object_in(record)?);
        let Some(messages) = line["messages"].as_array() else {
            return Err(format!("{}: it has no messages", record.place));
        };
        let shown = SHOWN.iter().filter_map(|key| Some((key.to_string(), line.get(key)?.clone())));
        let mut episode: Map<String, Value> = shown.collect();
        let task = line["task_id"].as_str().unwrap_or_default();
        if let Some(stored) = self.tasks.get(task) {
            episode.entry("task").or_insert_with(|| stored.to_json());
        }
        let tokens = self.tokens(&line);
        let spans = tokens.as_ref().zip(self.format);
        let (trained_by, calls) = match usage {
            Usage::Rl { last_step } => {
                // Format 1 does not say, but a skipped group's advantages are 0.
                let has_advantage =
                    line["advantage"].as_f64().is_some_and(|advantage| advantage != 0.0);
                let is_trained =
                    line["trained"].as_bool().unwrap_or(has_advantage) && step <= Some(last_step);
                (is_trained.then_some("rl"), results_in(messages))
            }
            Usage::Sft => (Some("sft"), calls_in(&line)),
            Usage::None => (None, calls_in(&line)),
        };
        let spans = spans.and_then(|(tokens, format)| spell(tokens, format, trained_by.is_some()));
        episode.extend([("spans".into(), spans.into()), ("trained_by".into(), trained_by.into())]);
        let row = json!({
            "task": task,
            "reward": line["reward"].as_f64(),
            "ending": line["ending"].as_str().unwrap_or("answered"),
            "fits": line["attempt"]["train_fit"] == true,
            "tokens": tokens.map(|(ids, _)| ids.len()),
            "line": record.place.line,
            "calls": calls,
            "errors": messages.iter().filter(|message| message["is_error"] == true).count(),
        });
        Ok((row, episode))
    }

    /// Those that were sampled, or else those that SFT would make of it.
    fn tokens(&self, line: &Value) -> Option<Marked> {
        if let Ok(ids) = Vec::<u32>::deserialize(&line["input_ids"]) {
            let spans = Vec::<[usize; 2]>::deserialize(&line["trained_spans"]).ok()?;
            return Some((ids, spans.into_iter().map(|[start, end]| start..end).collect()));
        }
        let tokens = self.format?.render(&read_trace(line).ok()?).ok()?;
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
