//! Statistics of a set of traces, and warnings about what would make them poor training data.

use std::collections::BTreeMap;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::traces::{Conversation, Rejection, Trace, UNREAD_FIELDS};
use arc_envs::Preamble;
use arc_envs::games::GAME_KEY;
use arc_envs::puzzles::{Harness, harness_difference};
use serde::Serialize;
use serde_json::Value;

use super::recovery::recovers;
use super::spread::Spread;

/// With fewer traces than this, a lack of recoveries may be chance.
const MIN_TRACES_TO_JUDGE: usize = 10;
/// The most unread fields that the warnings name.
const MAX_FIELDS_NAMED: usize = 10;
/// The most combinations of system prompt and tools that an adapter records.
const MAX_PREAMBLES: usize = 32;

/// What a set of traces is like. Each count is of the kept traces, unless its comment says otherwise.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Audit {
    pub kept: usize,
    /// The records that were not kept, by reason.
    pub dropped: BTreeMap<&'static str, usize>,
    /// The records that could be read as conversations, kept or not, by format.
    pub formats: BTreeMap<&'static str, usize>,
    /// What was lost or repaired while those records were read.
    pub notes: BTreeMap<&'static str, usize>,
    /// The traces that were shortened to fit.
    pub cut: usize,
    /// The traces that repeat an earlier trace.
    pub duplicates: usize,
    /// The traces that are whole, and whose last turn is an answer.
    pub answered: usize,
    /// The traces that went on to an answer after a failed attempt.
    pub recovered: usize,
    /// The assistant's turns.
    pub turns: usize,
    pub turns_with_thinking: usize,
    pub trained_tokens: usize,
    /// The traces' lengths up to their last trained token, taken before the length filter.
    pub tokens: Spread,
    /// The number of tool calls in each trace.
    pub tool_calls: Spread,
    /// In the traces whose first turn has thinking: the later turns that have thinking too.
    #[serde(skip)]
    later_thinking: Fraction,
    /// The traces that recover. Games are left out, because their tool calls are not attempts.
    #[serde(skip)]
    recoveries: Fraction,
    /// The number of traces for each recorded harness, by its JSON text. `null` stands for none.
    #[serde(skip)]
    harnesses: BTreeMap<String, usize>,
    #[serde(skip)]
    preambles: Vec<Preamble>,
    /// The traces that call a tool, have no tool schemas, and record no harness that would explain it.
    #[serde(skip)]
    without_schemas: usize,
    /// For each field that the reader ignored, the number of traces that have it.
    #[serde(skip)]
    unread_fields: BTreeMap<String, usize>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Fraction {
    count: usize,
    total: usize,
}

impl Audit {
    /// The number of all records, kept or dropped.
    pub fn records(&self) -> usize {
        self.kept + self.dropped.values().sum::<usize>()
    }

    /// The first few distinct combinations of system prompt and tools in the traces.
    pub fn preambles(&self) -> &[Preamble] {
        &self.preambles
    }

    /// The harness that most of the traces record. It is null if most record none.
    pub fn harness(&self) -> Value {
        let most_common = self.harnesses.iter().max_by_key(|(_, count)| **count);
        most_common.and_then(|(text, _)| text.parse().ok()).unwrap_or_default()
    }

    /// Fails if no trace was kept, and says why the records were dropped.
    pub fn require_some(&self) -> Result<()> {
        if self.kept > 0 {
            return Ok(());
        }

        let reasons: Vec<String> =
            self.dropped.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
        let cause =
            if reasons.is_empty() { "there are no records".to_owned() } else { reasons.join(", ") };
        let hint = if self.dropped.contains_key("too long") {
            "raise the limit on tokens, or have long traces cut instead of dropped"
        } else if self.dropped.contains_key("prompt for RL") {
            "a prompt set for RL has no replies to imitate; give traces of a teacher"
        } else {
            "docs/sft.md lists the formats that can be read"
        };
        Err(bad_input(format!("no trace is left: {cause}"), hint))
    }

    /// What a user should know before training on these traces under `harness`.
    pub fn warnings(&self, harness: Option<&Harness>) -> Vec<String> {
        self.warnings_under(harness.map(Harness::record).as_ref())
    }

    /// Like [`Audit::warnings`], for a config's record of its harness. That record is a list if the
    /// config has several environments.
    pub fn warnings_under(&self, harness: Option<&Value>) -> Vec<String> {
        let mut warnings = Vec::new();
        warnings.extend(self.thinking_warning());
        warnings.extend(self.recovery_warning());
        warnings.extend(self.schema_warning(harness));
        for (name, count) in self.unread_fields.iter().take(MAX_FIELDS_NAMED) {
            warnings.push(format!(
                "{count} traces have a field `{name}`, which is ignored: all their turns are \
                 trained alike"
            ));
        }
        if let Some(harness) = harness {
            warnings.extend(self.harness_warnings(harness));
        }
        warnings
    }

