//! An episode as it is stored: a line in our trace format, with its tokens and its outcome.

use std::collections::BTreeMap;

use arc_data::traces::to_record;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::segment::Segment;
use crate::trajectory::{Ending, Trajectory};

/// One line of an `episodes.jsonl`, or of a step's file of RL episodes.
///
/// The messages and tokens of the last segment stand at the top level, so that the line is also an
/// ordinary trace. The keys are written in the order of the fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EpisodeRecord {
    /// The keys of the trace, such as `task_id`, `messages` and `tools`. In a record that has been
    /// read, this also holds every key that has no field of its own.
    #[serde(flatten)]
    trace: Map<String, Value>,
    #[serde(default)]
    pub input_ids: Vec<u32>,
    /// The ranges of `input_ids` that the model wrote, each as its start and its end.
    #[serde(default)]
    pub trained_spans: Vec<[usize; 2]>,
    pub ending: Ending,
    /// Whether the model was told to answer, because its budget was running out.
    #[serde(default)]
    pub forced: bool,
    pub reward: Option<f64>,
    /// Whether the task is solved. It is there only if the reward has a scale of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passed: Option<bool>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub reward_parts: BTreeMap<String, f64>,
    /// What the environment adds to its outcome, such as a puzzle's `attempt`.
    #[serde(flatten, skip_deserializing)]
    info: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_segments: Vec<SegmentRecord>,
    /// The task as it was played, with its answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<Value>,
}

/// One context of an episode, before its last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SegmentRecord {
    /// The keys of the segment's trace.
    #[serde(flatten)]
    trace: Map<String, Value>,
    #[serde(default)]
    pub input_ids: Vec<u32>,
    #[serde(default)]
    pub trained_spans: Vec<[usize; 2]>,
}

impl SegmentRecord {
    fn new(segment: &Segment) -> Self {
        let Value::Object(trace) = to_record(&segment.conversation) else {
            unreachable!("a trace is an object");
        };
        let trained = segment.tokens.spans().filter(|(role, _)| role.is_trained());
        Self {
            trace,
            input_ids: segment.tokens.ids().to_vec(),
            trained_spans: trained.map(|(_, span)| [span.start, span.end]).collect(),
        }
    }
}

impl EpisodeRecord {
    pub fn new(episode: &Trajectory, task: Option<Value>) -> Self {
        let outcome = &episode.outcome;
        let earlier = &episode.segments[..episode.segments.len() - 1];
        let last = SegmentRecord::new(episode.last());
        Self {
            trace: last.trace,
            input_ids: last.input_ids,
            trained_spans: last.trained_spans,
            ending: episode.ending,
            forced: episode.last().is_forced,
            reward: outcome.reward,
            passed: outcome.passed,
            reward_parts: outcome.reward_parts.clone(),
            info: outcome.info.clone(),
            earlier_segments: earlier.iter().map(SegmentRecord::new).collect(),
            task,
        }
    }

    /// The value of a key that has no field of its own, as the type that the environment wrote.
    pub fn detail<T: DeserializeOwned>(&self, key: &str) -> serde_json::Result<Option<T>> {
        let value = self.info.get(key).or_else(|| self.trace.get(key));
        Option::deserialize(value.unwrap_or(&Value::Null))
    }

    /// The tokens of all segments, prompts included.
    pub fn tokens(&self) -> usize {
        let earlier = self.earlier_segments.iter().map(|segment| segment.input_ids.len());
        earlier.sum::<usize>() + self.input_ids.len()
    }

    /// The tokens that the model wrote, in all segments.
    pub fn written_tokens(&self) -> usize {
        let earlier = self.earlier_segments.iter().flat_map(|segment| &segment.trained_spans);
        earlier.chain(&self.trained_spans).map(|[start, end]| end.saturating_sub(*start)).sum()
    }

    /// The messages of all segments, in order.
    pub fn all_messages(&self) -> impl Iterator<Item = &Value> {
        let earlier = self.earlier_segments.iter().map(|segment| &segment.trace);
        earlier.chain([&self.trace]).filter_map(|trace| trace.get("messages")?.as_array()).flatten()
    }
}
