use std::collections::BTreeMap;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::traces::{Conversation, Message, Rejection, ToolResult, Trace, UNREAD_FIELDS};
use arc_envs::Preamble;
use arc_envs::games::GAME_KEY;
use arc_envs::puzzles::{Harness, harness_difference, is_rejection};
use serde::Serialize;
use serde_json::Value;

/// With fewer traces than this, none recovering may be chance.
const ENOUGH_TO_JUDGE: usize = 10;
/// No more unread fields are named.
const MOST_FIELDS: usize = 10;
/// An adapter records no more system prompts and sets of tools.
const MOST_PREAMBLES: usize = 32;

/// What a set of traces is like. Counts are of kept traces unless they say otherwise.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Audit {
    pub kept: usize,
    /// The records that were not, by reason.
    pub dropped: BTreeMap<&'static str, usize>,
    /// The conversations that could be read, by format.
    pub formats: BTreeMap<&'static str, usize>,
    /// What was lost or repaired in those.
    pub notes: BTreeMap<&'static str, usize>,
    pub cut: usize,
    pub duplicates: usize,
    /// Whose last turn is an answer.
    pub answered: usize,
    /// That went on to an answer after a failed attempt.
    pub recovered: usize,
    pub turns: usize,
    pub turns_with_thinking: usize,
    pub trained_tokens: usize,
    /// Lengths up to the last trained token, before the length filter.
    pub tokens: Spread,
    pub tool_calls: Spread,
    /// After a first turn with thinking: all later turns, and those with thinking.
    #[serde(skip)]
    later_turns: (usize, usize),
    /// Without games, where no call is an attempt: all traces, and those that recover.
    #[serde(skip)]
    recoveries: (usize, usize),
    /// By their JSON text; `null` for traces that record none.
    #[serde(skip)]
    harnesses: BTreeMap<String, usize>,
    #[serde(skip)]
    preambles: Vec<Preamble>,
    /// Those that call a tool, have no schemas, and record no harness that would explain it.
    #[serde(skip)]
    without_schemas: usize,
    /// By name.
    #[serde(skip)]
    unread_fields: BTreeMap<String, usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Spread(BTreeMap<usize, usize>);

impl Spread {
    pub fn add(&mut self, value: usize) {
        *self.0.entry(value).or_default() += 1;
    }

    /// The smallest value that at least `share` of all do not exceed.
    pub fn quantile(&self, share: f64) -> Option<usize> {
        let wanted = (share * self.0.values().sum::<usize>() as f64).ceil() as usize;
        let mut so_far = 0;
        self.0.iter().find_map(|(value, count)| {
            so_far += count;
            (so_far >= wanted).then_some(*value)
        })
    }
}

impl Serialize for Spread {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let points = [("min", 0.0), ("median", 0.5), ("p90", 0.9), ("max", 1.0)];
        serializer.collect_map(points.map(|(name, share)| (name, self.quantile(share))))
    }
}

impl Audit {
    pub fn records(&self) -> usize {
        self.kept + self.dropped.values().sum::<usize>()
    }

    /// The first few different ones that the traces have.
    pub fn preambles(&self) -> &[Preamble] {
        &self.preambles
    }

    /// The harness that most of the traces record. Null if most record none.
    pub fn harness(&self) -> Value {
        let commonest = self.harnesses.iter().max_by_key(|(_, count)| **count);
        commonest.and_then(|(text, _)| text.parse().ok()).unwrap_or_default()
    }

    pub fn require_some(&self) -> Result<()> {
        if self.kept > 0 {
            return Ok(());
        }
        let reasons: Vec<String> =
            self.dropped.iter().map(|(why, n)| format!("{n} {why}")).collect();
        let hint = if self.dropped.contains_key("too long") {
            "raise the limit on tokens, or have long traces cut instead of dropped"
        } else if self.dropped.contains_key("prompt for RL") {
            "a prompt set for RL has no replies to imitate; give traces of a teacher"
        } else {
            "docs/traces.md lists the formats that can be read"
        };
        let why =
            if reasons.is_empty() { "there are no records".to_owned() } else { reasons.join(", ") };
        Err(bad_input(format!("no trace is left: {why}"), hint))
    }

    /// What a user should know before training on these traces under `harness`.
    pub fn warnings(&self, harness: Option<&Harness>) -> Vec<String> {
        self.warnings_under(harness.map(Harness::record).as_ref())
    }