    /// Warns if fewer than 10% of the later turns have thinking.
    fn thinking_warning(&self) -> Option<String> {
        let Fraction { count, total } = self.later_thinking;
        (total > 1 && count * 10 < total).then(|| {
            format!(
                "thinking vanishes after the first turn: only {count} of {total} later turns have \
                 any. The teacher's endpoint probably was not given its earlier reasoning back"
            )
        })
    }

    /// Warns if fewer than 5% of the traces recover.
    fn recovery_warning(&self) -> Option<String> {
        let Fraction { count, total } = self.recoveries;
        (total >= MIN_TRACES_TO_JUDGE && count * 20 < total).then(|| {
            format!(
                "only {count} of {total} traces recover from a failed attempt, so a student will \
                 hardly learn to"
            )
        })
    }

    /// Missing schemas matter only under the full prompt, as the other prompts show no schemas.
    fn schema_warning(&self, harness: Option<&Value>) -> Option<String> {
        let count = self.without_schemas;
        let first_harness = harness.map(|record| record.get(0).unwrap_or(record));
        let has_full_prompt = first_harness.is_none_or(|record| record["prompt"] == "full");
        (count > 0 && has_full_prompt).then(|| {
            format!(
                "{count} traces call tools and have no schemas, so their prompts offer none; put \
                 them under `tools`"
            )
        })
    }

    /// One warning for each recorded harness that differs from the config's.
    fn harness_warnings(&self, harness: &Value) -> Vec<String> {
        let mut warnings = Vec::new();
        for (text, count) in &self.harnesses {
            let recorded: Value = text.parse().unwrap_or_default();
            let Some(difference) = harness_difference(&recorded, harness) else { continue };
            warnings.push(if recorded.is_null() {
                format!(
                    "{count} traces record no harness, so their prompt and tools may differ from \
                     the config's"
                )
            } else {
                format!("{count} traces have another harness than the config: {difference}")
            });
        }
        warnings
    }

    /// Counts a record that could be read, before any filter.
    pub(super) fn count_read(&mut self, trace: &Trace) {
        *self.formats.entry(trace.format.name()).or_default() += 1;
        for (note, count) in &trace.notes {
            *self.notes.entry(note.name()).or_default() += count;
        }
    }

    pub(super) fn count_dropped(&mut self, rejection: &Rejection) {
        *self.dropped.entry(rejection.reason).or_default() += 1;
    }

    pub(super) fn count_kept(
        &mut self,
        conversation: &Conversation,
        trained_tokens: usize,
        was_cut: bool,
        is_duplicate: bool,
    ) {
        self.kept += 1;
        self.cut += usize::from(was_cut);
        self.duplicates += usize::from(is_duplicate);
        self.answered += usize::from(!was_cut && conversation.is_answered());
        self.trained_tokens += trained_tokens;
        self.tool_calls.add(conversation.turns().map(|turn| turn.calls.len()).sum());

        self.count_recovery(conversation);
        self.count_thinking(conversation);
        self.count_harness(conversation);

        let unread = conversation.metadata.get(UNREAD_FIELDS).and_then(Value::as_array);
        for name in unread.into_iter().flatten().filter_map(Value::as_str) {
            *self.unread_fields.entry(name.to_owned()).or_default() += 1;
        }
    }

    fn count_recovery(&mut self, conversation: &Conversation) {
        let recovered = usize::from(recovers(conversation));
        self.recovered += recovered;
        if !conversation.metadata.contains_key(GAME_KEY) {
            self.recoveries.total += 1;
            self.recoveries.count += recovered;
        }
    }

    fn count_thinking(&mut self, conversation: &Conversation) {
        let has_thinking: Vec<bool> =
            conversation.turns().map(|turn| !turn.reasoning.trim().is_empty()).collect();
        let turns = has_thinking.len();
        let turns_with_thinking = has_thinking.iter().filter(|thinks| **thinks).count();

        self.turns += turns;
        self.turns_with_thinking += turns_with_thinking;
        if has_thinking.first() == Some(&true) {
            self.later_thinking.total += turns - 1;
            self.later_thinking.count += turns_with_thinking - 1;
        }
    }

    /// Counts what the trace's model was shown: its system prompt, its tools and its harness.
    fn count_harness(&mut self, conversation: &Conversation) {
        let preamble = Preamble::of(conversation);
        if self.preambles.len() < MAX_PREAMBLES && !self.preambles.contains(&preamble) {
            self.preambles.push(preamble);
        }

        let harness = conversation.metadata.get("harness").unwrap_or(&Value::Null);
        *self.harnesses.entry(harness.to_string()).or_default() += 1;

        let calls_tools = conversation.turns().any(|turn| !turn.calls.is_empty());
        if calls_tools && conversation.tools.is_empty() && harness.is_null() {
            self.without_schemas += 1;
        }
    }
}