    /// The same for the record of a config's harness.
    pub fn warnings_under(&self, harness: Option<&Value>) -> Vec<String> {
        let mut warnings = Vec::new();
        let (later, thinking) = self.later_turns;
        if later > 1 && thinking * 10 < later {
            warnings.push(format!(
                "thinking vanishes after the first turn: only {thinking} of {later} later turns \
                 have any. The teacher's endpoint probably was not given its earlier reasoning back"
            ));
        }
        let (attempts, recovered) = self.recoveries;
        if attempts >= ENOUGH_TO_JUDGE && recovered * 20 < attempts {
            warnings.push(format!(
                "only {recovered} of {attempts} traces recover from a failed attempt, so a student \
                 will hardly learn to"
            ));
        }
        if self.without_schemas > 0
            && harness.is_none_or(|harness| harness.get(0).unwrap_or(harness)["prompt"] == "full")
        {
            warnings.push(format!(
                "{} traces call tools and have no schemas, so their prompts offer none; put them under `tools`",
                self.without_schemas
            ));
        }
        warnings.extend(self.unread_fields.iter().take(MOST_FIELDS).map(|(name, count)| {
            format!("{count} traces have a field `{name}`, which is ignored: all their turns are trained alike")
        }));
        let Some(harness) = harness else { return warnings };
        for (text, count) in &self.harnesses {
            let recorded: Value = text.parse().unwrap_or_default();
            warnings
                .extend(harness_difference(&recorded, harness).map(|difference| match recorded {
                Value::Null => format!(
                    "{count} traces record no harness, so their prompt and tools may differ from \
                     the config's"
                ),
                _ => format!("{count} traces have another harness than the config: {difference}"),
            }));
        }
        warnings
    }

    pub(crate) fn count_read(&mut self, trace: &Trace) {
        *self.formats.entry(trace.format.name()).or_default() += 1;
        for (note, count) in &trace.notes {
            *self.notes.entry(note.name()).or_default() += count;
        }
    }

    pub(crate) fn count_length(&mut self, tokens: Option<usize>) {
        if let Some(tokens) = tokens {
            self.tokens.add(tokens);
        }
    }

    pub(crate) fn count_dropped(&mut self, rejection: &Rejection) {
        *self.dropped.entry(rejection.reason).or_default() += 1;
    }

    pub(crate) fn count_kept(
        &mut self,
        conversation: &Conversation,
        trained_tokens: usize,
        was_cut: bool,
        is_repeat: bool,
    ) {
        let preamble = Preamble::of(conversation);
        if self.preambles.len() < MOST_PREAMBLES && !self.preambles.contains(&preamble) {
            self.preambles.push(preamble);
        }
        self.kept += 1;
        self.cut += usize::from(was_cut);
        self.duplicates += usize::from(is_repeat);
        self.answered += usize::from(!was_cut && conversation.is_answered());
        let recovered = usize::from(recovers(conversation));
        self.recovered += recovered;
        if !conversation.metadata.contains_key(GAME_KEY) {
            self.recoveries = (self.recoveries.0 + 1, self.recoveries.1 + recovered);
        }
        self.trained_tokens += trained_tokens;
        self.tool_calls.add(conversation.turns().map(|turn| turn.calls.len()).sum());

        let thinks: Vec<bool> =
            conversation.turns().map(|t| !t.reasoning.trim().is_empty()).collect();
        let thinking = thinks.iter().filter(|thinks| **thinks).count();
        self.turns += thinks.len();
        self.turns_with_thinking += thinking;
        if thinks.first() == Some(&true) {
            self.later_turns =
                (self.later_turns.0 + thinks.len() - 1, self.later_turns.1 + thinking - 1);
        }
        let harness = conversation.metadata.get("harness").unwrap_or(&Value::Null);
        let calls = conversation.turns().any(|turn| !turn.calls.is_empty());
        self.without_schemas +=
            usize::from(calls && conversation.tools.is_empty() && harness.is_null());
        let unread = conversation.metadata.get(UNREAD_FIELDS).and_then(Value::as_array);
        for name in unread.into_iter().flatten().filter_map(Value::as_str) {
            *self.unread_fields.entry(name.to_owned()).or_default() += 1;
        }
        *self.harnesses.entry(harness.to_string()).or_default() += 1;
    }
}

/// A failed attempt and another call, or a rejected program, and in the end an answer that is not known to be wrong.
fn recovers(conversation: &Conversation) -> bool {
    let is_failure =
        |message: &Message| matches!(message, Message::Tool(result) if looks_failed(result));
    let is_call =
        |message: &Message| matches!(message, Message::Assistant(turn) if !turn.calls.is_empty());
    let is_wrong = conversation.metadata.get("reward").and_then(Value::as_f64) == Some(0.0);
    let tries_again = conversation.messages.iter().skip_while(|m| !is_failure(m)).any(is_call);
    let is_rejected =
        |message: &Message| matches!(message, Message::User(text) if is_rejection(text));
    (tries_again || conversation.messages.iter().any(is_rejected))
        && conversation.is_answered()
        && !is_wrong
}

/// A guess from the text: an exception, an error message, or a check that printed `False`.
fn looks_failed(result: &ToolResult) -> bool {
    const SIGNS: [&str; 7] = [
        "traceback (most",
        "error:",
        "errors:",
        "\"error\": \"",
        "exception:",
        "mismatch",
        "failed",
    ];
    let text = result.content.to_lowercase();
    result.is_error
        || SIGNS.iter().any(|sign| text.contains(sign))
        || result.content.split(|c: char| !c.is_alphanumeric()).any(|word| word == "False")
}
